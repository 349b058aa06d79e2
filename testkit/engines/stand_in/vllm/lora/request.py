from pathlib import Path


def LoRARequest(name, number, path):
    """An adapter is known by its folder's name."""
    assert name and number > 0
    return Path(path).name
