"""What a KV cache can hold. Flags and configs resolve to these once; nothing tests a string."""

from dataclasses import dataclass
from enum import StrEnum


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
    """The values of --kv-cache-dtype, once `auto` and `fp8` are resolved."""

    FP8_E4M3 = "fp8_e4m3"
    FP8_E5M2 = "fp8_e5m2"
    BFLOAT16 = "bfloat16"
    FLOAT16 = "float16"
    FLOAT32 = "float32"

    @property
    def is_fp8(self) -> bool:
        return self in FORMATS


FORMATS = {CacheDtype.FP8_E4M3: E4M3, CacheDtype.FP8_E5M2: E5M2}
