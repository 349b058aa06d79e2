"""Where vLLM would raise, its model raises too."""

from ...report.findings import Finding
from ..audit import REPAIR

NAME = "vllm"


class LoadFailure(Exception):
    """vLLM stops before it serves. `reason` completes the sentence "vLLM does not start: ..."."""

    def __init__(
        self, reason: str, fix: str = REPAIR, layer: int | None = None, code: str = "load-failure"
    ) -> None:
        super().__init__(reason)
        self.finding = Finding(code, "error", f"vLLM does not start: {reason}.", fix, NAME, layer)
