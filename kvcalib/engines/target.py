"""The GPU and the engine releases on this machine, found without importing torch or an engine."""

import os
import re
import subprocess
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from kvcalib.prediction import Origin

AMD_CARDS = Path("/sys/class/drm")
_QUERY = ("nvidia-smi", "--query-gpu=index,uuid,name,compute_cap", "--format=csv,noheader")
PACKAGES = {"vllm": "vllm", "sglang": "sglang", "trtllm": "tensorrt_llm"}
_CARDS = {
    "h100": r"H[128]00\b",
    "a100": r"A[18]00\b",
    "l40s": r"L40S?\b",
    "b200": r"B200\b",
    "mi300x": r"MI3[02]",
}
# The modelled GPU that stands in for another, by how its compute capability starts.
_ALIKE = {"8.9": "l40s", "8.": "a100", "10.": "b200", "amd": "mi300x"}


class Card(NamedTuple):
    name: str
    capability: str


class Gpu(NamedTuple):
    """`modelled` is as --gpu names it. `card` is this machine's, as its driver names it."""

    modelled: str
    origin: Origin
    card: str | None = None


def target_gpu(named: str) -> Gpu:
    if named != "auto":
        return Gpu(named, "named")
    if (card := local_card()) is None:
        return Gpu("h100", "assumed")
    alike = (gpu for start, gpu in _ALIKE.items() if card.capability.startswith(start))
    return Gpu(modelled_gpu(card.name) or next(alike, "h100"), "detected", card.name)


def modelled_gpu(card: str) -> str | None:
    """As --gpu names it."""
    return next((gpu for gpu, name in _CARDS.items() if re.search(name, card, re.I)), None)


def installed_version(engine: str) -> str | None:
    try:
        return metadata.version(PACKAGES[engine])
    except metadata.PackageNotFoundError:
        return None


def local_card() -> Card | None:
    """The first that an engine started here would see."""
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0].strip()
    if not first:
        return None
    for index, uuid, name, capability in _nvidia_cards(os.environ.get("PATH")):
        # A MIG slice has an id of its own, which does not tell its card.
        if first == index or first.startswith("MIG-") or uuid.startswith(first):
            return Card(name, capability)
    with suppress(OSError):  # a driver may refuse the read
        files = sorted(AMD_CARDS.glob("card*/device/product_name")) if first != "-1" else []
        names = (file.read_text().strip() for file in files)
        return next((Card(name, "amd") for name in names if name), None)
    return None


@cache
def _nvidia_cards(search_path: str | None) -> list[list[str]]:
    """nvidia-smi is asked once for each PATH, since it can take a second."""
    try:
        listed = subprocess.run(_QUERY, capture_output=True, text=True, timeout=30).stdout
    except (OSError, subprocess.TimeoutExpired):
        return []
    return [row for line in listed.splitlines() if len(row := line.split(", ")) == 4]
