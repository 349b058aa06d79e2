"""Start vLLM through its `LLM` class, and score rows of tokens or time it.

It reads job.json and job.npz in its own folder. There it leaves started.json and scores.npz, or
failed.json. Once its input closes, for whatever reason, its whole process group is killed.
"""

import json
import os
import shutil
import signal
import sys
import time
import traceback
from pathlib import Path
from typing import Any

FOLDER = Path(__file__).parent
# These would reach beyond this machine's loopback, and have no bearing on the cache.
_LOCAL_ONLY = {
    "nnodes": 1,
    "node_rank": 0,
    "master_addr": "127.0.0.1",
    "data_parallel_size": 1,
    "data_parallel_size_local": None,
    "data_parallel_address": None,
    "data_parallel_rank": None,
    "data_parallel_start_rank": None,
    "distributed_executor_backend": None,
    "otlp_traces_endpoint": None,
    "collect_detailed_traces": None,
    "kv_events_config": None,
    "kv_transfer_config": None,
    "ec_transfer_config": None,
}


def watch_parent() -> None:
    """In a process of its own, which acts even if this one hangs inside a kernel."""
    if os.fork() == 0:
        sys.stdin.buffer.read()
        shutil.rmtree(FOLDER, ignore_errors=True)
        os.killpg(0, signal.SIGKILL)


def leave(name: str, document: object) -> None:
    (FOLDER / "draft").write_text(json.dumps(document))
    (FOLDER / "draft").rename(FOLDER / name)


def engine_args(vllm: Any, base: Any, job: dict[str, Any]) -> tuple[Any, list[str]]:
    """The launch as vLLM's own parser reads it, and the flags that are then left out."""
    others: list[str] = []

    class Parser(base):  # type: ignore[misc]
        def parse_known_args(self, *args: Any, **named: Any) -> tuple[Any, list[str]]:
            known, rest = super().parse_known_args(*args, **named)
            others.extend(word.partition("=")[0] for word in rest if word.startswith("--"))
            return known, []

        def error(self, message: str) -> None:
            raise ValueError(message)

    parsed = vllm.EngineArgs.add_cli_args(Parser()).parse_args(job["flags"])
    if getattr(parsed, "speculative_config", None):  # it rules out logit_bias
        parsed.speculative_config, others = None, [*others, "--speculative-config"]
    vars(parsed).update(_LOCAL_ONLY | job["settings"])  # a release passes over those that it lacks
    parsed.worker_extension_cls, parsed.disable_log_stats = "kvcalib_worker.Reader", True
    return vllm.EngineArgs.from_cli_args(parsed), others


def seconds_to_answer(vllm: Any, llm: Any, rows: Any, new_tokens: list[int]) -> list[float]:
    """To all `rows` at once, with answers of each length."""
    prompts = [{"prompt_token_ids": row} for row in rows.tolist()]

    def seconds(tokens: int) -> float:
        options = {"temperature": 0, "ignore_eos": True, "detokenize": False}
        start = time.perf_counter()
        llm.generate(prompts, vllm.SamplingParams(max_tokens=tokens, **options), use_tqdm=False)
        return time.perf_counter() - start

    return list(map(seconds, new_tokens))


def answer(vllm: Any, llm: Any, job: dict[str, Any]) -> None:
    import kvcalib_tasks
    import numpy as np
    from kvcalib_scores import Engine, score_generations, score_text

    arrays = np.load(FOLDER / "job.npz")
    if "new_tokens" in job:
        scores = {"seconds": seconds_to_answer(vllm, llm, arrays["prompts"], job["new_tokens"])}
    else:
        engine = Engine(vllm, llm, job["listed"])
        scores = score_text(engine, arrays) | score_generations(engine, job["generations"], arrays)
        scores |= kvcalib_tasks.answer(vllm, llm, arrays)
    np.savez(FOLDER / "draft.npz", **scores)  # type: ignore[arg-type]
    (FOLDER / "draft.npz").rename(FOLDER / "scores.npz")


def main() -> None:
    watch_parent()
    job, stage, version = json.loads((FOLDER / "job.json").read_text()), "import", None
    try:
        import vllm

        stage, version = "read", vllm.__version__
        from vllm.utils.argparse_utils import FlexibleArgumentParser

        start, _ = vllm.LLM.from_engine_args, vllm.LLM.collective_rpc
        stage = "start"
        args, others = engine_args(vllm, FlexibleArgumentParser, job)
        llm = start(args)
        stage = "read"
        ranks = llm.collective_rpc("kvcalib_read")
        if job.get("clears_scales"):
            llm.collective_rpc("kvcalib_clear_scales")
        leave("started.json", {"version": version, "ranks": ranks, "other_flags": others})
        stage = "score"
        answer(vllm, llm, job)
    except BaseException as error:
        traceback.print_exc()
        sys.stderr.flush()
        cause = f"{type(error).__name__}: {error}"
        leave("failed.json", {"stage": stage, "version": version, "cause": cause})


if __name__ == "__main__":
    main()
