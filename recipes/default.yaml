# What `kvcalib calibrate` does with no options.
#   kvcalib calibrate MODEL -o DIR
samples: 512
seed: 0
method: search
headroom: 2
granularity: tensor
align: false
fit: false
engine: [vllm]
dtype: auto
