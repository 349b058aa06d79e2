"""The three jobs. Each checks what it can without torch, and only then runs the model."""
