# A first look: a few short rows, with more headroom for what they miss.
#   kvcalib calibrate MODEL -o DIR --recipe quick
samples: 6
max_length: 256
headroom: 4
