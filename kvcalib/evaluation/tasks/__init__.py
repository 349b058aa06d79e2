"""`--task`: the same questions with the cache and with a 16-bit one, and what the score lost."""
