"""How well a model answers through an fp8 cache: ours, and that of a live server."""
