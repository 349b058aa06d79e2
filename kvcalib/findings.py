"""Findings and their remedies. Each has a stable code, which docs/findings.md explains."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import partial
from itertools import groupby
from typing import Literal, get_args

Severity = Literal["error", "doubt", "warning", "info"]
Action = Literal[
    "calibrate", "repair", "verify", "default-cache", "unskip", "check-live", "observe", "roll-back"
]

_OPERANDS = {"calibrate": "CHECKPOINT -o OUT", "apply": "CHECKPOINT CHECKPOINT -o OUT"}


def kvcalib_command(name: str, *flags: object, on: str | None = None) -> str:
    """A command as a fix quotes it. `on` takes the place of its usual CHECKPOINT and OUT."""
    operands = _OPERANDS.get(name, "CHECKPOINT") if on is None else on
    return f"`{' '.join(filter(None, ['kvcalib', name, operands, *map(str, flags)]))}`"


class Remedy(str):
    """A fix that code can choose by `action`, and never by its words. It is its own text too.

    `flags` go into its command. `before` and `after` are sentences around it.
    """

    action: Action
    flags: tuple[object, ...]
    before: str
    after: str

    def __new__(
        cls, action: Action, flags: tuple[object, ...] = (), before: str = "", after: str = ""
    ) -> "Remedy":
        text = " ".join(filter(None, [before, _sentence(action, flags), after]))
        remedy = super().__new__(cls, text)
        remedy.action, remedy.flags, remedy.before, remedy.after = action, flags, before, after
        return remedy

    def __reduce__(self) -> tuple[object, ...]:
        return Remedy, (self.action, self.flags, self.before, self.after)


def _sentence(action: Action, flags: tuple[object, ...]) -> str:
    verify, bare = partial(kvcalib_command, "verify", *flags), kvcalib_command("verify", on="")
    return {
        "calibrate": f"Run {kvcalib_command('calibrate', *flags)}.",
        "repair": f"Run {kvcalib_command('apply', *flags)}.",
        "verify": f"Run {verify()}, and serve with its command.",
        "default-cache": (
            f"Run {bare} without --kv-cache-dtype, and serve with the command that it prints."
        ),
        "unskip": f"Run {bare} without --skip-layer.",
        "roll-back": "For a 16-bit cache, serve the source model, which has no scales.",
        "check-live": f"Check the running engine with {verify('--server URL')}.",
        "observe": f"Let your own engine answer, with {verify('--run')}.",
    }[action]


def action_of(fix: str) -> Action | None:
    return fix.action if isinstance(fix, Remedy) else None


RECALIBRATE, REPAIR = Remedy("calibrate"), Remedy("repair")
DEFAULT_CACHE, CHECK_LIVE, OBSERVE = (
    Remedy("default-cache"),
    Remedy("check-live"),
    Remedy("observe"),
)
ROLL_BACK = Remedy("roll-back")  # a command takes its place, wherever there is one
CORRECT = "Correct the quantisation config, or export the checkpoint again."
MEASURE_AT_ONE = "The measured check runs at 1.0, and says whether that is safe for this model."
OTHER_WEIGHTS = "Use unquantised, compressed-tensors, fp8, ModelOpt or Quark weights."


@dataclass(frozen=True)
class Finding:
    """A message leaves its layer's number to `layer`, so that equal faults group into one line."""

    code: str
    severity: Severity
    message: str
    fix: str
    engine: str | None = None
    layer: int | None = None


