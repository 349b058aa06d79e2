"""From rows of text to scales: the maxima, the search, and edits of Q and K."""
