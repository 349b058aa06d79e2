"""The shipped recipes, as YAML beside this file."""
