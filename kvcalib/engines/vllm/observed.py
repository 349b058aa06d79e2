"""What a running vLLM shows of its layers, put in the place of the prediction."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from kvcalib.cache_format import CacheDtype
from kvcalib.checkpoint.contents import Checkpoint
from kvcalib.engines.audit import same_scale
from kvcalib.engines.dialects import DIALECTS
from kvcalib.findings import Code, Finding, spans
from kvcalib.prediction import LayerCache, Prediction
from kvcalib.scales import KINDS, LayerScales
from kvcalib.serve_command import ServeCommand

from .launch import cache_dtype
from .release import NAME
from .source import backend_on

_GPUS = {"h100": "H[128]00", "a100": "A[18]00", "l40s": "L40", "b200": "B200", "mi300x": "MI3[02]"}
_DRAFT = re.compile(r"draft|mtp|eagle")
# Findings that the engine's start has answered, and those that its scales have.
_ANSWERED = {
    *(Code.UNMODELLED_ARCHITECTURE, Code.UNMODELLED_VERSION),
    *(Code.LOAD_FAILURE, Code.BACKEND_UNSUPPORTED),
}
_ABOUT_SCALES = {
    *(Code.SCALES_IGNORED, Code.SCALES_RULED_OUT, Code.ATTENTION_EXCLUDED),
    *(Code.CACHE_MISREAD, Code.RANGE_HALVED),
}


@dataclass(frozen=True)
class LayerState:
    scales: LayerScales
    backend: str
    cache: CacheDtype


@dataclass(frozen=True)
class EngineState:
    """`other_flags` are those of the launch line that the run left out, such as the server's.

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

    @property
    def cache(self) -> CacheDtype:
        caches = [layer.cache for layer in self.layers]
        return next((cache for cache in caches if cache.is_quantised), caches[0])

    @property
    def known_gpu(self) -> str | None:
        """As --gpu names it."""
        return next((name for name, ours in _GPUS.items() if re.search(ours, self.gpu)), None)


def seen_in(started: Mapping[str, Any], checkpoint: Checkpoint) -> EngineState | None:
    """From every rank's report. None if there is no layer in them."""
    decoder, first = checkpoint.decoder, started["ranks"][0]
    by_layer = defaultdict(list)
    for rank in started["ranks"]:
        for name, report in rank["layers"].items():
            if (numbers := re.findall(r"(?<!\w)\d+", name)) and not _DRAFT.search(name):
                nth = int(numbers[-1]) if decoder.modules_per_layer > 1 else 0
                by_layer[int(numbers[0]) * decoder.modules_per_layer + nth].append(report)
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
    others = tuple(dict.fromkeys(started["other_flags"]))
    return (
        EngineState(started["version"], **about, layers=layers, other_flags=others)
        if layers
        else None
    )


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


def as_observed(predicted: Prediction, seen: EngineState, checkpoint: Checkpoint) -> Prediction:
    """`predicted` is for the release and the GPU that were seen."""
    cached = [layer for layer in seen.layers if layer.cache is seen.cache]
    backends = list(dict.fromkeys(layer.backend for layer in cached))
    in_prefill, in_decode = predicted.fp8_query_in_prefill, predicted.fp8_query_in_decode
    if (backends, seen.cache) != ([predicted.backend], predicted.kv_cache_dtype):
        in_prefill, in_decode = backend_on(predicted.gpu, backends[0]).fp8_query(seen.cache)
    holds = any({*layer.scales.k_scale, *layer.scales.v_scale} != {1.0} for layer in cached)
    observed = replace(
        predicted,
        version=seen.version,
        gpu=seen.known_gpu or seen.gpu,
        loads=True,
        kv_cache_dtype=seen.cache,
        layers=tuple(layer.scales for layer in cached),
        backend=" and ".join(backends),
        scale_route="tensors" if holds else predicted.scale_route,
        reads_q_scale=in_prefill or in_decode,
        fp8_query_in_prefill=in_prefill,
        fp8_query_in_decode=in_decode,
        observed=True,
        guesses=tuple(_guesses(seen, checkpoint, predicted.command)),
        skip_layers=tuple(layer.scales.layer for layer in seen.layers if layer not in cached),
        fnuz=seen.fnuz and seen.cache is CacheDtype.FP8_E4M3,
    )
    differences = list(_differences(predicted, observed))
    answered = _ANSWERED | (_ABOUT_SCALES if holds and differences else set())
    findings = [finding for finding in predicted.findings if finding.code not in answered]
    findings += [_differs(predicted, differences)] if differences else []
    return replace(observed, findings=tuple(findings))


def as_failed(predicted: Prediction, failure: Finding, version: str | None) -> Prediction:
    """What was predicted to stop it stays, since that comes with a remedy."""
    unmodelled = (Code.UNMODELLED_ARCHITECTURE, Code.UNMODELLED_VERSION)
    findings = (*(f for f in predicted.findings if f.code not in unmodelled), failure)
    seen = {"loads": False, "layers": (), "observed": True, "guesses": (), "findings": findings}
    return replace(predicted, version=version or predicted.version, **seen)  # type: ignore[arg-type]


def _guesses(seen: EngineState, checkpoint: Checkpoint, command: ServeCommand) -> Iterator[str]:
    if unseen := checkpoint.decoder.attention.keys() - {s.scales.layer for s in seen.layers}:
        yield f"the cache of layers {spans(unseen)}, which it does not show"
    shown = {flag.name for flag in command.flags}
    for flag in seen.other_flags:
        if not DIALECTS[NAME].passes(name := flag.replace("_", "-")):
            named = flag if name in shown else command.redact(flag)
            yield f"that {named}, which was left out, changes nothing"


def _differences(predicted: Prediction, observed: Prediction) -> Iterator[str]:
    if not predicted.loads:
        yield "it starts"
        return
    if predicted.backend != observed.backend:
        yield f"the backend is {observed.backend}, not {predicted.backend}"
    if predicted.kv_cache_dtype is not observed.kv_cache_dtype:
        yield f"the cache is {observed.kv_cache_dtype}, not {predicted.kv_cache_dtype}"
    elif observed.kv_cache_dtype.is_calibrated:
        ours, theirs = ({s.layer: s for s in p.layers} for p in (predicted, observed))
        alike = (
            n
            for n in ours.keys() & theirs.keys()
            if all(same_scale(ours[n].of(kind), theirs[n].of(kind)) for kind in KINDS)
        )
        if others := (ours.keys() | theirs.keys()) - set(alike):
            yield f"layers {spans(others)} have other scales"


def _differs(predicted: Prediction, differences: Sequence[str]) -> Finding:
    message = f"vLLM does not do as the static check predicts: {'; '.join(differences)}."
    fix = "This verdict rests on what was observed. Gate this launch with --run, not --static."
    severity = "info" if predicted.guesses else "warning"
    return Code.PREDICTION_DIFFERS.finding(message, fix, NAME, severity=severity)  # type: ignore[arg-type]
