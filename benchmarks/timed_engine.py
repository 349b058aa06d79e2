"""Time one cache format in vLLM's own interpreter, as `compare --run` does, for formats.py.

    python timed_engine.py CONFIG_FOLDER CACHE SEQUENCES LENGTH SHORT LONG

It prints a line once it is warm, waits for one, and prints the seconds for each length of answer.
"""

import json
import os
import sys
from importlib import import_module
from pathlib import Path

import numpy as np

CHILD = Path(__file__).parents[1] / "kvcalib/evaluation/process/child"


def main() -> None:
    report = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # vLLM logs to stdout
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    import vllm

    folder, cache, *counts = sys.argv[1:]
    sequences, length, short, long = map(int, counts)
    graphs = {"cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": [sequences]}
    llm = vllm.LLM(
        folder,
        load_format="dummy",
        skip_tokenizer_init=True,
        kv_cache_dtype=cache,
        max_model_len=length + long + 1,
        max_num_seqs=sequences,
        max_num_batched_tokens=length,
        enable_prefix_caching=False,
        gpu_memory_utilization=0.05,
        kv_cache_memory_bytes=(9 if cache == "bfloat16" else 5) << 30,
        compilation_config={"mode": 0, **graphs},
    )
    sys.path.append(str(CHILD))
    seconds_to_answer = import_module("kvcalib_vllm").seconds_to_answer
    rows = np.random.default_rng(0).integers(1, 1000, (sequences, length))
    # Triton compiles a kernel anew for counts of 1 and for multiples of 16.
    for some in (rows[:2], rows[:, : length // 16]):
        seconds_to_answer(llm, some, [4])
    print("warm", file=report, flush=True)
    if sys.stdin.readline():
        seconds = seconds_to_answer(llm, rows, [1, short, long])
        print(json.dumps(seconds), file=report, flush=True)
    os._exit(0)


if __name__ == "__main__":
    main()
