"""The exception that stands for any that SGLang raises at start-up."""

from ...report.findings import Finding
from ..audit import REPAIR

NAME = "sglang"


class LoadFailure(Exception):
    def __init__(
        self, reason: str, fix: str = REPAIR, layer: int | None = None, code: str = "load-failure"
    ) -> None:
        super().__init__(reason)
        self.finding = Finding(code, "error", f"SGLang does not start: {reason}.", fix, NAME, layer)
