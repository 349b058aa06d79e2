"""A result's tables as plain text, for the page and the terminal to lay out."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from kvcalib.prediction import Prediction
from kvcalib.results import (
    Advice,
    HeadQuality,
    KindQuality,
    LayerQuality,
    Limits,
    Observation,
    Plan,
    PositionQuality,
    Quality,
    ServerGap,
)
from kvcalib.scales import KINDS

from .wording import Fact, figure, limit, percent, scale, size


@dataclass(frozen=True)
class Table:
    """The first column names the row. `limits` are by header; `failed` rows are over theirs."""

    headers: Sequence[str]
    rows: Sequence[Sequence[str]]
    limits: Mapping[str, str] = field(default_factory=dict)
    failed: Collection[int] = ()

    @property
    def limit_row(self) -> list[str]:
        """Empty if no column has a limit."""
        return ["limit", *(self.limits.get(h, "") for h in self.headers[1:])] if self.limits else []

    def beside(self, other: "Table") -> "Table":
        """Join two tables of the same rows."""
        rows = [[*left, *right[1:]] for left, right in zip(self.rows, other.rows, strict=True)]
        return Table([*self.headers, *other.headers[1:]], rows, {**self.limits, **other.limits})


def scale_table(prediction: Prediction) -> Table:
    rows = [[str(s.layer), *(scale(s.of(kind)) for kind in KINDS)] for s in prediction.layers]
    return Table(["layer", *(f"{kind}_scale" for kind in KINDS)], rows)


def amax_table(quality: Quality) -> Table:
    rows = [
        [str(layer.layer), *(figure(t.amax) if t else "-" for t in (layer.q, layer.k, layer.v))]
        for layer in quality.layers
    ]
    return Table(["layer", *(f"{kind.upper()} amax" for kind in KINDS)], rows)


def error_table(quality: Quality) -> Table:
    """Each share is the worst of Q, K and V, and the kernel's error the worse of its two phases."""
    limits = _share_limits(quality.limits) | {
        "attention error": limit(quality.limits.attention_error),
        "kernel error": limit(quality.limits.kernel_error),
    }
    rows = [
        [
            str(layer.layer),
            *_shares(layer),
            percent(layer.attention_error),
            percent(_worst([layer.prefill_error, layer.decode_error])),
        ]
        for layer in quality.layers
    ]
    return Table(["layer", *limits], rows, limits)


def head_table(quality: Quality) -> Table:
    """Each layer's worst head, the worst layer first."""
    limits = _share_limits(quality.limits)
    limits["kernel error"] = limit(quality.limits.head_kernel_error)
    heads = [(layer.layer, head) for layer in quality.layers for head in layer.heads]
    heads.sort(key=lambda pair: _harm(pair[1], quality.limits), reverse=True)
    rows: dict[int, list[str]] = {}
    for layer, head in heads:
        if layer not in rows:
            errors = map(percent, (head.kernel_error, head.output_error, head.range_error))
            most = limit(_range_limit(head, quality.limits))
            rows[layer] = [str(layer), str(head.head), *_shares(head), *errors, most]
    headers = ["layer", "worst head", *limits, "output error", "range error", "range limit"]
    return Table(headers, list(rows.values()), limits)


def position_table(quality: Quality | Observation) -> Table:
    """A run of bad positions that is not one of the usual bands gets a row of its own."""
    bands = {(p.start, p.end): p for p in (*quality.positions, *quality.bad_positions)}
    parts = {f"{start:,}-{end - 1:,}": bands[start, end] for start, end in sorted(bands)}
    return _kl_table("positions", parts, quality.bad_positions, quality.max_kl)


def kind_table(quality: Quality | Observation) -> Table:
    parts = {part.kind: part for part in (*quality.kinds, *quality.bad_kinds)}
    return _kl_table("text", parts, quality.bad_kinds, quality.max_kl)


def server_table(gaps: Sequence[ServerGap]) -> Table:
    headers = ["prompts", "longest", "tokens", "server's gap", "our gap", "limit", "measure"]
    rows = [
        [g.prompts, f"{g.longest_prompt:,}", f"{g.tokens:,}"]
        + [figure(nats) for nats in (g.gap, g.own_gap, g.limit)]
        + [g.measure]
        for g in gaps
    ]
    return Table(headers, rows, failed=[row for row, g in enumerate(gaps) if not g.gap <= g.limit])


def ranking_table(advice: Advice) -> Table:
    rows = [[str(cost.layer), figure(cost.estimated_kl)] for cost in advice.ranking]
    return Table(["layer", "estimated KL"], rows)


def plan_facts(plan: Plan) -> list[Fact]:
    weights, states = size(plan.weight_bytes), size(plan.hidden_state_bytes)
    return [
        ("Format", plan.format),
        ("Names", ", ".join(plan.tensor_names) or "none: no scale is stored as a tensor"),
        ("Data", plan.data),
        ("Compute", f"{plan.dtype} on {plan.device}"),
        ("Memory", f"{weights} of weights at a time, {states} of hidden states"),
        ("To write", size(plan.bytes_to_write)),
    ]


def _kl_table(
    title: str,
    parts: Mapping[str, PositionQuality | KindQuality],
    bad: Collection[PositionQuality | KindQuality],
    max_kl: float,
) -> Table:
    rows = [
        [name, f"{part.tokens:,}", figure(part.kl), figure(part.kl_decode), f"{max_kl:g}"]
        for name, part in parts.items()
    ]
    failed = [row for row, part in enumerate(parts.values()) if part in bad]
    return Table([title, "tokens", "prefill KL", "decode KL", "limit"], rows, failed=failed)


def _shares(part: LayerQuality | HeadQuality) -> list[str]:
    tensors = [tensor for tensor in (part.q, part.k, part.v) if tensor]
    return [
        percent(_worst(tensor.clipped for tensor in tensors), 3),
        percent(_worst(tensor.underflowed for tensor in tensors), 2),
    ]


def _share_limits(limits: Limits) -> dict[str, str]:
    return {"clipped": limit(limits.clipped), "underflow": limit(limits.underflowed)}


def _range_limit(head: HeadQuality, limits: Limits) -> float:
    """The lower limit holds for a head that clips or underflows too much."""
    tensors = filter(None, (head.q, head.k, head.v))
    within = all(
        t.clipped <= limits.clipped and t.underflowed <= limits.underflowed for t in tensors
    )
    return limits.range_error if within else limits.head_effect


def _harm(head: HeadQuality, limits: Limits) -> tuple[float, float]:
    """A fault that reaches the layer's output outranks any amount of ordinary rounding."""
    misread = 0.0 if head.kernel_error <= limits.head_kernel_error else head.kernel_effect
    out_of_range = 0.0 if head.range_error < _range_limit(head, limits) else head.range_error
    fault = _worst([out_of_range, misread])
    if math.isnan(fault) or math.isnan(head.output_error):
        return math.inf, math.inf
    return (fault if fault >= limits.head_effect else 0.0), head.output_error


def _worst(values: Iterable[float]) -> float:
    """Plain `max` drops a NaN unless it comes first."""
    return max(values, key=lambda value: (math.isnan(value), value))
