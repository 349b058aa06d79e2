"""vLLM, through its `LLM` class."""

import os
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from kvcalib_engine import Engine, Row, Steps
from vllm import LLM, EngineArgs, SamplingParams
from vllm.utils.argparse_utils import FlexibleArgumentParser

# A release without these is one that kvcalib cannot read, and not a launch that fails.
_from_engine_args, _collective_rpc = LLM.from_engine_args, LLM.collective_rpc

# These would reach beyond this machine's loopback, or need replicas, which `LLM` cannot start.
_LEFT_OUT = """
    nnodes node_rank master_addr distributed_executor_backend data_parallel_size
    data_parallel_size_local data_parallel_address data_parallel_rank data_parallel_start_rank
    data_parallel_backend data_parallel_hybrid_lb data_parallel_external_lb enable_eplb eplb_config
    otlp_traces_endpoint collect_detailed_traces kv_events_config kv_transfer_config
    ec_transfer_config
"""
_SPECULATION = ("speculative_config", "spec_method", "spec_model", "spec_tokens")
_DRAFTED, _ACCEPTED = "vllm:spec_decode_num_draft_tokens", "vllm:spec_decode_num_accepted_tokens"
_MOST_STOPS = 4  # vLLM refuses more. They only save time: kvcalib cuts the text at all of them


def start(job: dict[str, Any]) -> Engine:
    # With its core in this process, it starts sooner and raises its own errors.
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    parser = EngineArgs.add_cli_args(_Parser())
    parsed = parser.parse_args(job["flags"])
    typed = {
        name: value for name, value in vars(parsed).items() if value != parser.get_default(name)
    }
    settings = {name: parser.get_default(name) for name in _LEFT_OUT.split()} | job["settings"]
    settings |= {"worker_extension_cls": "kvcalib_vllm_worker.Reader"}
    speculates = any(typed.get(name) for name in _SPECULATION)
    if speculates and hasattr(SamplingParams, "_validate_spec_decode"):  # 0.24 refuses logit_bias
        settings, speculates = settings | dict.fromkeys(_SPECULATION), False
    if "kv_cache_dtype" in settings and typed.get("speculative_config"):  # 16 bits for a draft too
        parsed.speculative_config.pop("kv_cache_dtype", None)
    if job.get("clears_scales"):  # the user's compile cache must keep no graph that lacks them
        settings["enforce_eager"] = True
    changed = [name for name in settings if typed.get(name, settings[name]) != settings[name]]
    flags = {
        "other_flags": parser.other_flags,
        "changed_flags": [f"--{name.replace('_', '-')}" for name in changed if name != "model"],
    }
    # A release passes over the settings that it lacks. Drafts are counted among its statistics.
    vars(parsed).update(settings, disable_log_stats=not speculates)
    return Vllm(_from_engine_args(EngineArgs.from_cli_args(parsed)), job, flags, speculates)


class _Parser(FlexibleArgumentParser):  # type: ignore[misc]
    """vLLM's own, but it notes the flags that only the server has."""

    other_flags: list[str]

    def parse_known_args(self, *args: Any, **named: Any) -> tuple[Any, list[str]]:
        known, rest = super().parse_known_args(*args, **named)
        self.other_flags = [word.partition("=")[0] for word in rest if word.startswith("--")]
        return known, []

    def error(self, message: str) -> None:
        raise ValueError(message)


@dataclass(frozen=True)
class Vllm(Engine):  # type: ignore[misc]
    llm: Any
    job: dict[str, Any]
    flags: dict[str, list[str]]
    speculates: bool
    adapter: Any = None

    def describe(self) -> dict[str, Any]:
        return {"ranks": _collective_rpc(self.llm, "kvcalib_read"), **self.flags}

    def with_adapters(self) -> list[Engine]:
        def request(number: int, fields: dict[str, Any]) -> Any:
            from vllm.lora.request import LoRARequest

            layout = {"is_3d_lora_weight": True} if fields.get("is_3d_lora_weight") else {}
            return LoRARequest(f"adapter-{number}", number, fields["path"], **layout)

        adapters = enumerate(self.job["adapters"], 1)
        return [replace(self, adapter=request(*each)) for each in adapters]

    def speculated(self) -> tuple[int, int] | None:
        if not self.speculates:
            return None
        metrics = self.llm.get_metrics()
        drafted, accepted = (
            sum(each.value for each in metrics if each.name == name)
            for name in (_DRAFTED, _ACCEPTED)
        )
        return drafted, accepted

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
        options = [SamplingParams(**own) for own in each]
        return self.llm.generate(rows, options, use_tqdm=False, lora_request=self.adapter)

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
