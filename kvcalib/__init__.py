"""Calibrate fp8 KV-cache scales, and check that the engine will load them and answer well."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from kvcalib.errors import KvcalibError
from kvcalib.findings import Finding
from kvcalib.progress import Note, Step
from kvcalib.results import Quality, Result
from kvcalib.version import __version__

if TYPE_CHECKING:
    from kvcalib.commands.apply import apply
    from kvcalib.commands.calibrate import calibrate
    from kvcalib.commands.compare import compare
    from kvcalib.commands.verify import verify

__all__ = [
    "Finding",
    "KvcalibError",
    "Note",
    "Quality",
    "Result",
    "Step",
    "__version__",
    "apply",
    "calibrate",
    "compare",
    "verify",
]


def __getattr__(name: str) -> Any:
    """Import a command on first use, so that --help and the other commands do not wait for it."""
    if name in ("apply", "calibrate", "compare", "verify"):
        return getattr(import_module(f"kvcalib.commands.{name}"), name)
    raise AttributeError(f"module 'kvcalib' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
