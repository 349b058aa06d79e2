"""A verdict, what it covers, and its JSON form."""

import math
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from kvcalib.findings import Finding, open_doubts, passes
from kvcalib.prediction import Capacity, Prediction

from .quality import Advice, Observation, Quality, ServerGap, ServerInfo, TaskResult

SCHEMA_VERSION = 1
Verdict = Literal["PASSED", "NOT MEASURED", "UNCONFIRMED", "FAILED"]


@dataclass(frozen=True)
class Speed:
    """`decode` and `prefill` are times the speed with a 16-bit cache, where that is known.

    From the `benchmark`, they are another model's; `elsewhere` says that it also ran on another
    GPU or backend. From the `engine`, `sequences` prompts of `length` tokens were timed together.
    """

    source: Literal["benchmark", "engine"]
    decode: float | None = None
    prefill: float | None = None
    elsewhere: bool = False
    decode_tokens_per_second: float | None = None
    prefill_tokens_per_second: float | None = None
    sequences: int | None = None
    length: int | None = None

    def against(self, in_16_bits: "Speed") -> "Speed":
        def ratio(ours: float | None, theirs: float | None) -> float | None:
            return ours / theirs if ours and theirs else None

        return replace(
            self,
            decode=ratio(self.decode_tokens_per_second, in_16_bits.decode_tokens_per_second),
            prefill=ratio(self.prefill_tokens_per_second, in_16_bits.prefill_tokens_per_second),
        )


@dataclass(frozen=True)
class Candidate:
    """A cache, and what it costs. The KLs are as in `Quality`.

    `faults` has the code of each error that it got. `serve_command` is None for scale 1.0 in a
    checkpoint that has scales, since no flag sets those aside.
    """

    name: str
    cache: str
    backend: str
    skip_layers: tuple[int, ...]
    kl: float
    kl_interval: tuple[float, float] | None
    kl_decode: float
    max_kl: float
    faults: tuple[str, ...]
    bytes_per_token: int | None
    bytes_per_token_16bit: int | None
    speed: Speed | None
    serve_command: str | None
    guesses: tuple[str, ...] = ()
    tasks: tuple[TaskResult, ...] | None = None
    recommended: bool = False

    @property
    def gain(self) -> float | None:
        """How many times as many tokens fit in the same memory as with 16 bits."""
        if not (self.bytes_per_token and self.bytes_per_token_16bit):
            return None
        return self.bytes_per_token_16bit / self.bytes_per_token

    @property
    def is_eligible(self) -> bool:
        return not self.faults and self.serve_command is not None


@dataclass(frozen=True)
class Subject:
    """What was judged, and when (UTC). The last four are None if the model did not run.

    `context` is the most tokens that the model takes, and `served_length` the most that the launch
    allows. `revision` is the hub commit.
    """

    model: str
    revision: str | None
    weights_fingerprint: str
    context: int | None
    date: str
    served_length: int | None = None
    data: str | None = None
    reference: str | None = None
    device: str | None = None
    dtype: str | None = None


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
    allowed: tuple[str, ...] = ()
    subject: Subject | None = None
    server_info: ServerInfo | None = None
    observation: Observation | None = None
    tasks: tuple[TaskResult, ...] | None = None
    candidates: tuple[Candidate, ...] | None = None

    @property
    def verdict(self) -> Verdict:
        if not passes(self.findings, strict=self.strict, allowed=self.allowed):
            return "FAILED"
        if self.doubts:
            return "UNCONFIRMED"
        return "PASSED" if self.qualities or self.observation or self.server else "NOT MEASURED"

    @property
    def ok(self) -> bool:
        """Exit status 0: nothing fails, and no doubt is left that was not `allowed`."""
        return self.verdict in ("PASSED", "NOT MEASURED")

    @property
    def confirmed(self) -> bool:
        """Whether the launch was measured to its full length, and no doubt was even raised."""
        return bool(self.qualities or self.observation or self.server) and not open_doubts(
            self.findings
        )

    @property
    def doubts(self) -> list[str]:
        return list(dict.fromkeys(f.message for f in open_doubts(self.findings, self.allowed)))

    @property
    def recommended(self) -> Candidate | None:
        return next((each for each in self.candidates or () if each.recommended), None)

    @property
    def quality(self) -> Quality | None:
        return next(iter(self.qualities.values()), None)

    @property
    def capacity(self) -> Capacity | None:
        """Of the first engine. None if the layout of its cache is not known."""
        return next((prediction.capacity for prediction in self.engines.values()), None)

    def to_json(self) -> dict[str, Any]:
        """Strict JSON: a number that is not finite becomes "nan", "inf" or "-inf"."""
        document = {
            "schema_version": SCHEMA_VERSION,
            "ok": self.ok,
            "confirmed": self.confirmed,
            "doubts": self.doubts,
            "subject": self.subject and asdict(self.subject),
            "findings": [asdict(finding) for finding in self.findings],
            "engines": {name: self._engine_json(name) for name in self.engines},
            "quality": self.quality and asdict(self.quality),
            "capacity": self.capacity and asdict(self.capacity),
            "server": self.server and [asdict(gap) for gap in self.server],
            "server_info": self.server_info and asdict(self.server_info),
            "observation": self.observation and asdict(self.observation),
            "tasks": self.tasks and [asdict(task) for task in self.tasks],
            "candidates": self.candidates and [asdict(each) for each in self.candidates],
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
            "rollback_command": prediction.rollback_command,
            "backend": prediction.backend,
            "basis": prediction.basis,
            "gpu": prediction.gpu,
            "fnuz": prediction.fnuz,
            "observed": prediction.observed,
            "guesses": prediction.guesses,
            "layers": [asdict(layer) for layer in prediction.layers],
            "quality": quality and asdict(quality),
            "capacity": prediction.capacity and asdict(prediction.capacity),
        }


def _strict(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return value
