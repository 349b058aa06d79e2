"""Models of what pinned engine versions do with a checkpoint. They never touch the disk."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from kvcalib.checkpoint.contents import Checkpoint
from kvcalib.errors import OptionError
from kvcalib.findings import Finding
from kvcalib.prediction import Prediction

from . import sglang, trtllm, vllm
from .audit import audit_checkpoint, audit_prediction
from .conflict import audit_conflict
from .engine import Engine, Launch

ENGINES = {engine.name: engine for engine in (vllm.ENGINE, sglang.ENGINE, trtllm.ENGINE)}


@dataclass(frozen=True)
class Judgement:
    predictions: dict[str, Prediction]
    findings: tuple[Finding, ...]


def parse_engines(specs: Sequence[str]) -> list[tuple[Engine, str | None]]:
    """Read `NAME[==VERSION]` arguments."""
    if not specs:
        raise OptionError("No engine is named.", f"Use {', '.join(ENGINES)}.")
    versions: dict[str, str | None] = {}
    for spec in specs:
        name, pinned, version = (part.strip() for part in spec.lower().partition("=="))
        if name not in ENGINES or (pinned and not version):
            raise OptionError(
                f"Unknown engine {spec!r}.", f"Use {', '.join(ENGINES)}, or NAME==VERSION."
            )
        if versions.setdefault(name, version or None) != (version or None):
            raise OptionError(f"{name} is named with two versions.", "Check one version a run.")
    return [(ENGINES[name], version) for name, version in versions.items()]


def engine_specs(engine: str | Sequence[str]) -> list[str]:
    """One `NAME[==VERSION]` or several, checked."""
    specs = [engine] if isinstance(engine, str) else list(engine)
    parse_engines(specs)
    return specs


def judge(checkpoint: Checkpoint, engines: Sequence[str], launch: Launch) -> Judgement:
    """Predict each engine's launch, and list everything wrong with it."""
    predictions, findings = {}, list(audit_checkpoint(checkpoint))
    for engine, version in parse_engines(engines):
        flags = replace(launch, version=version)
        predictions[engine.name] = prediction = engine.predict(checkpoint, flags)
        findings += audit_conflict(checkpoint, engine, flags)
        findings += [*prediction.findings, *audit_prediction(checkpoint, prediction)]
    return Judgement(predictions, tuple(findings))
