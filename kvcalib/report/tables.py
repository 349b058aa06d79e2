"""A result's tables as plain text, for the page and the terminal to lay out."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from kvcalib.prediction import Prediction
from kvcalib.results import Advice, LayerQuality, Plan, Quality, ServerGap
from kvcalib.scales import KINDS

from .wording import figure, percent, scale, size


@dataclass(frozen=True)
class Table:
    """The first column names the row."""

    headers: Sequence[str]
    rows: Sequence[Sequence[str]]

    def beside(self, other: "Table") -> "Table":
        """Join two tables of the same rows."""
        rows = [[*left, *right[1:]] for left, right in zip(self.rows, other.rows, strict=True)]
        return Table([*self.headers, *other.headers[1:]], rows)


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

    def row(layer: LayerQuality) -> list[str]:
        tensors = [tensor for tensor in (layer.q, layer.k, layer.v) if tensor]
        return [
            str(layer.layer),
            percent(_worst(tensor.clipped for tensor in tensors), 3),
            percent(_worst(tensor.underflowed for tensor in tensors), 2),
            percent(layer.attention_error),
            percent(_worst([layer.prefill_error, layer.decode_error])),
        ]

    headers = ["layer", "clipped", "underflow", "attention error", "kernel error"]
    return Table(headers, [row(layer) for layer in quality.layers])


def position_table(quality: Quality) -> Table:
    rows = [
        [f"{p.start:,}-{p.end - 1:,}", f"{p.tokens:,}", figure(p.kl), figure(p.kl_decode)]
        for p in quality.positions
    ]
    return Table(["positions", "tokens", "prefill KL", "decode KL"], rows)


def server_table(gaps: Sequence[ServerGap]) -> Table:
    rows = [
        [g.prompts, f"{g.longest_prompt:,}", f"{g.tokens:,}"]
        + [figure(nats) for nats in (g.gap, g.own_gap, g.limit)]
        for g in gaps
    ]
    return Table(["prompts", "longest", "generated", "server's gap", "our gap", "limit"], rows)


def ranking_table(advice: Advice) -> Table:
    rows = [[str(cost.layer), figure(cost.estimated_kl)] for cost in advice.ranking]
    return Table(["layer", "estimated KL"], rows)


def plan_facts(plan: Plan) -> dict[str, str]:
    return {
        "Format": plan.format,
        "Names": ", ".join(plan.tensor_names) or "none: the scales go in a side file",
        "Data": plan.data,
        "Compute": f"{plan.dtype} on {plan.device}",
        "Memory": f"{size(plan.weight_bytes)} of weights at a time, "
        f"{size(plan.hidden_state_bytes)} of hidden states",
        "To write": size(plan.bytes_to_write),
    }


def _worst(values: Iterable[float]) -> float:
    """Plain `max` drops a NaN unless it comes first."""
    return max(values, key=lambda value: (math.isnan(value), value))