class Code(StrEnum):
    """Every finding's code, with the severities that it can have, the usual one first.

    A test holds docs/findings.md to this table.
    """

    severity: Severity
    severities: tuple[Severity, ...]

    def __new__(cls, code: str, *severities: Severity) -> "Code":
        member = str.__new__(cls, code)
        member._value_, member.severity, member.severities = code, severities[0], severities
        return member

    def finding(
        self,
        message: str,
        fix: str = "",
        engine: str | None = None,
        layer: int | None = None,
        *,
        severity: Severity | None = None,
    ) -> Finding:
        return Finding(self.value, severity or self.severity, message, fix, engine, layer)

    # Stored scales and config
    UNCALIBRATED = "uncalibrated", "error"
    MISSING_SCALE = "missing-scale", "error"
    INVALID_SCALE = "invalid-scale", "error"
    SCALE_SHAPE = "scale-shape", "error"
    CONFLICTING_SCALES = "conflicting-scales", "error"
    OTHER_CACHE_FORMAT = "other-cache-format", "error"
    UNDECLARED_SCALES = "undeclared-scales", "error"
    UNLISTED_SHARD = "unlisted-shard", "error"
    CONFIG_CONFLICT = "config-conflict", "error", "warning", "info"
    PLACEHOLDER_SCALES = "placeholder-scales", "warning"
    STALE_RECORD = "stale-record", "warning"
    MISSING_Q_SCALE = "missing-q-scale", "info"
    DRAFT_LAYER = "draft-layer", "info", "warning"

    # Any engine
    LOAD_FAILURE = "load-failure", "error"
    BACKEND_UNSUPPORTED = "backend-unsupported", "error"
    CACHE_UNQUANTISED = "cache-unquantised", "error"
    SCALE_DROPPED = "scale-dropped", "error"
    SHARED_CACHE_MISMATCH = "shared-cache-mismatch", "error"
    CACHE_MISREAD = "cache-misread", "error"
    SCALES_RULED_OUT = "scales-ruled-out", "error", "warning"
    WEIGHTS_MISMATCH = "weights-mismatch", "error"
    BEYOND_FITTED_CONTEXT = "beyond-fitted-context", "error"
    ROPE_OVERRIDE = "rope-override", "error"
    SCALES_IGNORED = "scales-ignored", "warning"
    E5M2_CACHE = "e5m2-cache", "warning"
    UNMODELLED_ARCHITECTURE = "unmodelled-architecture", "doubt"
    UNMODELLED_VERSION = "unmodelled-version", "doubt"
    UNMODELLED_GPU = "unmodelled-gpu", "doubt"
    UNMODELLED_FLAG = "unmodelled-flag", "doubt"
    UNMODELLED_SETTING = "unmodelled-setting", "doubt"
    LORA_ON_EDITED_WEIGHTS = "lora-on-edited-weights", "doubt", "error"
    UNMEASURED_ADAPTER = "unmeasured-adapter", "doubt"
    OTHER_CACHE = "other-cache", "info", "warning"

    # vLLM
    KNOWN_ENGINE_FAULT = "known-engine-fault", "error"
    SHADOWED_WEIGHTS = "shadowed-weights", "error"
    ATTENTION_EXCLUDED = "attention-excluded", "error"
    TEXT_ONLY = "text-only", "warning"
    RANGE_HALVED = "range-halved", "warning"

    # SGLang
    SCHEME_IGNORED = "scheme-ignored", "error"
    SCALE_FILE_MISSING = "scale-file-missing", "error"
    SCALE_FILE_UNREAD = "scale-file-unread", "error"
    SCALE_FILE_INVALID = "scale-file-invalid", "error"
    SCALE_FILE_TOO_SMALL = "scale-file-too-small", "error"

    # TensorRT-LLM
    UNDEPLOYABLE_CACHE = "undeployable-cache", "error"
    LOAD_UNCERTAIN = "load-uncertain", "doubt"

    # Measured quality
    HIGH_KL = "high-kl", "error"
    HIGH_DECODE_KL = "high-decode-kl", "error"
    HIGH_POSITION_KL = "high-position-kl", "error"
    HIGH_KIND_KL = "high-kind-kl", "error"
    HIGH_WEIGHTS_KL = "high-weights-kl", "error"
    CLIPPING = "clipping", "error"
    UNDERFLOW = "underflow", "error"
    QUERY_OVERFLOW = "query-overflow", "error"
    PREFILL_MISMATCH = "prefill-mismatch", "error"
    DECODE_MISMATCH = "decode-mismatch", "error"
    HUGE_SCORES = "huge-scores", "error"
    UNIT_SCALE_UNSAFE = "unit-scale-unsafe", "error"
    NONSENSE_MODEL = "nonsense-model", "doubt", "error"
    FIT_UNPROVEN = "fit-unproven", "doubt", "error"
    FIT_PROVEN = "fit-proven", "info"
    TOO_LITTLE_TEXT = "too-little-text", "doubt"
    CALIBRATION_ROWS = "calibration-rows", "doubt", "info"
    CONTENT_LEFT_OUT = "content-left-out", "warning"
    WORSE_THAN_UNSCALED = "worse-than-unscaled", "warning"
    ATTENTION_ERROR = "attention-error", "warning"
    LENGTH_UNTESTED = "length-untested", "doubt"
    DTYPE_UNTESTED = "dtype-untested", "doubt"
    UNIT_SCALE_SAFE = "unit-scale-safe", "info"
    GAIN = "gain", "info"
    NO_GAIN = "no-gain", "info"
    SKIP_LAYERS = "skip-layers", "info"
    FIT_ESTIMATE = "fit-estimate", "info"
    NOT_MEASURED = "not-measured", "info", "doubt"
    SLOWER_KERNEL = "slower-kernel", "info"

    # A live server
    SERVER_MISMATCH = "server-mismatch", "error"
    SERVER_DIFFERS = "server-differs", "error", "doubt"
    SERVER_SOUND = "server-sound", "info"

    # The engine that --run starts
    ENGINE_FAILURE = "engine-failure", "error"
    ENGINE_KL = "engine-kl", "error"
    ENGINE_LOSES_MORE = "engine-loses-more", "warning"
    RUN_DIFFERS = "run-differs", "info"
    PREDICTION_DIFFERS = "prediction-differs", "warning", "info"

    # Tasks
    TASK_DROP = "task-drop", "error"
    TASK_INCONCLUSIVE = "task-inconclusive", "doubt"

    # Comparing caches
    NO_CACHE_PASSES = "no-cache-passes", "error"
    FP8_FAILS = "fp8-fails", "info"
    CACHE_LEFT_OUT = "cache-left-out", "info"

    # Writing
    TRANSFORMERS_INCOMPATIBLE = "transformers-incompatible", "warning"
    OTHER_MODEL_TYPE = "other-model-type", "warning"
    TOKENS_DIFFER = "tokens-differ", "warning"
    REPORT_NOT_WRITTEN = "report-not-written", "warning"
    WEIGHT_FILES = "weight-files", "info"
    ALIGNED = "aligned", "info"
    FITTED = "fitted", "info"

    # Jobs that cannot be done
    BAD_OPTION = "bad-option", "error"
    BAD_CHECKPOINT = "bad-checkpoint", "error"
    BAD_DATA = "bad-data", "error"
    UNSUPPORTED = "unsupported", "error"
    NON_FINITE_ACTIVATION = "non-finite-activation", "error"
    DEVICE_FAILURE = "device-failure", "error"
    CANNOT_WRITE = "cannot-write", "error"
    SERVER_UNUSABLE = "server-unusable", "error"
    ENGINE_UNUSABLE = "engine-unusable", "error"
    INTERNAL_ERROR = "internal-error", "error"


