# What `kvcalib calibrate` does with no options.
#   kvcalib calibrate MODEL -o DIR
samples: 512
seed: 0
cache_dtype: fp8
method: search
headroom: 2
granularity: tensor
align: false
fit: false
engine: [vllm]
dtype: auto
