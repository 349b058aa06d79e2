"""Choose tensor names and config by asking the engine models that `verify` uses."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations

from kvcalib.cache_format import TARGET_CACHES, CacheDtype
from kvcalib.checkpoint import edit
from kvcalib.checkpoint.contents import Checkpoint
from kvcalib.checkpoint.decoder import Decoder
from kvcalib.checkpoint.formats import (
    Format,
    compressed_tensors,
    formats_for_nvfp4,
    formats_to_write,
    quant_method,
    without_cache,
)
from kvcalib.checkpoint.names import Spelling
from kvcalib.checkpoint.shards import TensorInfo, new_scale
from kvcalib.errors import UnsupportedError
from kvcalib.findings import CORRECT, OTHER_WEIGHTS, Code, Finding, action_of, kvcalib_command
from kvcalib.scales import KINDS, LayerScales

from .audit import is_usable
from .judgement import parse_engines, predict_all
from .launch import Launch
from .target import target_gpu

_PER_TENSOR = (
    f"Use one scale per tensor: {kvcalib_command('calibrate', '--granularity tensor', on='')}."
)


@dataclass(frozen=True)
class _Layout:
    """K and V go under each of `spellings`; Q goes under `query`, or nowhere."""

    spellings: tuple[Spelling, ...]
    query: str | None
    transformers_fault: str | None


def launch_for(gpu: str, cache: str) -> Launch:
    """`cache` is calibrate's --cache-dtype. For fp8, kvcalib chooses the flags."""
    return Launch(gpu=gpu, kv_cache_dtype=None if cache == "fp8" else cache)


def place_scales(
    checkpoint: Checkpoint,
    scales: Sequence[LayerScales],
    engines: Sequence[str],
    gpu: str = "auto",
    cache: str = "fp8",
    edited: bool = False,
) -> tuple[Checkpoint, list[Finding]]:
    """The best way of storing `scales` that satisfies every engine, and any caveats of that way.

    A layer that reads another's cache gets that layer's K and V scales. A q_scale of 1.0 in every
    layer means that there is none. Raises UnsupportedError, with the engines' objections, if no
    way satisfies them all. `edited` Q and K are worth writing even if the weights rule scales out.
    """
    if TARGET_CACHES[cache].scales_itself:
        return _without_scales(checkpoint, engines, gpu, cache), []
    scales = _with_shared_caches(checkpoint.decoder, scales)
    chosen = parse_engines(engines)
    objections: list[list[Finding]] = []
    for candidate, layout in _candidates(checkpoint, scales, cache):
        for engine, _ in chosen:
            candidate = edit.with_documents(candidate, engine.side_files(candidate, scales))
        judgement = predict_all(candidate, engines, launch_for(gpu, cache))
        errors = [finding for finding in judgement.findings if finding.severity == "error"]
        scale_routes = {prediction.scale_route for prediction in judgement.predictions.values()}
        if not errors and (layout or "side-file" in scale_routes):
            return candidate, _caveats(layout)
        if edited and not layout and {each.code for each in errors} == {Code.SCALES_RULED_OUT}:
            return candidate, []  # the check measures it at 1.0
        if errors and (layout or not objections):
            objections.append(errors)
    refusal = _refusal(checkpoint, engines, objections, _is_per_head(scales))
    if (here := target_gpu(gpu)).card and here.modelled != "h100":
        refusal.fix += f" That is for this machine's {here.card}: name another with `--gpu`."
    raise refusal


def check_placeable(
    checkpoint: Checkpoint,
    engines: Sequence[str],
    per_head: bool = False,
    gpu: str = "auto",
    cache: str = "fp8",
    edited: bool = False,
) -> Checkpoint:
    """Place made-up scales, so as to fail now if real ones could not be placed after the run."""
    count = checkpoint.decoder.num_kv_heads if per_head else 1
    k, v, q = ((value,) * count for value in (0.5, 0.25, 0.125))
    scales = [LayerScales(layer, k, v, q) for layer in checkpoint.decoder.attention]
    return place_scales(checkpoint, scales, engines, gpu, cache, edited)[0]


def _without_scales(
    checkpoint: Checkpoint, engines: Sequence[str], gpu: str, cache: str
) -> Checkpoint:
    """No config can select such a cache. Without the flag, it must get a sound one: 16 bits."""
    bare = without_cache(checkpoint)
    for finding in predict_all(bare, engines, launch_for(gpu, cache)).findings:
        if finding.severity == "error":
            message = f"{checkpoint.name} cannot be served with the {cache} cache."
            raise UnsupportedError(f"{message} {finding.message}", _next_step(finding, False))
    return bare


def _with_shared_caches(decoder: Decoder, scales: Sequence[LayerScales]) -> list[LayerScales]:
    layers = {layer.layer: layer for layer in scales}
    for layer, owner in decoder.kv_sharing.items():
        if layer in decoder.attention and owner in layers:
            own = layers.get(layer, LayerScales(layer))
            layers[layer] = replace(layers[owner], layer=layer, q_scale=own.q_scale)
    return [layers[layer] for layer in sorted(layers)]


