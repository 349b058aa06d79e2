"""The file behind --quantization-param-path: one number for each rank and layer, K and V alike."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from kvcalib.cache_format import E4M3
from kvcalib.checkpoint import filenames
from kvcalib.checkpoint.contents import Checkpoint, Json
from kvcalib.checkpoint.decoder import Decoder
from kvcalib.engines.audit import USABLE, intended_scales, is_usable, placeholder_layers
from kvcalib.engines.startup import fewer_ranks, splits_over
from kvcalib.findings import DEFAULT_CACHE, RECALIBRATE, REPAIR, Code, Finding, Remedy
from kvcalib.scales import LayerScales

from .release import NAME

_DTYPE = E4M3.torch_dtype
_ROUNDING = 2.0**-8  # the tensors may be bfloat16


def scale_files(decoder: Decoder, scales: Sequence[LayerScales]) -> dict[str, Json]:
    layers = {str(layer.layer): _one_number(layer) for layer in scales}
    return {
        file: {
            "model_type": decoder.model_type,
            "kv_cache": {
                "dtype": _DTYPE,
                "scaling_factor": {str(rank): dict(layers) for rank in range(tp)},
            },
        }
        for tp, file in filenames.SGLANG_SCALES.items()
        if splits_over(decoder, tp)
    }


def read_scale_file(
    checkpoint: Checkpoint, tp: int, flag: str | None
) -> tuple[tuple[LayerScales, ...], list[Finding]]:
    """model_runner_components/load_model_utils.py: load_kv_cache_scales. A rank that cannot use
    the file runs at 1.0, and logs that the scales were loaded."""
    decoder = checkpoint.decoder
    unscaled = tuple(LayerScales(layer) for layer in decoder.attention)
    file = filenames.SGLANG_SCALES.get(tp, "")
    if file not in checkpoint.documents:
        message = (
            f"SGLang takes this model's scales only from a file, and there is none for {tp} "
            "rank(s): it runs at 1.0."
        )
        fix = REPAIR
        if not file:  # kvcalib writes none for this many ranks
            counts = [n for n in fewer_ranks(decoder, tp) if n in filenames.SGLANG_SCALES]
            fix = Remedy("verify", ("--tp", counts[0]))
        return unscaled, [Code.SCALE_FILE_MISSING.finding(message, fix, NAME)]
    if flag != "fp8_e4m3":
        message = f"SGLang reads {file} only with --kv-cache-dtype fp8_e4m3, so it runs at 1.0."
        return unscaled, [Code.SCALE_FILE_UNREAD.finding(message, DEFAULT_CACHE, NAME)]
    ranks, findings = [], []
    for rank in range(tp):
        try:
            ranks.append(_validated(checkpoint.documents[file], decoder, rank, tp))
        except ValueError as fault:
            ranks.append(dict.fromkeys(range(decoder.num_layers), 1.0))
            message = f"SGLang rejects {file} and runs at 1.0, though it logs success: {fault}."
            findings.append(Code.SCALE_FILE_INVALID.finding(message, REPAIR, NAME))
    findings = list(dict.fromkeys(findings)) or list(_audit(checkpoint, file, ranks))
    values = {i: _by_head([rank[i] for rank in ranks], decoder) for i in decoder.attention}
    return tuple(LayerScales(layer, both, both) for layer, both in values.items()), findings


def _one_number(scales: LayerScales) -> float:
    """The larger of K's and V's scale, so that neither clips."""
    return max(scales.k_scale + scales.v_scale)


def _validated(document: Json, decoder: Decoder, rank: int, tp: int) -> dict[int, float]:
    """model_loader/weight_utils.py: QuantParamSchema, KVCacheQuantSchema."""
    if document.get("model_type") != decoder.model_type:
        raise ValueError(f"model_type must be {decoder.model_type!r}")
    cache = document.get("kv_cache")
    if not isinstance(cache, dict) or cache.get("dtype") != _DTYPE:
        raise ValueError(f"kv_cache.dtype must be {_DTYPE!r}")
    table: Any = cache.get("scaling_factor")
    try:
        ranks = {int(r): {int(i): float(x) for i, x in row.items()} for r, row in table.items()}
    except (AttributeError, OverflowError, TypeError, ValueError):
        raise ValueError("scaling_factor must map ranks to layers to numbers") from None
    if sorted(ranks) != list(range(tp)):
        raise ValueError(f"it must hold exactly ranks 0 to {tp - 1}")
    layers = list(range(decoder.num_layers))
    if sorted(ranks[rank]) != layers or any(len(row) != len(layers) for row in ranks.values()):
        raise ValueError(f"each rank must hold exactly layers 0 to {len(layers) - 1}")
    return ranks[rank]


def _by_head(by_rank: list[float], decoder: Decoder) -> tuple[float, ...]:
    """Of ranks that replicate one KV head, the smallest scale: it is the first to clip."""
    tp, heads = len(by_rank), decoder.num_kv_heads
    if len(set(by_rank)) == 1:
        return (by_rank[0],)
    starts = (head * tp // heads for head in range(heads))
    return tuple(min(by_rank[start : start + max(tp // heads, 1)]) for start in starts)


def _audit(checkpoint: Checkpoint, file: str, ranks: list[dict[int, float]]) -> Iterator[Finding]:
    intended = intended_scales(checkpoint)
    layers = checkpoint.decoder.attention
    placeholders = {
        layer
        for rank in ranks
        for layer in placeholder_layers(
            checkpoint, {i: {rank[i]} for i in layers}, lambda scales: {_one_number(scales)}
        )
    }
    for layer in layers:
        values = [rank[layer] for rank in ranks]
        stored = intended.get((layer, "k"), []) + intended.get((layer, "v"), [])
        needed = max((value for scale in stored for value in scale.values), default=0.0)
        if not all(map(is_usable, values)):
            code, fault = Code.INVALID_SCALE, f"is not {USABLE}"
        elif needed < math.inf and min(values) < needed * (1 - _ROUNDING):
            code, fault = Code.SCALE_FILE_TOO_SMALL, "is below the larger of its K and V scales"
        elif layer in placeholders:
            code, fault = Code.PLACEHOLDER_SCALES, "is exactly 1.0"
        else:
            continue
        message = f"This layer's number in {file} {fault}."
        yield code.finding(message, RECALIBRATE, NAME, layer)
