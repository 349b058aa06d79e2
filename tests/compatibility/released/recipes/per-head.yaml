# One scale for each KV head in place of one for the layer.
#   kvcalib calibrate MODEL -o DIR --recipe per-head
granularity: head
