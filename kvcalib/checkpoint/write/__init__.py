"""Putting a checkpoint on disk, whole or not at all."""
