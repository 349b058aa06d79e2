"""Checkpoints as data: lazy reads, edits in memory, atomic writes. Nothing here imports torch."""
