"""vLLM, through its `LLM` class."""

import os
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from kvcalib_engine import Engine, Row, Steps
from vllm import LLM, EngineArgs, SamplingParams
from vllm.utils.argparse_utils import FlexibleArgumentParser

# A release without these is one that kvcalib cannot read, and not a launch that fails.
_from_engine_args, _collective_rpc = LLM.from_engine_args, LLM.collective_rpc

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
_MOST_STOPS = 4  # vLLM refuses more. They only save time: kvcalib cuts the text at all of them


def start(job: dict[str, Any]) -> Engine:
    # With its core in this process, it starts sooner and raises its own errors.
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    args, others = _engine_args(job)
    llm = _from_engine_args(args)
    return Vllm(llm, job, others)


def _engine_args(job: dict[str, Any]) -> tuple[Any, list[str]]:
    """The launch as vLLM's own parser reads it, and the flags that are then left out."""
    others: list[str] = []

    class Parser(FlexibleArgumentParser):  # type: ignore[misc]
        def parse_known_args(self, *args: Any, **named: Any) -> tuple[Any, list[str]]:
            known, rest = super().parse_known_args(*args, **named)
            others.extend(word.partition("=")[0] for word in rest if word.startswith("--"))
            return known, []

        def error(self, message: str) -> None:
            raise ValueError(message)

    parsed = EngineArgs.add_cli_args(Parser()).parse_args(job["flags"])
    if getattr(parsed, "speculative_config", None):  # it rules out logit_bias
        parsed.speculative_config, others = None, [*others, "--speculative-config"]
    vars(parsed).update(_LOCAL_ONLY | job["settings"])  # a release passes over those that it lacks
    if job.get("clears_scales"):  # a CUDA graph would keep them
        parsed.enforce_eager = True
    parsed.worker_extension_cls, parsed.disable_log_stats = "kvcalib_vllm_worker.Reader", True
    return EngineArgs.from_cli_args(parsed), others


@dataclass(frozen=True)
class Vllm(Engine):  # type: ignore[misc]
    llm: Any
    job: dict[str, Any]
    other_flags: list[str]

    def describe(self) -> dict[str, Any]:
        ranks = _collective_rpc(self.llm, "kvcalib_read")
        if self.job.get("clears_scales"):
            _collective_rpc(self.llm, "kvcalib_clear_scales")
        return {"ranks": ranks, "other_flags": self.other_flags}

    def read(self, row: Row) -> tuple[Steps, Any]:
        """Unless they are flat, a long row's answers are millions of objects."""
        listed = self.job["listed"]
        options = {"max_tokens": 1, "prompt_logprobs": listed, "flat_logprobs": True}
        (reply,) = self._ask_listing([row], [options])
        flat = reply.prompt_logprobs
        columns = [np.fromiter(column, np.float32) for column in (flat.token_ids, flat.logprobs)]
        # Each step has its own token, and then the likeliest in order.
        steps = np.stack(columns, 1).reshape(len(row) - 1, 1 + listed, 2)
        last = self._likeliest([reply.outputs[0].logprobs[0]])
        return np.concatenate([steps[:, 1:], last]), steps[:, 0, 1]

    def generate(self, prompts: list[Row], each: list[dict[str, Any]]) -> list[tuple[Row, Steps]]:
        answers = (reply.outputs[0] for reply in self._ask_listing(prompts, each))
        return [(list(answer.token_ids), self._likeliest(answer.logprobs)) for answer in answers]

    def score(self, rows: list[Row], starts: list[int]) -> Iterator[tuple[float, bool]]:
        options = {"temperature": 0, "max_tokens": 1, "prompt_logprobs": 1, "detokenize": False}
        replies = self._ask(rows, [options] * len(rows))
        for row, first, reply in zip(rows, starts, replies, strict=True):
            for step, token in zip(list(reply.prompt_logprobs)[first:], row[first:], strict=True):
                own = step[token].logprob
                yield own, all(own >= other.logprob for other in step.values())

    def complete(self, prompts: list[Row], each: list[dict[str, Any]]) -> list[Row]:
        replies = self._ask(prompts, [own | {"stop": own["stop"][:_MOST_STOPS]} for own in each])
        return [list(reply.outputs[0].token_ids) for reply in replies]

    def seconds(self, rows: Any, new_tokens: list[int]) -> list[float]:
        return seconds_to_answer(self.llm, rows, new_tokens)

    def _ask(self, prompts: list[Row], each: list[dict[str, Any]]) -> Any:
        rows = [{"prompt_token_ids": prompt} for prompt in prompts]
        return self.llm.generate(rows, [SamplingParams(**own) for own in each], use_tqdm=False)

    def _ask_listing(self, prompts: list[Row], each: list[dict[str, Any]]) -> Any:
        usual = {"temperature": 0, "ignore_eos": True, "detokenize": False}
        return self._ask(prompts, [usual | {"logprobs": self.job["listed"]} | own for own in each])

    def _likeliest(self, steps: Any) -> Steps:
        listed = self.job["listed"]
        pairs = ([(token, entry.logprob) for token, entry in step.items()] for step in steps)
        top = [sorted(step, key=lambda pair: -pair[1])[:listed] for step in pairs]
        return np.array(top, dtype=np.float32).reshape(-1, listed, 2)


def seconds_to_answer(llm: Any, rows: Any, new_tokens: list[int]) -> list[float]:
    """To all `rows` at once, with answers of each length."""
    prompts = [{"prompt_token_ids": row} for row in rows.tolist()]

    def seconds(tokens: int) -> float:
        options = {"temperature": 0, "ignore_eos": True, "detokenize": False}
        began = time.perf_counter()
        llm.generate(prompts, SamplingParams(max_tokens=tokens, **options), use_tqdm=False)
        return time.perf_counter() - began

    return list(map(seconds, new_tokens))