def _is_per_head(scales: Sequence[LayerScales]) -> bool:
    return any(len(layer.of(kind)) > 1 for layer in scales for kind in KINDS)


def _candidates(
    checkpoint: Checkpoint, scales: Sequence[LayerScales], cache: str
) -> Iterator[tuple[Checkpoint, _Layout | None]]:
    """Best first. The last has no tensors, for engines that read a side file."""
    per_head = _is_per_head(scales)
    formats = (formats_for_nvfp4 if cache == CacheDtype.NVFP4 else formats_to_write)(checkpoint)
    if per_head:
        formats = [
            (undeclared, own) for undeclared, own in formats if own is compressed_tensors.FORMAT
        ]
    if not formats:
        raise UnsupportedError(
            f"Only compressed-tensors can hold per-head scales, and {checkpoint.name} has "
            f"{quant_method(checkpoint)} weights.",
            _PER_TENSOR,
        )
    with_query = any(set(layer.q_scale) != {1.0} for layer in scales)
    drafts = _draft_tensors(checkpoint)
    for undeclared, own in formats:
        if own is not None:
            declared = own.declare(undeclared, per_head)
            for layout in _layouts(undeclared, own, with_query):
                tensors = _tensors(checkpoint.decoder, scales, layout, per_head)
                yield edit.with_scale_tensors(declared, tensors + drafts), layout
    if not per_head:
        yield edit.with_scale_tensors(formats[-1][0], []), None


def _layouts(checkpoint: Checkpoint, own: Format, with_query: bool) -> list[_Layout]:
    """Best first: those that transformers loads, then with q_scale, then with one name a scale."""
    layouts = [
        _Layout(spellings, query, own.transformers_fault(checkpoint, spellings))
        for count in (1, 2)
        for spellings in combinations(own.spellings, count)
        for query in (*dict.fromkeys(s["q"] for s in spellings if with_query), None)
    ]
    return sorted(layouts, key=lambda layout: (bool(layout.transformers_fault), not layout.query))


def _tensors(
    decoder: Decoder, scales: Sequence[LayerScales], layout: _Layout, per_head: bool
) -> list[TensorInfo]:
    def spread(values: tuple[float, ...], heads: int) -> list[float]:
        repeats = max(heads // len(values), 1) if per_head else 1
        return [value for value in values for _ in range(repeats)]

    named = {}
    for layer in scales:
        module = decoder.attention[layer.layer]
        if layout.query:
            named[f"{module}.{layout.query}"] = spread(layer.q_scale, decoder.num_heads)
        for spelling in layout.spellings:
            named[f"{module}.{spelling['k']}"] = spread(layer.k_scale, decoder.num_kv_heads)
            named[f"{module}.{spelling['v']}"] = spread(layer.v_scale, decoder.num_kv_heads)
    return [new_scale(name, values) for name, values in named.items()]


def _draft_tensors(checkpoint: Checkpoint) -> list[TensorInfo]:
    """Draft layers are not calibrated, so they keep whatever usable scales they came with."""
    kept = {
        scale.tensor.name: scale.values
        for scale in checkpoint.scales
        if scale.module in checkpoint.decoder.draft and len(scale.values) == 1
        if is_usable(scale.values[0])
    }
    return [new_scale(name, values) for name, values in kept.items()]


def _caveats(layout: _Layout | None) -> list[Finding]:
    if layout is None or layout.transformers_fault is None:
        return []
    message = f"transformers cannot be relied on to load this output: {layout.transformers_fault}."
    fix = "Serve the output with the chosen engines, and keep the source for transformers."
    return [Code.TRANSFORMERS_INCOMPATIBLE.finding(message, fix)]


def _refusal(
    checkpoint: Checkpoint,
    engines: Sequence[str],
    objections: Sequence[Sequence[Finding]],
    per_head: bool,
) -> UnsupportedError:
    """Lead with a fault that every layout shares; failing that, give each engine's first."""
    opening = f"No way of storing scales in {checkpoint.name} satisfies {' and '.join(engines)}."
    if not objections:
        return UnsupportedError(
            f"{opening} {quant_method(checkpoint)} weights have no place for them.",
            OTHER_WEIGHTS,
        )
    shared = [first for first in objections[0] if all(first in rest for rest in objections)]
    if shared:
        return UnsupportedError(f"{opening} {shared[0].message}", _next_step(shared[0], per_head))
    by_engine: dict[str | None, str] = {}
    for errors in objections:
        by_engine.setdefault(errors[0].engine, errors[0].message)
    fix = _next_step(objections[0][0], per_head)
    if len(engines) > 1:
        fix = "Write one checkpoint for each engine."
    return UnsupportedError(" ".join([opening, *by_engine.values()]), fix)


def _next_step(objection: Finding, per_head: bool) -> str:
    """Writing the scales anew is the usual fix, and is what has just failed."""
    if (action := action_of(objection.fix)) in ("calibrate", "repair"):
        return _PER_TENSOR if per_head else CORRECT
    if action == "default-cache":
        return "Leave out --cache-dtype, to calibrate for fp8."
    return objection.fix
