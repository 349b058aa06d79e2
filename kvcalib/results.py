"""The typed results of `calibrate`, `verify` and `apply`, and their JSON form."""

import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from kvcalib.findings import Finding, passes
from kvcalib.prediction import Prediction
from kvcalib.scales import KINDS

SCHEMA_VERSION = 1


@dataclass(frozen=True)
class TensorQuality:
    """One layer's Q, K or V. Shares are of its non-zero values."""

    amax: float
    clipped: float
    underflowed: float


@dataclass(frozen=True)
class LayerQuality:
    """Errors are relative L2 norms of the attention output.

    `attention_error` is what fp8 costs: exact attention on the rounded inputs against the
    unrounded. `prefill_error` and `decode_error` are the attention path's own: its output against
    exact attention on the same rounded inputs. `q` is None where the engine keeps Q in 16 bits.
    """

    layer: int
    q: TensorQuality | None
    k: TensorQuality
    v: TensorQuality
    attention_error: float
    prefill_error: float
    decode_error: float


@dataclass(frozen=True)
class PositionQuality:
    """The tokens at positions `start` to `end`, the latter excluded."""

    start: int
    end: int
    tokens: int
    kl: float
    kl_decode: float


@dataclass(frozen=True)
class Quality:
    """Each KL is the mean KL(unquantised || fp8) per token, in nats.

    The intervals are at 95%, over rows: of `kl`, and of the gain `kl_unscaled - kl`.
    """

    tokens: int
    rows: int
    longest_position: int
    kl: float
    kl_decode: float
    kl_unscaled: float
    kl_interval: tuple[float, float] | None
    gain_interval: tuple[float, float] | None
    top1_agreement: float
    kernel: Literal["triton", "reference"]
    layers: tuple[LayerQuality, ...]
    positions: tuple[PositionQuality, ...]

    @property
    def against_unscaled(self) -> Literal["better", "worse", "alike"]:
        """How these scales compare with 1.0, beyond the noise between rows."""
        low, high = self.gain_interval or (0.0, 0.0)
        if low > 0 or not math.isfinite(self.kl_unscaled):
            return "better"
        return "worse" if high < 0 else "alike"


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
class Plan:
    """What a dry run would have done. `tensor_names` are the first layer's; memory is estimated."""

    format: str
    tensor_names: tuple[str, ...]
    data: str
    rows: int
    tokens: int
    device: str
    dtype: str
    weight_bytes: int
    hidden_state_bytes: int
    bytes_to_write: int


@dataclass(frozen=True)
class ServerGap:
    """Mean absolute log-probability differences from the unquantised model, in nats.

    `gap` is the server's and `own_gap` that of our fp8 path, on the tokens that the server
    generated after one kind of prompt.
    """

    prompts: str
    longest_prompt: int
    tokens: int
    gap: float
    own_gap: float
    limit: float


@dataclass(frozen=True)
class Result:
    """`quality` is that of the first engine in `qualities`, or None if nothing was measured."""

    findings: tuple[Finding, ...]
    engines: dict[str, Prediction] = field(default_factory=dict)
    qualities: dict[str, Quality] = field(default_factory=dict)
    server: tuple[ServerGap, ...] | None = None
    advice: Advice | None = None
    plan: Plan | None = None
    output: Path | None = None
    strict: bool = False

    @property
    def ok(self) -> bool:
        return passes(self.findings, strict=self.strict)

    @property
    def quality(self) -> Quality | None:
        return next(iter(self.qualities.values()), None)

    @property
    def measurable(self) -> dict[str, Prediction]:
        """The launches that give an fp8 cache with scales that can be computed with."""
        return {name: p for name, p in self.engines.items() if _is_measurable(p)}

    def adding(self, findings: Iterable[Finding]) -> "Result":
        return replace(self, findings=(*self.findings, *findings))

    def to_json(self) -> dict[str, Any]:
        """Strict JSON: a number that is not finite becomes "nan", "inf" or "-inf"."""
        document = {
            "schema_version": SCHEMA_VERSION,
            "ok": self.ok,
            "findings": [asdict(finding) for finding in self.findings],
            "engines": {name: self._engine_json(name) for name in self.engines},
            "quality": self.quality and asdict(self.quality),
            "server": self.server and [asdict(gap) for gap in self.server],
            "advice": self.advice and asdict(self.advice),
            "plan": self.plan and asdict(self.plan),
            "output": self.output and str(self.output),
        }
        return {key: _strict(value) for key, value in document.items()}

    def _engine_json(self, name: str) -> dict[str, Any]:
        prediction, quality = self.engines[name], self.qualities.get(name)
        return {
            "version": prediction.version,
            "loads": prediction.loads,
            "kv_cache_dtype": prediction.kv_cache_dtype.value,
            "serve_command": prediction.serve_command,
            "backend": prediction.backend,
            "basis": prediction.basis,
            "layers": [asdict(layer) for layer in prediction.layers],
            "quality": quality and asdict(quality),
        }


def _is_measurable(prediction: Prediction) -> bool:
    values = (value for layer in prediction.layers for kind in KINDS for value in layer.of(kind))
    usable = all(0 < value < math.inf for value in values)
    return (
        prediction.loads and prediction.kv_cache_dtype.is_fp8 and usable and bool(prediction.layers)
    )


def _strict(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return value
