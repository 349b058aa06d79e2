"""Run a model one decoder layer at a time, straight from safetensors, and observe its attention."""
