"""Where a checkpoint's bytes come from: a folder, or a Hugging Face repository."""
