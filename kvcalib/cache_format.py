"""What a KV cache can hold. Flags and configs resolve to these once; nothing tests a string."""

import math
from dataclasses import dataclass
from enum import StrEnum
from typing import Literal, cast


@dataclass(frozen=True)
class CacheFormat:
    """How a cache stores one head's K or V for one token.

    Its `scale` is `static`, from the checkpoint, so that the cache holds round(x / scale); or is
    worked out for each `token`; or is both: the checkpoint's, times one for each `block` of values.
    `smallest` and `largest` are the magnitudes that it holds under a static scale of 1.
    """

    torch_dtype: str
    bits: int
    scale: Literal["none", "static", "token", "block"] = "none"
    smallest: float = 0.0
    largest: float = math.inf
    mantissa_bits: int = 3
    spans_zero: bool = True  # a range with a zero point is widened to include zero

    @property
    def reads_scales(self) -> bool:
        return self.scale in ("static", "block")

    @property
    def clips_above(self) -> float:
        """Within half a step of the largest value, saturating is only rounding."""
        return self.largest * (1 + 2.0 ** -(self.mantissa_bits + 1))

    def bytes_for(self, values: int) -> int:
        """A token's scale is a float32, and a block's an e4m3."""
        scales = {"token": 4, "block": values // BLOCK}
        return values * self.bits // 8 + scales.get(self.scale, 0)


BLOCK = 16
E2M1_LARGEST = 6.0
E4M3 = CacheFormat("float8_e4m3fn", 8, "static", smallest=2.0**-9, largest=448.0)
E5M2 = CacheFormat("float8_e5m2", 8, "static", smallest=2.0**-16, largest=57344.0, mantissa_bits=2)
# Backends that quantise Q do so to this format, whatever the cache is.
QUERY_FORMAT = E4M3


class CacheDtype(StrEnum):
    """The values of --kv-cache-dtype, once `auto` and `fp8` are resolved.

    Each release adds formats, so any other name, such as `turboquant_k8v4`, is a value too.
    """

    FP8_E4M3 = "fp8_e4m3"
    FP8_E5M2 = "fp8_e5m2"
    FP8_PER_TOKEN_HEAD = "fp8_per_token_head"
    INT8_PER_TOKEN_HEAD = "int8_per_token_head"
    INT4_PER_TOKEN_HEAD = "int4_per_token_head"
    NVFP4 = "nvfp4"
    BFLOAT16 = "bfloat16"
    FLOAT16 = "float16"
    FLOAT32 = "float32"

    @classmethod
    def _missing_(cls, value: object) -> "CacheDtype":
        other = str.__new__(cls, value)
        other._name_, other._value_ = str(value).upper(), str(value)
        return cast(CacheDtype, cls._value2member_map_.setdefault(value, other))

    @property
    def is_fp8(self) -> bool:
        """With static scales, which is the cache that kvcalib's kernels read."""
        return self in (self.FP8_E4M3, self.FP8_E5M2)

    @property
    def is_quantised(self) -> bool:
        return self not in (self.BFLOAT16, self.FLOAT16, self.FLOAT32)

    @property
    def short_name(self) -> str:
        """As messages and `calibrate --cache-dtype` have it: fp8, whichever its layout."""
        return "fp8" if self.is_fp8 else self.value

    @property
    def is_simulated(self) -> bool:
        """kvcalib can round to it, and so can measure it without the engine."""
        return self.is_quantised and self in FORMATS

    @property
    def is_calibrated(self) -> bool:
        """It reads the checkpoint's scales, and kvcalib can judge them."""
        return self in FORMATS and FORMATS[self].reads_scales

    @property
    def scales_itself(self) -> bool:
        """It works out a scale for each token or block, and reads none from the checkpoint."""
        return self.is_quantised and not self.is_calibrated and self != "nvfp4_4over6"


# What `calibrate --cache-dtype` takes.
TARGET_CACHES = {
    "fp8": CacheDtype.FP8_E4M3,
    "nvfp4": CacheDtype.NVFP4,
    "int4_per_token_head": CacheDtype.INT4_PER_TOKEN_HEAD,
}
# attention/rounding.py rounds to each.
FORMATS = {
    CacheDtype.FLOAT32: CacheFormat("float32", 32),
    CacheDtype.BFLOAT16: CacheFormat("bfloat16", 16),
    CacheDtype.FLOAT16: CacheFormat("float16", 16),
    CacheDtype.FP8_E4M3: E4M3,
    CacheDtype.FP8_E5M2: E5M2,
    CacheDtype.FP8_PER_TOKEN_HEAD: CacheFormat(E4M3.torch_dtype, 8, "token"),
    CacheDtype.INT8_PER_TOKEN_HEAD: CacheFormat("int8", 8, "token"),
    CacheDtype.INT4_PER_TOKEN_HEAD: CacheFormat("uint4", 4, "token"),
    CacheDtype.NVFP4: CacheFormat(
        "float4_e2m1fn_x2", 4, "block", E4M3.smallest / 2, E4M3.largest * E2M1_LARGEST
    ),
}
