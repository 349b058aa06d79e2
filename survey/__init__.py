"""Ask an engine's own code what it does, and write the answers as kvcalib's tables."""
