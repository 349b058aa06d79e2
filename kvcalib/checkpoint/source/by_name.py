"""A repository's files where its mirror serves downloads, but refuses the hub's listing call."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from kvcalib.checkpoint import filenames
from kvcalib.checkpoint.files import Files
from kvcalib.checkpoint.remote_code import remote_code

CAVEAT = "The hub's mirror gave no listing, so the output has only files with well-known names."


def well_known_files(files: Files, exists: Callable[[str], bool]) -> set[str]:
    """Ask for each name that loaders fix, then for the Python files that the configs name."""
    names = sorted({*filenames.FIXED_NAMES, *filenames.COMPANIONS})
    with ThreadPoolExecutor(8) as pool:
        found = {name for name, there in zip(names, pool.map(exists, names), strict=True) if there}
    return found | remote_code(files, found.intersection(filenames.AUTO_MAPS), exists)
