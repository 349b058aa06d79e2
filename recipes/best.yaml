# The lowest error of an unchanged model: Q and K are rewritten, exactly, to round well.
#   kvcalib calibrate MODEL -o DIR --recipe best
align: true
