"""Where an engine would raise at start-up, its model raises too."""

from typing import Any

from kvcalib.checkpoint.contents import Json
from kvcalib.findings import Finding

from .audit import REPAIR

CORRECT = "Correct the quantisation config, or export the checkpoint again."
TITLES = {"vllm": "vLLM", "sglang": "SGLang", "trtllm": "TensorRT-LLM"}


class LoadFailure(Exception):
    """`reason` completes the sentence "vLLM does not start: ..."."""

    def __init__(
        self, reason: str, fix: str = REPAIR, layer: int | None = None, code: str = "load-failure"
    ) -> None:
        super().__init__(reason)
        self.fix, self.layer, self.code = fix, layer, code

    def finding(self, engine: str) -> Finding:
        message = f"{TITLES[engine]} does not start: {self}."
        return Finding(self.code, "error", message, self.fix, engine, self.layer)


def json_object(value: Any, what: str) -> Json:
    if not isinstance(value, dict):
        raise LoadFailure(f"{what} must be a JSON object", CORRECT)
    return value
