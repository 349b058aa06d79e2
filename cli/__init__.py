"""The command line: it parses options and renders results, and does nothing else."""
