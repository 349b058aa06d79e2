"""What the live check found."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ServerGap:
    """How far a server is from the unquantised model in one part of the live check, in nats.

    `prompts` names the part: a kind of prompt, or a band of positions. `gap` is the server's and
    `own_gap` that of our fp8 path. `measure` says what was compared: by default, the mean absolute
    difference in the generated tokens' log-probabilities. docs/live.md describes the others.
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
