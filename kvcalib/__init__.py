"""Calibrate fp8 KV-cache scales, and prove that the engine will load them and answer well."""
