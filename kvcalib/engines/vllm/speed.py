"""How fast each cache is against 16 bits, on an H100.

docs/caches.md gives the method, and `python -m benchmarks.formats speed` measures it again.
"""

from typing import NamedTuple

from kvcalib.cache_format import CacheDtype
from kvcalib.prediction import Prediction
from kvcalib.results import Speed


class Timing(NamedTuple):
    backend: str
    prefill_tokens_per_second: float
    decode_step_ms: float


TIMINGS = {
    CacheDtype.BFLOAT16: Timing("FLASH_ATTN", 140_000, 4.48),
    CacheDtype.FP8_E4M3: Timing("FLASH_ATTN", 140_000, 3.25),
    CacheDtype.FP8_PER_TOKEN_HEAD: Timing("TRITON_ATTN", 57_000, 6.82),
    CacheDtype.INT8_PER_TOKEN_HEAD: Timing("TRITON_ATTN", 58_000, 6.72),
    CacheDtype.INT4_PER_TOKEN_HEAD: Timing("TRITON_ATTN", 40_000, 10.0),
}


def benchmark_speed(prediction: Prediction) -> Speed | None:
    """None for a cache that was not timed. A skipped layer takes its share of 16 bits' time."""
    cache, base = prediction.kv_cache_dtype, TIMINGS[CacheDtype.BFLOAT16]
    if (own := TIMINGS.get(cache) if cache.is_quantised else base) is None:
        return None
    skipped = len(prediction.skip_layers)
    share = skipped and skipped / (skipped + len(prediction.layers))

    def speed(time: float) -> float:
        return round(1 / (share + (1 - share) * time), 3)

    return Speed(
        "benchmark",
        decode=speed(own.decode_step_ms / base.decode_step_ms),
        prefill=speed(base.prefill_tokens_per_second / own.prefill_tokens_per_second),
        elsewhere=(prediction.gpu, prediction.backend) != ("h100", own.backend),
    )
