"""The built-in corpus. Its texts are model-written, for this project: see docs/data.md."""
