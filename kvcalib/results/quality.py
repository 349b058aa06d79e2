"""What a check measured: in simulation, in the engine, at a server, and on tasks."""

import math
from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class Limits:
    """The limits other than the KL's. `python -m benchmarks.checks` measures their basis.

    A head is faulted for what it clips or underflows, or for its kernel's error, only if that
    changes the layer's output by `head_effect`. From `range_error` on, no share is too small.
    """

    clipped: float = 1e-3
    underflowed: float = 0.10
    head_effect: float = 0.01
    range_error: float = 0.10
    kernel_error: float = 0.05
    head_kernel_error: float = 0.25
    attention_error: float = 0.20
    distinct_tokens: int = 2000


@dataclass(frozen=True)
class TensorQuality:
    """A layer's or a head's Q, K or V. Shares are of its non-zero values.

    `range_error` is how much those clipped and underflowed values change the layer's output.
    """

    amax: float
    clipped: float
    underflowed: float
    range_error: float = 0.0


@dataclass(frozen=True)
class HeadQuality:
    """One KV head, with the query heads that read it.

    `output_error` is how much rounding this head changes the layer's output, after the output
    projection and relative to that output. `range_error` is the worst of Q's, K's and V's.
    `kernel_error` is the attention path's error in the worse phase, relative to this head's own
    output, and `kernel_effect` the same relative to the layer's. That phase is `kernel_phase`.
    """

    head: int
    q: TensorQuality | None
    k: TensorQuality
    v: TensorQuality
    output_error: float
    range_error: float
    kernel_error: float
    kernel_effect: float
    kernel_phase: Literal["prefill", "decode"] = "prefill"


@dataclass(frozen=True)
class LayerQuality:
    """Errors are relative L2 norms of the attention output.

    `attention_error` is what fp8 costs: exact attention on the rounded inputs against the
    unrounded. `prefill_error` and `decode_error` are the attention path's own: its output against
    exact attention on the same rounded inputs. `q` is None where the engine keeps Q in 16 bits.
    `largest_score` is the largest magnitude of a sampled score, as the softmax gets it.
    """

    layer: int
    q: TensorQuality | None
    k: TensorQuality
    v: TensorQuality
    attention_error: float
    prefill_error: float
    decode_error: float
    heads: tuple[HeadQuality, ...] = ()
    largest_score: float = 0.0


@dataclass(frozen=True)
class PositionQuality:
    """The tokens at positions `start` to `end`, the latter excluded. KLs are as in `Quality`."""

    start: int
    end: int
    tokens: int
    kl: float
    kl_decode: float
    kl_weights: float | None = None


@dataclass(frozen=True)
class KindQuality:
    """The rows of one kind of text: a --data source, or a part of the built-in text."""

    kind: str
    tokens: int
    kl: float
    kl_decode: float
    kl_weights: float | None = None


@dataclass(frozen=True)
class Quality:
    """Each KL is the mean KL(reference || fp8) per token, in nats.

    The reference is the checkpoint with a 16-bit cache, unless --reference names another. Then
    `kl_weights` is the checkpoint's KL from it with a 16-bit cache, and `kl_cache` what the fp8
    cache does to the checkpoint itself. The intervals are at 95%, over rows: of `kl`, and of the
    gain `kl_unscaled - kl`. A perplexity is None if no row has a second token. `kl_floor` is the KL
    between two sound runs with a 16-bit cache: the dtype's own noise, which no scale can remove.

    `distinct_tokens` leaves out repeated text and rows that were calibrated on. `bad_positions`
    and `bad_kinds` are the parts of the text whose KL is over `max_kl` beyond doubt.
    `passing_max_kl` is the lowest limit, roughly, under which no KL would fail.

    The proof of a fit has rows whose positions jump, so `longest_position` may be beyond the
    `longest_row`. With `unscaled_reference`, `kl_unscaled` is the source's own at scale 1.0.
    """

    tokens: int
    rows: int
    longest_position: int
    kl: float
    kl_decode: float
    kl_unscaled: float
    kl_floor: float
    kl_interval: tuple[float, float] | None
    gain_interval: tuple[float, float] | None
    top1_agreement: float
    kernel: Literal["triton", "reference"]
    layers: tuple[LayerQuality, ...]
    positions: tuple[PositionQuality, ...]
    kinds: tuple[KindQuality, ...]
    bad_positions: tuple[PositionQuality, ...]
    bad_kinds: tuple[KindQuality, ...]
    distinct_tokens: int
    perplexity: float | None
    perplexity_16bit: float | None
    reference_perplexity: float | None
    max_perplexity: float
    kl_weights: float | None
    kl_cache: float | None
    max_kl: float
    passing_max_kl: float | None
    longest_row: int
    unscaled_reference: bool
    limits: Limits = field(default_factory=Limits)

    @property
    def against_unscaled(self) -> Literal["better", "worse", "alike"]:
        """How these scales compare with 1.0, beyond the noise between rows."""
        low, high = self.gain_interval or (0.0, 0.0)
        if low > 0 or not math.isfinite(self.kl_unscaled):
            return "better"
        return "worse" if high < 0 else "alike"

    @property
    def is_nonsense(self) -> bool:
        """Whether the checkpoint fails to predict the text even with a 16-bit cache."""
        return not (self.perplexity_16bit or 0.0) <= self.max_perplexity


