# The lowest error: channels are aligned to the fp8 grid, which rewrites attention weights.
#   kvcalib calibrate MODEL -o DIR --recipe best
align: true
