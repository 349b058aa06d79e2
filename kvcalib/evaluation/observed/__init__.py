"""`--run`: start the user's own vLLM, read what it loaded, and score held-out text through it."""