@dataclass(frozen=True)
class FindingGroup:
    """A finding, and all the layers that it was made for."""

    finding: Finding
    layers: tuple[int, ...] = ()

    @property
    def place(self) -> str:
        """Such as `vllm, layers 0-3, 7`. Empty for a finding about the whole job."""
        noun = "layers" if len(self.layers) > 1 else "layer"
        layers = f"{noun} {spans(self.layers)}" if self.layers else None
        return ", ".join(filter(None, [self.finding.engine, layers]))


def passes(
    findings: Iterable[Finding], *, strict: bool = False, allowed: Collection[str] = ()
) -> bool:
    """An error always fails. A warning fails if `strict`, unless its code is `allowed`."""
    return not any(
        finding.severity == "error"
        or (finding.severity == "warning" and strict and finding.code not in allowed)
        for finding in findings
    )


def open_doubts(findings: Iterable[Finding], allowed: Collection[str] = ()) -> list[Finding]:
    return [each for each in findings if each.severity == "doubt" and each.code not in allowed]


def group_findings(findings: Iterable[Finding]) -> list[FindingGroup]:
    """One entry for a fault that repeats over layers. The gravest come first."""
    layers: dict[Finding, set[int]] = defaultdict(set)
    for finding in findings:
        layers[replace(finding, layer=None)] |= set() if finding.layer is None else {finding.layer}
    groups = [FindingGroup(finding, tuple(sorted(numbers))) for finding, numbers in layers.items()]
    return sorted(groups, key=lambda entry: get_args(Severity).index(entry.finding.severity))


def layer_faults(findings: Iterable[Finding], engine: str) -> dict[int, Severity]:
    """The gravest error or warning of each layer that has one under this engine."""
    own = (f for f in findings if f.engine in (engine, None) and f.severity in ("error", "warning"))
    return {
        n: entry.finding.severity for entry in reversed(group_findings(own)) for n in entry.layers
    }


def spans(layers: Iterable[int]) -> str:
    """Spell layer numbers compactly: `0-3, 7`."""
    runs = groupby(enumerate(sorted(set(layers))), key=lambda pair: pair[1] - pair[0])
    groups = [[layer for _, layer in run] for _, run in runs]
    return ", ".join(f"{g[0]}-{g[-1]}" if len(g) > 1 else str(g[0]) for g in groups)
