"""Tabulate vLLM's choice of attention backend on one GPU. It runs in vLLM's environment.

    DIR/bin/python -m survey.backends GPU

It prints a JSON object. `order` has the backends as the selector tries them, for each kind of
layer. `takes` has, for each backend, the caches, features and head sizes that go together.
"""

import json
import os
import sys
from collections import defaultdict
from collections.abc import Iterator
from itertools import combinations, product
from typing import Any, get_args

from . import selector

HEAD_SIZES = range(4, 580, 4)
_USUAL_SIZE = {"full": 128, "mla": 576, "sparse": 576}
_FEATURE_SETS = [
    frozenset(some) for count in range(6) for some in combinations(selector.FEATURES, count)
]


def tried_in_order(platform: Any, kind: str, cache: str, features: list[str]) -> list[str]:
    asked = selector.question(kind, _USUAL_SIZE[kind], cache, features)
    valid, invalid = platform.get_valid_backends(platform.get_device_capability(), asked)
    names = [(entry.backend if hasattr(entry, "backend") else entry[0]).name for entry in valid]
    # CUDA's platform gives the place of those that it refuses here. ROCm's does not.
    for backend, why in invalid.items():
        names.insert(why[0] if type(why[0]) is int else len(names), backend.name)
    return names


def rules(platform: Any, kind: str, backend: str, caches: list[str]) -> Iterator[list[str]]:
    """A rule holds for any of its caches, with any of its features."""

    def sizes(cache: str, features: frozenset[str], among: Any) -> tuple[int, ...]:
        job = {"kind": kind, "kv_cache_dtype": cache, "features": features}
        return tuple(
            n for n in among if selector.select(platform, backend, head_size=n, **job) == backend
        )

    grouped: dict[tuple[str, str], list[str]] = defaultdict(list)
    for cache in caches:
        if not sizes(cache, frozenset(), (64, 128, 256, 320, 512, 576)):
            continue
        taken = {frozenset(): sizes(cache, frozenset(), HEAD_SIZES)}
        for features in _FEATURE_SETS[1:]:
            fewer = min((taken[features - {one}] for one in features), key=len)
            taken[features] = sizes(cache, features, fewer)
        for features, own in taken.items():
            if own and not any(features < more and own == taken[more] for more in taken):
                grouped[" ".join(sorted(features)), spelled(own)].append(cache)
    return ([" ".join(some), *rest] for rest, some in grouped.items())


def spelled(sizes: tuple[int, ...]) -> str:
    """Such as `8-256/8 512`."""
    words, rest = [], list(sizes)
    while rest:
        step = rest[1] - rest[0] if len(rest) > 1 else 1
        count = next((n for n, size in enumerate(rest) if size != rest[0] + n * step), len(rest))
        count = count if count > 3 else 1
        words.append(f"{rest[0]}-{rest[count - 1]}/{step}" if count > 1 else str(rest[0]))
        rest = rest[count:]
    return " ".join(words)


def main() -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    platform = selector.pretend(sys.argv[1])
    from vllm.config.cache import CacheDType
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    caches = [name for name in get_args(CacheDType) if name != "auto"]
    order, takes = {}, {}
    for kind in selector.KINDS:
        with selector.serving(kind):
            cases = product(("fp8", "bfloat16"), ([], ["images"]))
            tried = {
                " ".join([kind, *features, *["16-bit"] * (cache != "fp8")]): tried_in_order(
                    platform, kind, cache, features
                )
                for cache, features in cases
            }
            names = dict.fromkeys(name for each in tried.values() for name in each)
            own = {name: list(rules(platform, kind, name, caches)) for name in names}
        takes[kind] = {name: each for name, each in own.items() if each}
        order |= {case: " ".join(n for n in each if own[n]) for case, each in tried.items()}
    backends = sorted(backend.name for backend in AttentionBackendEnum if backend.value)
    table = {"caches": caches, "backends": backends, "order": order, "takes": takes}
    print(json.dumps(table), file=answers, flush=True)


if __name__ == "__main__":
    main()
