"""Put tasks' questions to a vLLM that has started. evaluation/tasks/questions.py has the arrays."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np

_MOST_STOPS = 4  # vLLM refuses more. They only save time: kvcalib cuts the text at all of them
_TOKENS_AT_ONCE = 2048  # few enough that no prompt is preempted while it is being scored


def answer(vllm: Any, llm: Any, job: Any) -> dict[str, Any]:
    """Nothing, if the job has no tasks."""
    if "task_ids" not in job:
        return {}
    rows = np.split(job["task_ids"], job["task_lengths"].cumsum()[:-1])
    starts = job["task_starts"].tolist()
    scores = list(_forced(vllm, llm, rows[: len(starts)], starts))
    generated = _generated(vllm, llm, rows[len(starts) :], json.loads(job["task_sampling"].item()))
    return {
        "task_logprobs": np.array([logprob for logprob, _ in scores], dtype=np.float64),
        "task_likeliest": np.array([likeliest for _, likeliest in scores], dtype=bool),
        "task_generated": np.array([token for ids in generated for token in ids], dtype=np.int32),
        "task_generated_lengths": np.array(list(map(len, generated)), dtype=np.int64),
    }


def _forced(vllm: Any, llm: Any, rows: list[Any], starts: list[int]) -> Iterator[Any]:
    """Each scored token's log-probability, and whether no other token is likelier."""
    usual = {"temperature": 0, "max_tokens": 1, "prompt_logprobs": 1, "detokenize": False}
    for some in _groups(rows):
        options = [vllm.SamplingParams(**usual) for _ in some]
        for n, reply in zip(some, _ask(llm, [rows[n] for n in some], options), strict=True):
            steps = list(reply.prompt_logprobs)[starts[n] :]
            for step, token in zip(steps, rows[n][starts[n] :].tolist(), strict=True):
                own = step[token].logprob
                yield own, all(own >= other.logprob for other in step.values())


def _groups(rows: list[Any]) -> Iterator[range]:
    first, tokens = 0, 0
    for n, row in enumerate(rows):
        tokens += len(row)
        if n + 1 == len(rows) or tokens + len(rows[n + 1]) > _TOKENS_AT_ONCE:
            yield range(first, n + 1)
            first, tokens = n + 1, 0


def _generated(vllm: Any, llm: Any, rows: list[Any], sampling: list[Any]) -> list[list[int]]:
    options = [vllm.SamplingParams(**own | {"stop": own["stop"][:_MOST_STOPS]}) for own in sampling]
    replies = _ask(llm, rows, options) if rows else []
    return [list(reply.outputs[0].token_ids) for reply in replies]


def _ask(llm: Any, rows: list[Any], options: list[Any]) -> Any:
    prompts = [{"prompt_token_ids": row.tolist()} for row in rows]
    return llm.generate(prompts, options, use_tqdm=False)
