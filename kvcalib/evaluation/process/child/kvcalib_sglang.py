"""SGLang, through its `Engine` class."""

import json
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import numpy as np
from kvcalib_driver import FOLDER
from kvcalib_engine import Engine, Row, Steps
from kvcalib_sglang_scheduler import BiasFirstToken, run_scheduler
from sglang.srt.entrypoints import engine
from sglang.srt.server_args import ServerArgs, prepare_server_args

# These go back to their defaults. Most would reach beyond the loopback, or wait for a peer.
_LEFT_OUT = (
    *("nnodes", "node_rank", "dist_init_addr", "use_ray", "disaggregation_mode", "enable_trace"),
    *("kv_events_config", "hicache_storage_backend", "tokenizer_worker_num"),
    "speculative_algorithm",  # no draft is read or counted here, so it stays a doubt
)
_ALWAYS = {"host": "127.0.0.1", "enable_metrics": False, "enable_custom_logit_processor": True}
_RENAMED = {"max_tokens": "max_new_tokens", "seed": "sampling_seed"}


class _ObservedEngine(engine.Engine):  # type: ignore[misc]
    run_scheduler_process_func = staticmethod(run_scheduler)


def start(job: dict[str, Any]) -> Engine:
    args, changed_flags = _server_args(job)
    return Sglang(_ObservedEngine(server_args=args), job["listed"], changed_flags)


def _server_args(job: dict[str, Any]) -> tuple[Any, list[str]]:
    """The launch as SGLang's own parser reads it, and the line's flags that are then changed."""
    from_cli_args, changed_flags = ServerArgs.from_cli_args, []
    ServerArgs.add_cli_args(parser := ArgumentParser())
    settings = {name: parser.get_default(name) for name in _LEFT_OUT} | job["settings"]

    def with_settings(parsed: Namespace) -> Any:
        for name, value in settings.items():
            if getattr(parsed, name, None) not in (value, parser.get_default(name)):
                changed_flags.append(f"--{name.replace('_', '-')}")
        vars(parsed).update(settings | _ALWAYS)
        return from_cli_args(parsed)

    def refuse(_: ArgumentParser, message: str) -> None:
        raise ValueError(message)

    with (
        mock.patch.object(ServerArgs, "from_cli_args", with_settings),
        mock.patch.object(ArgumentParser, "error", refuse),
    ):
        args = prepare_server_args(["--model-path", settings["model_path"], *job["flags"]])
    return args, changed_flags


@dataclass(frozen=True)
class Sglang(Engine):  # type: ignore[misc]
    """SGLang lists each token as (log-probability, id, text)."""

    engine: Any
    listed: int
    changed_flags: list[str]

    def describe(self) -> dict[str, Any]:
        ranks = [json.loads(file.read_text()) for file in sorted(FOLDER.glob("rank-*.json"))]
        return {"ranks": ranks, "other_flags": [], "changed_flags": self.changed_flags}

    def read(self, row: Row) -> tuple[Steps, Any]:
        (info,) = self._ask_listing([row], [{"max_tokens": 1}], self.listed, logprob_start_len=0)
        own = [logprob for logprob, *_ in info["input_token_logprobs"][1:]]
        steps = self._steps(info["input_top_logprobs"][1:] + info["output_top_logprobs"])
        return steps, np.array(own, np.float32)

    def generate(self, prompts: list[Row], each: list[dict[str, Any]]) -> list[tuple[Row, Steps]]:
        """SGLang reports a step after its bias, so only the first step is given one."""
        more = {}
        if any("logit_bias" in own for own in each):
            more["custom_logit_processor"] = BiasFirstToken.to_str()
            each = [BiasFirstToken.options(**own) for own in each]
        return [
            (
                [token for _, token, *_ in info["output_token_logprobs"]],
                self._steps(info["output_top_logprobs"]),
            )
            for info in self._ask_listing(prompts, each, self.listed, **more)
        ]

    def score(self, rows: list[Row], starts: list[int]) -> Iterator[tuple[float, bool]]:
        infos = self._ask_listing(rows, [{"max_tokens": 1}] * len(rows), 1, logprob_start_len=0)
        for first, info in zip(starts, infos, strict=True):
            owns, tops = info["input_token_logprobs"][first:], info["input_top_logprobs"][first:]
            for (own, *_), ((likeliest, *_),) in zip(owns, tops, strict=True):
                yield own, own >= likeliest

    def complete(self, prompts: list[Row], each: list[dict[str, Any]]) -> list[Row]:
        no_limit = [own | {"top_k": own.get("top_k") or -1} for own in each]  # SGLang refuses 0
        return [list(reply["output_ids"]) for reply in self._ask(prompts, no_limit)]

    def _ask(self, prompts: list[Row], each: list[dict[str, Any]], **more: Any) -> Any:
        options = [{_RENAMED.get(key, key): value for key, value in own.items()} for own in each]
        replies = self.engine.generate(input_ids=prompts, sampling_params=options, **more)
        for reply in replies:
            if (ending := reply["meta_info"]["finish_reason"])["type"] == "abort":
                raise RuntimeError(ending["message"])
        return replies

    def _ask_listing(
        self, prompts: list[Row], each: list[dict[str, Any]], listed: int, **more: Any
    ) -> list[Any]:
        options = [{"temperature": 0, "ignore_eos": True} | own for own in each]
        replies = self._ask(prompts, options, return_logprob=True, top_logprobs_num=listed, **more)
        return [reply["meta_info"] for reply in replies]

    def _steps(self, tops: Any) -> Steps:
        numbers = (x for top in tops for logprob, token, *_ in top for x in (token, logprob))
        return np.fromiter(numbers, np.float32).reshape(len(tops), self.listed, 2)