@dataclass(frozen=True)
class LayerCost:
    layer: int
    estimated_kl: float


@dataclass(frozen=True)
class Advice:
    """Layers to leave in 16 bits, the KL measured so, and the share by which the cache grows."""

    skip_layers: tuple[int, ...]
    kl: float
    cache_growth: float
    serve_command: str
    ranking: tuple[LayerCost, ...]


@dataclass(frozen=True)
class ObservedLayer:
    layer: int
    backend: str
    kv_cache_dtype: str


@dataclass(frozen=True)
class Observation:
    """The fields are as in `Quality`, and the reference is the same engine with a 16-bit cache.

    Each KL is estimated from the tokens that the engine lists as its likeliest.

    The `generated_tokens` are sampled in one batch, and count only as a kind of text, whose `kl` is
    from reading them back as a prompt. `bad_generations` are their positions that are over the
    limit, in all the sequences or in one. The text under each LoRA adapter is a kind too.

    `acceptance` is the share of speculated tokens that were accepted, if the launch speculates.
    """

    gpu: str
    dtype: str
    layers: tuple[ObservedLayer, ...]
    tokens: int
    rows: int
    distinct_tokens: int
    decode_steps: int
    generated_tokens: int
    longest_position: int
    kl: float
    kl_decode: float
    kl_interval: tuple[float, float] | None
    positions: tuple[PositionQuality, ...]
    kinds: tuple[KindQuality, ...]
    bad_positions: tuple[PositionQuality, ...]
    bad_kinds: tuple[KindQuality, ...]
    bad_generations: tuple[PositionQuality, ...]
    perplexity: float
    reference_perplexity: float
    max_perplexity: float
    max_kl: float
    passing_max_kl: float | None
    acceptance: float | None = None
    acceptance_16bit: float | None = None

    @property
    def is_nonsense(self) -> bool:
        return not self.reference_perplexity <= self.max_perplexity


@dataclass(frozen=True)
class ServerGap:
    """How far a server is from the unquantised model in one part of the live check, in nats.

    `prompts` names the part: a kind of prompt, or a band of positions. `gap` is the server's and
    `own_gap` that of our fp8 path. `measure` says what was compared: by default, the mean absolute
    difference in the generated tokens' log-probabilities. docs/verify.md describes the others.
    """

    prompts: str
    longest_prompt: int
    tokens: int
    gap: float
    own_gap: float
    limit: float
    measure: str = "log-probabilities"


@dataclass(frozen=True)
class ServerInfo:
    """What a server says of itself. None where it publishes nothing."""

    url: str
    model: str
    version: str | None = None
    cache_dtype: str | None = None
    cache_tokens: int | None = None
    engine: str | None = None
    max_length: int | None = None


# dropped  the score fell by more than both the noise and the margin
# unable   the 16-bit model cannot do it either, so it tells nothing
# unclear  there are too few questions to tell
# noisy    of a part only: it fell by more than the margin, but chance could explain that
# held     it fell by no more than the margin
Outcome = Literal["dropped", "unable", "unclear", "noisy", "held"]


@dataclass(frozen=True, kw_only=True)
class TaskScore:
    """`interval` is the 95% one of `score - reference_score`, and `margin` is in the same unit.

    In retrieval, a part has the `length` of its rows, or the `depth` of its keys, or both.
    """

    name: str
    metric: str
    questions: int
    score: float
    reference_score: float
    interval: tuple[float, float] | None
    higher_is_better: bool
    margin: float
    outcome: Outcome
    length: int | None = None
    depth: str | None = None

    @property
    def share_lost(self) -> float:
        """The change for the worse, as --task-margin counts it."""
        change = (self.score - self.reference_score) / max(1.0, abs(self.reference_score))
        return math.inf if math.isnan(change) else -change if self.higher_is_better else change

    @property
    def is_band(self) -> bool:
        """One length at all depths, or one depth at all lengths."""
        return (self.length is None) != (self.depth is None)

    @property
    def is_cell(self) -> bool:
        """One depth at one length."""
        return self.length is not None and self.depth is not None


@dataclass(frozen=True, kw_only=True)
class TaskResult(TaskScore):
    """The whole task by its first metric. `parts` are its other metrics, subtasks, lengths and
    depths. It was `observed` in the engine under --run, and otherwise simulated.
    """

    engine: str
    observed: bool
    parts: tuple[TaskScore, ...] = ()
