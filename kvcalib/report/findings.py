"""Findings: one fact about a checkpoint, with a stable code that docs/findings.md explains."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby
from typing import Literal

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


def passes(findings: Iterable[Finding], *, strict: bool = False) -> bool:
    failing = ("error", "warning") if strict else ("error",)
    return not any(finding.severity in failing for finding in findings)


def spans(layers: Iterable[int]) -> str:
    """Spell layer numbers compactly: `0-3, 7`."""
    runs = groupby(enumerate(sorted(set(layers))), key=lambda pair: pair[1] - pair[0])
    groups = [[layer for _, layer in run] for _, run in runs]
    return ", ".join(f"{g[0]}-{g[-1]}" if len(g) > 1 else str(g[0]) for g in groups)
