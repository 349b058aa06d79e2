"""Calibrate fp8 KV-cache scales, and prove that the engine will load them and answer well."""

from kvcalib.commands.apply import apply
from kvcalib.commands.calibrate import calibrate
from kvcalib.commands.verify import verify
from kvcalib.errors import KvcalibError
from kvcalib.findings import Finding
from kvcalib.progress import Note, Step
from kvcalib.results import Quality, Result
from kvcalib.version import __version__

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
