"""What an edit knows of the cache that it is for: how that rounds, and how much noise to expect."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from kvcalib.attention.rounding import rotated, rounded
from kvcalib.cache_format import BLOCK, E2M1_LARGEST, E4M3, FORMATS, CacheDtype, CacheFormat
from kvcalib.runtime.attention import Cached

# The variance of e4m3's relative error, for values spread evenly over their octave's logarithm.
FP8_NOISE = 0.541 * 4.0**-E4M3.mantissa_bits / 12


@dataclass(frozen=True)
class Rounding:
    """`variance` is that of each channel's error, as a smooth function of K [..., head_dim].

    `error` is the usual relative error. A coarser cache repays a bolder edit: a fit moves at the
    `learning_rate`, for `patience` times the usual steps, and mixes even channels that turn unalike
    at `least_mixing` of that rate. It counts `left_of_sink` of the first key's noise: see sink.py.
    The defaults are those for 4 bits.
    """

    held: CacheFormat
    variance: Callable[[Tensor], Tensor]
    rounds_q: bool
    error: float = 0.09
    learning_rate: float = 0.07
    least_mixing: float = 0.03
    patience: int = 2
    left_of_sink: float = 0.5

    @property
    def has_fixed_grid(self) -> bool:
        """A value rounds alike in every token, so a constant channel can be put on the grid."""
        return self.held.scale == "static"

    def applied(self, row: Cached) -> Cached:
        """In float32, at scales that are powers of two."""
        q = _at_own_scale(row.q, E4M3) if self.rounds_q else row.q.float()
        return Cached(q, self.of_cache(row.k), self.of_cache(row.v))

    def of_cache(self, x: Tensor) -> Tensor:
        return _at_own_scale(x, self.held)


def _at_own_scale(x: Tensor, held: CacheFormat) -> Tensor:
    least = x.abs().amax().float().clamp(min=1e-30) / E4M3.largest
    return rounded(x, held, least.log2().ceil().exp2()[None])


def _of_fp8(k: Tensor) -> Tensor:
    return FP8_NOISE * k.square()


def _of_int4(k: Tensor) -> Tensor:
    """A token's range sets one step, and the rotation spreads the error over its channels."""
    turned, size = rotated(k)
    step = (turned.amax(-1, keepdim=True) - turned.amin(-1, keepdim=True)) / 15
    return (step.square() / (12 * size)).expand_as(k)


def _of_nvfp4(k: Tensor) -> Tensor:
    """Steps of a half widen to two. A block's largest value has only its e4m3 scale's error."""
    blocks = k.unflatten(-1, (-1, BLOCK)).abs()
    scale = blocks.amax(-1, keepdim=True) / E2M1_LARGEST + 1e-9
    steps = blocks / scale
    on_grid = torch.minimum(0.5**2 / 12 + 7e-4 * steps**4, (E2M1_LARGEST - steps).square())
    variance: Tensor = on_grid * scale.square() + _of_fp8(blocks * steps / E2M1_LARGEST)
    return variance.flatten(-2)


ROUNDINGS = {
    CacheDtype.FP8_E4M3: Rounding(
        E4M3,
        _of_fp8,
        rounds_q=True,
        error=FP8_NOISE**0.5,
        learning_rate=0.03,
        least_mixing=0.002,
        patience=1,
        left_of_sink=1,
    ),
    CacheDtype.NVFP4: Rounding(FORMATS[CacheDtype.NVFP4], _of_nvfp4, rounds_q=True),
    CacheDtype.INT4_PER_TOKEN_HEAD: Rounding(
        FORMATS[CacheDtype.INT4_PER_TOKEN_HEAD], _of_int4, rounds_q=False
    ),
}
