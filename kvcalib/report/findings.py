"""Findings: one fact about a checkpoint, with a stable code that docs/findings.md explains."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Literal, get_args

Severity = Literal["error", "warning", "info"]


@dataclass(frozen=True)
class Finding:
    """A message leaves its layer's number to `layer`, so that equal faults fold into one line."""

    code: str
    severity: Severity
    message: str
    fix: str
    engine: str | None = None
    layer: int | None = None


@dataclass(frozen=True)
class Folded:
    """A finding, and all the layers that it was made for."""

    finding: Finding
    layers: tuple[int, ...] = ()

    @property
    def place(self) -> str:
        """Such as `vllm, layers 0-3, 7`. Empty for a finding about the whole job."""
        noun = "layers" if len(self.layers) > 1 else "layer"
        layers = f"{noun} {spans(self.layers)}" if self.layers else None
        return ", ".join(filter(None, [self.finding.engine, layers]))


def passes(findings: Iterable[Finding], *, strict: bool = False) -> bool:
    failing = ("error", "warning") if strict else ("error",)
    return not any(finding.severity in failing for finding in findings)


def fold(findings: Iterable[Finding]) -> list[Folded]:
    """One entry for a fault that repeats over layers. The gravest come first."""
    layers: dict[Finding, set[int]] = defaultdict(set)
    for finding in findings:
        layers[replace(finding, layer=None)] |= set() if finding.layer is None else {finding.layer}
    folded = [Folded(finding, tuple(sorted(numbers))) for finding, numbers in layers.items()]
    return sorted(folded, key=lambda entry: get_args(Severity).index(entry.finding.severity))


def layer_faults(findings: Iterable[Finding], engine: str) -> dict[int, Severity]:
    """The gravest error or warning of each layer that has one under this engine."""
    own = (f for f in findings if f.engine in (engine, None) and f.severity != "info")
    return {n: entry.finding.severity for entry in reversed(fold(own)) for n in entry.layers}


def spans(layers: Iterable[int]) -> str:
    """Spell layer numbers compactly: `0-3, 7`."""
    runs = groupby(enumerate(sorted(set(layers))), key=lambda pair: pair[1] - pair[0])
    groups = [[layer for _, layer in run] for _, run in runs]
    return ", ".join(f"{g[0]}-{g[-1]}" if len(g) > 1 else str(g[0]) for g in groups)
