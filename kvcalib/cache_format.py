"""What a KV cache can hold. Flags and configs resolve to these once; nothing tests a string."""

from dataclasses import dataclass
from enum import StrEnum
from typing import cast


@dataclass(frozen=True)
class CacheFormat:
    """A floating format under a static scale: the cache holds round(x / scale).

    Rounding is to nearest even, and saturates. `smallest` is the least subnormal number.
    """

    torch_dtype: str
    smallest: float
    largest: float
    mantissa_bits: int
    bytes_per_value: int = 1

    @property
    def clips_above(self) -> float:
        """Within half a step of the largest value, saturating is only rounding."""
        return self.largest * (1 + 2.0 ** -(self.mantissa_bits + 1))


E4M3 = CacheFormat("float8_e4m3fn", smallest=2.0**-9, largest=448.0, mantissa_bits=3)
E5M2 = CacheFormat("float8_e5m2", smallest=2.0**-16, largest=57344.0, mantissa_bits=2)
# Backends that quantise Q do so to this format, whatever the cache is.
QUERY_FORMAT = E4M3


class CacheDtype(StrEnum):
    """The values of --kv-cache-dtype, once `auto` and `fp8` are resolved.

    Each release adds formats, so any other name, such as `int8_per_token_head`, is a value too.
    """

    FP8_E4M3 = "fp8_e4m3"
    FP8_E5M2 = "fp8_e5m2"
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
        """With static scales, which is the cache that kvcalib calibrates."""
        return self in FORMATS

    @property
    def is_quantised(self) -> bool:
        return self not in (self.BFLOAT16, self.FLOAT16, self.FLOAT32)

    @property
    def scales_itself(self) -> bool:
        """It works out a scale for each token or block, and reads none from the checkpoint."""
        return self.is_quantised and not self.is_fp8 and self not in ("nvfp4", "nvfp4_4over6")


FORMATS = {CacheDtype.FP8_E4M3: E4M3, CacheDtype.FP8_E5M2: E5M2}
