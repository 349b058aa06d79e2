"""Run a script beside a real vLLM whose FlashAttention reads the cache without its scales.

    python faulty_engine.py {always,in-decode,late-in-decode} SCRIPT

The layers still hold the right scales, and write with them, so only their answers show the fault.
The late one needs --enforce-eager: a CUDA graph would count no steps.
"""

import runpy
import sys
from collections import Counter
from pathlib import Path
from typing import Any

# For each fault, how many decode steps in a row come before it.
STEPS_BEFORE = {"always": 0, "in-decode": 1, "late-in-decode": 900}


class WithoutScales:
    def __init__(self, layer: Any) -> None:
        self._layer = layer

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._layer, name)
        return value / value if name.startswith(("_k_scale", "_v_scale")) else value


def main() -> None:
    _, when, script = sys.argv
    sys.path[0] = str(Path(script).parent)
    from vllm.v1.attention.backends.flash_attn import FlashAttentionImpl

    steps: Counter[int] = Counter()  # by layer

    def forward(self: Any, layer: Any, *args: Any, **named: Any) -> Any:
        batch = args[4]  # after Q, K, V and the cache
        decodes = batch is not None and batch.max_query_len == 1
        steps[id(layer)] = steps[id(layer)] + 1 if decodes else 0
        faulty = steps[id(layer)] >= STEPS_BEFORE[when]
        return sound(self, WithoutScales(layer) if faulty else layer, *args, **named)

    sound, FlashAttentionImpl.forward = FlashAttentionImpl.forward, forward
    runpy.run_path(script, run_name="__main__")


if __name__ == "__main__":
    main()
