"""Calibrate fp8 KV-cache scales, and prove that the engine will load them and answer well."""

from .apply import apply
from .calibrate import calibrate
from .errors import KvcalibError
from .progress import Note, Step
from .report.findings import Finding
from .report.results import Quality, Result
from .verify import verify
from .version import __version__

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
    "verify",
]
