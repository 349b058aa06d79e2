"""What `--run` saw in the user's own engine."""

from dataclasses import dataclass

from .quality import KindQuality, PositionQuality


@dataclass(frozen=True)
class ObservedLayer:
    layer: int
    backend: str
    kv_cache_dtype: str


@dataclass(frozen=True)
class Observation:
    """The fields are as in `Quality`, and the reference is the same engine with a 16-bit cache.

    Each KL is estimated from the tokens that the engine lists as its likeliest.
    """

    gpu: str
    dtype: str
    layers: tuple[ObservedLayer, ...]
    tokens: int
    rows: int
    distinct_tokens: int
    decode_steps: int
    longest_position: int
    kl: float
    kl_decode: float
    kl_interval: tuple[float, float] | None
    positions: tuple[PositionQuality, ...]
    kinds: tuple[KindQuality, ...]
    bad_positions: tuple[PositionQuality, ...]
    bad_kinds: tuple[KindQuality, ...]
    perplexity: float
    reference_perplexity: float
    max_perplexity: float
    max_kl: float
    passing_max_kl: float | None

    @property
    def is_nonsense(self) -> bool:
        return not self.reference_perplexity <= self.max_perplexity
