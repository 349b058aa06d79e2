"""One JSON file for each release, which `python -m survey` writes from the release's own code."""

import json
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from kvcalib.engines.launch import minor_of
from kvcalib.engines.vllm import source
from kvcalib.engines.vllm.parser import VllmParser
from kvcalib.engines.vllm.release import Architecture, Release, Selector

FOLDER = Path(__file__).parent


def nearest_release(version: str | None) -> Release:
    """The default is the release whose source was read."""
    major, minor = minor_of(version or "") or minor_of(source.VERSION)

    def distance(file: Path) -> tuple[int, int]:
        own_major, own_minor = minor_of(file.stem)
        return abs(own_major - major), abs(own_minor - minor)

    return read_release(min(releases(), key=distance))


@cache
def releases() -> list[Path]:
    return sorted(FOLDER.glob("*.json"))


@cache
def read_release(file: Path) -> Release:
    return release_of(json.loads(file.read_bytes()))


def release_of(survey: dict[str, Any]) -> Release:
    is_read = minor_of(survey["version"]) == minor_of(source.VERSION)
    return Release(
        version=survey["version"],
        architectures=_architectures(survey, "own", source.ARCHITECTURES if is_read else {}),
        transformers_backend=_architectures(survey, "transformers", {}),
        selectors={gpu: Selector(**table) for gpu, table in survey["gpus"].items()},
        parser=VllmParser(survey["parser"]),
        backends=survey["backends"].split(),
        caches=survey["caches"].split(),
        doubles_on_rocm=survey["doubles_on_rocm"],
        doubts=list(survey["doubts"]),
        is_read=is_read,
    )


def _architectures(
    survey: dict[str, Any], classes: str, read: dict[str, Architecture]
) -> dict[str, Architecture]:
    surveyed = {
        name: replace(
            read.get(name, source.USUAL),
            confirmed=name not in survey[classes]["unconfirmed"],
            outcomes=alike["scales"],
            traits=frozenset(alike["traits"]),
            activation=survey["activations"].get(name, Architecture.activation),
        )
        for alike in survey[classes]["loaders"]
        for name in alike["architectures"]
    }
    return read | surveyed
