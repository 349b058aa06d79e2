"""Outside test material, which lies beside the checkout. Tests that need it skip without it."""

import os
from pathlib import Path

import pytest

SHARED = Path(os.environ.get("KVCALIB_SHARED", Path(__file__).parents[3] / "shared"))


def shared(relative):
    path = SHARED / relative
    if not path.exists():
        pytest.skip(f"shared/{relative} is not beside this checkout")
    return path
