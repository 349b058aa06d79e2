"""What a running vLLM shows of its layers, put in the place of the prediction."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from kvcalib.cache_format import CacheDtype
from kvcalib.checkpoint.contents import Checkpoint
from kvcalib.engines.audit import same_scale
from kvcalib.engines.dialects import DIALECTS
from kvcalib.engines.launch import Launch, is_release, layers_to_skip
from kvcalib.engines.length import check_served_length
from kvcalib.engines.target import modelled_gpu
from kvcalib.findings import Code, Finding, Remedy, kvcalib_command, spans
from kvcalib.prediction import Capacity, LayerCache, Prediction
from kvcalib.scales import KINDS, LayerScales
from kvcalib.serve_command import ServeCommand

from . import engine
from .launch import cache_dtype
from .line_failures import line_failures
from .release import NAME
from .source import backend_on
from .surveys import nearest_release

_DRAFT = re.compile(r"draft|mtp|eagle")
# Besides its doubts, the findings that the engine's start has answered, and those that its scales
# have.
_ANSWERED = {Code.LOAD_FAILURE, Code.BACKEND_UNSUPPORTED}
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
        return modelled_gpu(self.gpu)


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


def as_seen(
    asked: Prediction,
    launch: Launch,
    checkpoint: Checkpoint,
    seen: EngineState,
    in_16_bits: EngineState,
) -> Prediction:
    """What takes the place of `asked`, the prediction that was made before the engine started."""
    decoder = checkpoint.decoder
    skipped = layers_to_skip(NAME, decoder, launch.skip_layers)
    there = replace(launch, version=seen.version, gpu=seen.known_gpu or asked.gpu)
    expected = engine(seen.version).predict(checkpoint, replace(there, skip_layers=skipped))
    # A flag that is not modelled may be why the engine does otherwise than expected.
    flags = (finding for finding in asked.findings if finding.code == Code.UNMODELLED_FLAG)
    own = (*expected.findings, *flags, *check_served_length(decoder, seen.max_length, NAME))
    observed = as_observed(replace(expected, command=asked.command, findings=own), seen, checkpoint)
    capacity = Capacity.of(seen.caches, in_16_bits.caches, seen.max_length)
    return replace(
        observed,
        findings=(*observed.findings, *_not_as_asked(asked, seen)),
        capacity=capacity and replace(capacity, observed=True),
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
        skip_layers=tuple(layer.scales.layer for layer in seen.layers if layer not in cached),
        fnuz=seen.fnuz and seen.cache is CacheDtype.FP8_E4M3,
    )
    differences = list(_differences(predicted, observed))
    answered = _ANSWERED | (_ABOUT_SCALES if holds and differences else set())
    findings = [f for f in predicted.findings if f.severity != "doubt" and f.code not in answered]
    findings += _refused(seen, checkpoint, predicted.command)
    findings += _unseen(seen, checkpoint, predicted.command)
    findings += [_differs(predicted, differences)] if differences else []
    return replace(observed, findings=tuple(findings))


def as_failed(predicted: Prediction, failure: Finding, version: str | None) -> Prediction:
    """What was predicted to stop it stays, since that comes with a remedy."""
    findings = (
        *(finding for finding in predicted.findings if finding.severity != "doubt"),
        failure,
    )
    failed = replace(predicted, loads=False, layers=(), observed=True, findings=findings)
    return replace(failed, version=version or predicted.version)


def _not_as_asked(asked: Prediction, seen: EngineState) -> Iterator[Finding]:
    """--engine and --gpu may name another place than the one that was observed."""
    is_same = asked.version == seen.version or is_release(asked.version, seen.version)
    if asked.version_origin == "named" and not is_same:
        message = f"vLLM {seen.version} was observed, and {asked.version} may do otherwise."
        fix = f"Observe that release: {kvcalib_command('verify', '--run --engine-python PATH')}."
        yield Code.UNMODELLED_VERSION.finding(message, fix, NAME)
    if asked.gpu_origin == "named" and asked.gpu != seen.known_gpu:
        message = f"vLLM was observed on {seen.gpu}, and may do otherwise on {asked.gpu.upper()}."
        yield Code.UNMODELLED_GPU.finding(message, "Run on that GPU, or leave out `--gpu`.", NAME)


def _refused(seen: EngineState, checkpoint: Checkpoint, command: ServeCommand) -> list[Finding]:
    """The run starts an engine and no server, so it does not meet the server's own flags."""
    release = nearest_release(seen.version)
    if not (seen.other_flags and is_release(seen.version, release.version)):
        return []
    return [each.finding(NAME) for each in islice(line_failures(release, checkpoint, command), 1)]


def _unseen(seen: EngineState, checkpoint: Checkpoint, command: ServeCommand) -> Iterator[Finding]:
    def unseen(code: Code, message: str) -> Finding:
        fix = Remedy("check-live", after=f"If it is sound, add `--allow {code}`.")
        return code.finding(message, fix, NAME)

    if layers := checkpoint.decoder.attention.keys() - {s.scales.layer for s in seen.layers}:
        message = f"vLLM does not show the cache of layers {spans(layers)}."
        yield unseen(Code.UNMODELLED_ARCHITECTURE, message)
    shown = {str(flag.spelling).replace("_", "-"): flag.name for flag in command.flags}
    for flag in seen.other_flags:
        name = flag.replace("_", "-")
        if not DIALECTS[NAME].passes(shown.get(name, name)):
            named = flag if name in shown else command.redact(flag)
            yield unseen(Code.UNMODELLED_FLAG, f"{named} is not modelled, and the run left it out.")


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
