"""The model classes that `python -m survey sglang` asked SGLang's own loader about."""

import json
from functools import cache, reduce
from operator import or_
from pathlib import Path

from .release import NONE, SUFFIXES, Loader, Name, Release

FILE = Path(__file__).with_name("survey.json")
_OUTCOMES = ("holds", "drops", "stops")


def loader_of(release: Release, architecture: str) -> Loader:
    """Most model files load no scale, so an unknown class is taken to run at 1.0."""
    unknown = Loader(follows_config=False, known=NONE)
    return release.loaders.get(architecture) or surveyed_loaders().get(architecture, unknown)


@cache
def surveyed_loaders() -> dict[str, Loader]:
    own = json.loads(FILE.read_bytes())["own"]

    def names(scales: dict[str, str], *outcomes: str) -> Name:
        return reduce(or_, (SUFFIXES[name] for name in scales if scales[name] in outcomes), NONE)

    return {
        name: Loader(
            loads=names(alike["scales"], "holds"),
            fatal=names(alike["scales"], "stops"),
            fatal_without_parameters=names(alike["scales"], "stops"),
            reads_file="reads-file" in alike["traits"],
            follows_config="needs-flag" not in alike["traits"],
            known=NONE if name in own["unconfirmed"] else names(alike["scales"], *_OUTCOMES),
        )
        for alike in own["loaders"]
        for name in alike["architectures"]
    }
