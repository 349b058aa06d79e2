"""What a running engine shows of its layers and its cache."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kvcalib.cache_format import CacheDtype
from kvcalib.checkpoint.contents import Checkpoint
from kvcalib.engines.target import modelled_gpu
from kvcalib.prediction import LayerCache
from kvcalib.scales import LayerScales

_DRAFT = re.compile(r"draft|mtp|eagle")
# From the engine's name for a layer's cache, and the model's dtype.
CacheNames = Callable[[str, CacheDtype], CacheDtype]


@dataclass(frozen=True)
class LayerState:
    scales: LayerScales
    backend: str
    cache: CacheDtype


@dataclass(frozen=True)
class EngineState:
    """`other_flags` are those of the launch line that the run left out, such as the server's.

    `changed_flags` ran at another value than the line's. `draft_layers` are those of a speculative
    draft that read scales.
    `caches` is empty, and `cache_tokens` None, for a release that does not show its allocation.
    """

    version: str
    gpu: str
    fnuz: bool
    dtype: str
    max_length: int
    layers: tuple[LayerState, ...]
    other_flags: tuple[str, ...]
    caches: tuple[LayerCache, ...] = ()
    cache_tokens: int | None = None
    changed_flags: tuple[str, ...] = ()
    draft_layers: tuple[LayerScales, ...] = ()

    @property
    def cache(self) -> CacheDtype:
        """The one that the launch names: layers may keep fp8 or 16 bits beside it."""
        caches = (layer.cache for layer in self.layers)
        return min(caches, key=lambda cache: (not cache.is_quantised, cache.is_fp8))

    @property
    def known_gpu(self) -> str | None:
        """As --gpu names it."""
        return modelled_gpu(self.gpu)


def seen_in(
    started: Mapping[str, Any], checkpoint: Checkpoint, cache_dtype: CacheNames
) -> EngineState | None:
    """From every rank's report, as in kvcalib_vllm_worker.py. None if there is no layer in them."""
    decoder, first = checkpoint.decoder, started["ranks"][0]
    by_layer, drafts = defaultdict(list), defaultdict(list)
    for rank in started["ranks"]:
        for name, report in rank["layers"].items():
            numbers = [*map(int, re.findall(r"(?<!\w)\d+", name))]
            nth = numbers[-1] if numbers and decoder.modules_per_layer > 1 else 0
            layer = numbers[0] * decoder.modules_per_layer + nth if numbers else -1
            if _DRAFT.search(name) or layer >= decoder.num_layers:
                if cache_dtype(report["cache"], CacheDtype(first["dtype"])).is_calibrated:
                    drafts[numbers[0] if numbers else 0].append(report)
            else:
                by_layer[layer].append(report)
    per_head = any(len(scale.values) > 1 for scale in checkpoint.scales if scale.role != "offset")

    def joined(layer: int, parts: Sequence[Sequence[float]]) -> tuple[float, ...]:
        """Ranks hold consecutive heads, and several may hold the same one."""
        copies = max(len(parts) // decoder.shapes[layer].kv_heads, 1)
        values = tuple(value for part in parts[::copies] for value in part)
        return values if per_head or len(set(values)) > 1 else values[:1]

    layers = tuple(
        LayerState(
            LayerScales(layer, *(joined(layer, [rank[kind] for rank in ranks]) for kind in "kvq")),
            ranks[0]["backend"],
            cache_dtype(ranks[0]["cache"], CacheDtype(first["dtype"])),
        )
        for layer, ranks in sorted(by_layer.items())
        if layer in decoder.attention
    )
    about = {key: first[key] for key in ("gpu", "fnuz", "dtype", "max_length")}
    about |= {"caches": _caches(started["ranks"]), "cache_tokens": first.get("cache_tokens")}
    about["changed_flags"] = tuple(started.get("changed_flags", ()))
    about["draft_layers"] = tuple(
        LayerScales(layer, *(_over_ranks(ranks, kind) for kind in "kvq"))
        for layer, ranks in sorted(drafts.items())
    )
    others = tuple(dict.fromkeys(started["other_flags"]))
    return (
        EngineState(started["version"], **about, layers=layers, other_flags=others)
        if layers
        else None
    )


def _over_ranks(ranks: Sequence[Mapping[str, Any]], kind: str) -> tuple[float, ...]:
    values = tuple(value for rank in ranks for value in rank[kind])
    return values if len(set(values)) > 1 else values[:1]


def _caches(ranks: Sequence[Mapping[str, Any]]) -> tuple[LayerCache, ...]:
    """Each module's, over all ranks."""
    shares = defaultdict(list)
    for rank in ranks:
        for name, share in rank.get("caches", {}).items():
            shares[name].append(share)
    return tuple(
        LayerCache(sum(share["bytes_per_token"] for share in own), own[0]["window"])
        for own in shares.values()
    )
