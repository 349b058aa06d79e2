"""`--report`: where the page may go, and putting it there. The page itself is `document`'s."""

import os
import secrets
import stat
import tempfile
from contextlib import suppress
from pathlib import Path

from kvcalib.checkpoint.write import check_local_path
from kvcalib.errors import OutputError
from kvcalib.findings import Code
from kvcalib.options import Source
from kvcalib.progress import launched_rank
from kvcalib.results import Result

_CHECK_PATH = "Check the path, its permissions and the free space."


def check_report_path(report: Source | None) -> None:
    """Refuse before any work is done, and leave no trace.

    The report's folder need not exist yet: it may be the one that `calibrate` is about to make.
    """
    if report is None or launched_rank():
        return
    check_local_path(report, "--report")
    try:
        folder = next(parent for parent in _target(report).parents if parent.exists())
        tempfile.TemporaryFile(dir=folder).close()
    except (OSError, ValueError) as error:
        raise OutputError(f"Cannot write {report}: {_reason(error)}.", _CHECK_PATH) from error


class ReportError(OutputError):
    """The job is done, and `result` is its verdict. Only the page is missing."""

    code = Code.REPORT_NOT_WRITTEN

    def __init__(self, message: str, fix: str, result: Result) -> None:
        super().__init__(message, fix)
        self.result = result


def write_report(result: Result, name: str, report: Source | None) -> None:
    """Write the page of the checkpoint `name`."""
    if report is None or launched_rank():
        return
    try:
        from .document import render_page

        path, page = _target(report), render_page(result, name)
        # An output folder that held a dry run's report would be refused by the real run.
        if result.plan and not path.parent.exists():
            raise OutputError("a dry run makes no folder", "Name a file in a folder that exists.")
        _write(path, page)
    except Exception as error:
        message = f"The report {report} was not written: {_reason(error)}."
        fix = _CHECK_PATH if isinstance(error, OSError) else getattr(error, "fix", "")
        raise ReportError(message, fix, result) from error


def _target(report: Source) -> Path:
    """The file behind any links, if it is new or is an HTML file that may be replaced."""
    path = Path(os.path.realpath(report))
    fix = "Give --report a file name that ends in .html."
    if path.suffix.lower() not in (".html", ".htm"):
        raise OutputError(f"{report} is not an HTML file.", fix)
    with suppress(FileNotFoundError):
        if not stat.S_ISREG(path.stat().st_mode):
            raise OutputError(f"{report} exists, and is not a file.", fix)
        if not os.access(path, os.W_OK):
            raise OutputError(f"{report} is read-only.", "Choose another name.")
    return path


def _write(path: Path, page: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".kvcalib-{secrets.token_hex(8)}")
    try:
        with draft.open("x", encoding="utf-8") as file:
            file.write(page)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _reason(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    text = str(error).removesuffix(".")
    return text if isinstance(error, OutputError) else f"{type(error).__name__}: {text}"
