"""`--report`: a result as one HTML page."""

from pathlib import Path

from .results import Result


def check_report_path(report: str | Path | None) -> None:
    if report is not None:
        raise NotImplementedError


def with_report(result: Result, name: str, report: str | Path | None) -> Result:
    return result
