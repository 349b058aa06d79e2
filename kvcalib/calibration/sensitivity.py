"""How rounding in Q, K and V reaches a layer's output, to first order.

For each sampled query, the attention output passes through the output projection and is read
along one random direction. The mean square of that reading's error is the squared error of the
whole projected output. Being linear in the rounding, it costs one matrix product a candidate and
no softmax, and it splits by channel.

Shapes: h KV heads, n sampled queries times the heads of a group, t keys, d channels, c candidates.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import hardshrink

from kvcalib.attention import kernel_for
from kvcalib.attention.call import Variant
from kvcalib.attention.exact import attention_weights, group
from kvcalib.attention.rounding import SPLITTER
from kvcalib.runtime.precision import has_bfloat16_units


@dataclass(frozen=True)
class Sensitivity:
    """One row's. Each `*_effect` maps errors [c, h, t, d] to readings by channel [c, h, n, d]."""

    q: Tensor  # [h, n, d]
    k: Tensor  # [h, t, d]
    v: Tensor  # [h, t, d]
    directions: Tensor  # [h, n, d]: the reading's gradient in the attention output
    weights: Tensor  # [h, n, t]: the softmax's output
    by_score: Tensor  # [h, n, t]: the reading's gradient in q·k
    by_query: Tensor  # [h, n, d]: the reading's gradient in q

    @staticmethod
    def of(
        q: Tensor, k: Tensor, v: Tensor, positions: Tensor, directions: Tensor, variant: Variant
    ) -> "Sensitivity":
        """`q` and `directions` are [queries, heads, d], and `k` and `v` [keys, kv_heads, d]."""
        weights = attention_weights(q, k, positions, variant)
        q, directions = (group(x.float(), k.shape[1]) for x in (q, directions))
        k, v = (x.float().transpose(0, 1).contiguous() for x in (k, v))
        by_score = gradient_by_score(weights, v, directions, variant)
        # Ranking candidates needs few digits, and bfloat16 multiplies two to ten times as fast.
        coarse = torch.bfloat16 if has_bfloat16_units(q.device) else torch.float32
        weights = _without_specks(weights).to(coarse)
        return Sensitivity(q, k, v, directions, weights, by_score.to(coarse), by_score @ k)

    def k_effect(self, error: Tensor, q: Tensor) -> Tensor:
        return _mix(self.by_score, error) * q

    def v_effect(self, error: Tensor) -> Tensor:
        return _mix(self.weights, error) * self.directions[..., : error.shape[-1]]


def gradient_by_score(weights: Tensor, v: Tensor, directions: Tensor, variant: Variant) -> Tensor:
    """[h, n, t]: the gradient in q·k of `weights @ v`, read along `directions`."""
    by_weight = (directions * variant.softmax_scale) @ v.mT
    weights = weights.contiguous()  # as autograd would pass them; sinks leave a gap in each row
    return _without_specks(torch._softmax_backward_data(by_weight, weights, -1, weights.dtype))


def _without_specks(x: Tensor) -> Tensor:
    """They carry nothing. They or their squares are denormal, which slows a CPU many times over."""
    return hardshrink(x, 1e-15) if x.is_cpu else x


def rounding_error(x: Tensor, scale: Tensor) -> Tensor:
    """What e4m3 at this scale adds to `x`, where nothing clips or underflows.

    Within its range fp8 is a floating format, so this depends only on where the scale stands in
    its octave.
    """
    scaled = x / scale
    spread = scaled * SPLITTER
    return spread.sub_(spread - scaled).sub_(scaled).mul_(scale)


def rounding_errors(x: Tensor, scales: Tensor) -> Tensor:
    """Of [h, t, d] at each of [c, 1, 1, 1] scales, for a `*_effect`."""
    if kernel_for(x.device) == "reference":
        return rounding_error(x, scales)
    from . import kernel

    return kernel.rounding_errors(x, scales)


def _mix(matrix: Tensor, errors: Tensor) -> Tensor:
    """[h, n, t] times each candidate's [h, t, d], as one wide product."""
    c, h, t, d = errors.shape
    wide = errors.to(matrix.dtype).permute(1, 2, 0, 3).reshape(h, t, c * d)
    return (matrix @ wide).view(h, -1, c, d).permute(2, 0, 1, 3)
