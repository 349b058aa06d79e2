"""One JSON file for each release, which `python -m survey` writes from the release's own code."""

import json
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from kvcalib.engines.launch import minor_of
from kvcalib.engines.vllm import source
from kvcalib.engines.vllm.parser import VllmParser
from kvcalib.engines.vllm.release import Architecture, Outcome, Release, Selector

FOLDER = Path(__file__).parent


def nearest_release(version: str | None) -> Release:
    """The default is the newest."""
    major, minor = minor_of(version or "") or max(minor_of(file.stem) for file in releases())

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
    is_read = minor_of(survey["version"]) in map(minor_of, source.READ)
    return Release(
        version=survey["version"],
        architectures=_architectures(survey, "own", source.ARCHITECTURES if is_read else {}),
        transformers_backend=_architectures(survey, "transformers", {}),
        selectors={gpu: Selector(**table) for gpu, table in survey["gpus"].items()},
        parser=VllmParser(survey["parser"]),
        backends=survey["backends"].split(),
        caches=survey["caches"].split(),
        cache_recipes=survey["cache_recipes"],
        flash_attention_4=survey["flash_attention_4"],
        doubles_on_rocm=survey["doubles_on_rocm"],
        doubts=list(survey["doubts"]),
        is_read=is_read,
    )


def outcomes_of(entry: dict[str, Any]) -> dict[str, dict[str, Outcome]]:
    """The table lists the names that meet each end."""
    return {
        setup: {name: end for end, names in ends.items() for name in names.split()}
        for setup, ends in entry["scales"].items()
    }


def _architectures(
    survey: dict[str, Any], classes: str, read: dict[str, Architecture]
) -> dict[str, Architecture]:
    known = dict(read)
    for alike in survey[classes]["loaders"]:
        outcomes = outcomes_of(alike)
        for name in alike["architectures"]:
            known[name] = replace(
                read.get(name, source.USUAL),
                confirmed=name not in survey[classes]["unconfirmed"],
                outcomes=outcomes,
                traits=frozenset(alike["traits"]),
                activation=survey["activations"].get(name, Architecture.activation),
            )
    return known
