"""Element types of a KV cache. Flags and configs resolve to these once; nothing tests a string."""

from enum import StrEnum

E4M3_MAX = 448.0


class CacheDtype(StrEnum):
    FP8_E4M3 = "fp8_e4m3"
    FP8_E5M2 = "fp8_e5m2"
    BFLOAT16 = "bfloat16"
    FLOAT16 = "float16"
    FLOAT32 = "float32"

    @property
    def is_fp8(self) -> bool:
        return self in (CacheDtype.FP8_E4M3, CacheDtype.FP8_E5M2)
