"""A result in words, tables and plots, for the terminal and for the --report page."""
