"""Put tasks' questions to an engine. evaluation/tasks/questions.py has the arrays."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np
from kvcalib_engine import Engine, Row

_TOKENS_AT_ONCE = 2048  # few enough that no prompt is preempted while it is being scored


def answer(engine: Engine, job: Any) -> dict[str, Any]:
    """Nothing, if the job has no tasks."""
    if "task_ids" not in job:
        return {}
    rows = [row.tolist() for row in np.split(job["task_ids"], job["task_lengths"].cumsum()[:-1])]
    starts = job["task_starts"].tolist()
    forced, prompts = rows[: len(starts)], rows[len(starts) :]
    scores = [each for some in _groups(forced) for each in engine.score(forced[some], starts[some])]
    generated = engine.complete(prompts, json.loads(job["task_sampling"].item())) if prompts else []
    return {
        "task_logprobs": np.array([logprob for logprob, _ in scores], dtype=np.float64),
        "task_likeliest": np.array([likeliest for _, likeliest in scores], dtype=bool),
        "task_generated": np.array([token for ids in generated for token in ids], dtype=np.int32),
        "task_generated_lengths": np.array(list(map(len, generated)), dtype=np.int64),
    }


def _groups(rows: list[Row]) -> Iterator[slice]:
    first, tokens = 0, 0
    for n, row in enumerate(rows):
        tokens += len(row)
        if n + 1 == len(rows) or tokens + len(rows[n + 1]) > _TOKENS_AT_ONCE:
            yield slice(first, n + 1)
            first, tokens = n + 1, 0
