# The lowest error: Q and K are fitted to round well, which changes the model a little.
#   kvcalib calibrate MODEL -o DIR --recipe fit
fit: true
