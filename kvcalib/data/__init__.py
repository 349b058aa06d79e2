"""From sources of text to rows of token ids."""
