"""Scripts for the engine's interpreter, which need not have kvcalib. kvcalib never imports them."""
