"""Score text and long generations in an engine that has started."""

from itertools import cycle
from typing import Any

import numpy as np
from kvcalib_engine import Engine, Row, Steps

_DECODES_AT_ONCE = 16  # with their prefixes cached, all start in one batch, and then all decode


def score_text(engine: Engine, job: Any) -> dict[str, Any]:
    """As it is, and then under each adapter, whose keys start with its number and a slash."""
    rows = [row.tolist() for row in np.split(job["ids"], job["lengths"].cumsum()[:-1])]
    scores = _on_text(engine, rows, job) | _acceptance(engine, rows, job)
    for number, adapted in enumerate(engine.with_adapters()):
        scores |= {f"{number}/{key}": own for key, own in _on_text(adapted, rows, job).items()}
    return scores


def _on_text(engine: Engine, rows: list[Row], job: Any) -> dict[str, Any]:
    prefill, following = map(np.concatenate, zip(*map(engine.read, rows), strict=True))
    _check_numbers(prefill)
    # The first new token is forced to be the text's own, so the second is a decode step on it.
    # allowed_token_ids would be the plainer way, but vLLM 0.24 at times masks the allowed token.
    decode, places = [prefill[:0]], job["decoded"].tolist()
    for start in range(0, len(places), _DECODES_AT_ONCE):
        some = places[start : start + _DECODES_AT_ONCE]
        forced = [{"max_tokens": 2, "logit_bias": {rows[row][at]: 100}} for row, at in some]
        answers = engine.generate([rows[row][:at] for row, at in some], forced)
        _check_numbers(*(steps for _, steps in answers))
        if [new[0] for new, _ in answers] != [rows[row][at] for row, at in some]:
            raise RuntimeError("it does not choose a token whose logit_bias is 100")
        decode += [steps[1:] for _, steps in answers]
    return {"prefill": prefill, "decode": np.concatenate(decode), "following": following}


def _check_numbers(*answers: Steps) -> None:
    if any(np.isnan(steps).any() for steps in answers):
        raise FloatingPointError("its answers are NaN")


def _acceptance(engine: Engine, rows: list[Row], job: Any) -> dict[str, Any]:
    """Many short greedy answers: two engines' long ones soon differ, and their rates with them.

    Only their drafts count. Those of the forced steps were checked against a biased model.
    """
    if (before := engine.speculated()) is None:
        return {}
    places = job["continued"].tolist()
    each = [{"max_tokens": count} for *_, count in places]
    engine.generate([rows[row][:at] for row, at, _ in places], each)
    return {"speculated": np.subtract(engine.speculated(), before)}


def score_generations(engine: Engine, plan: dict[str, Any], job: Any) -> dict[str, Any]:
    """Sample them in one batch, unless the job brings other launches'. Then read them back."""
    prompts, count, scores = plan["prompts"], plan["new_tokens"], {}
    if (generated := job.get("generated")) is None:
        each = [{"max_tokens": count, "temperature": 1, "seed": seed} for seed in plan["seeds"]]
        if (before := engine.speculated()) is not None:
            each[-1] = {"max_tokens": count}  # few drafts are accepted in sampled text
        answers, steps = zip(*engine.generate(prompts, each), strict=True)
        _check_numbers(*steps)
        if before is not None:
            scores["generating_speculated"] = np.subtract(engine.speculated(), before)
        if any(len(answer) != count for answer in answers):
            raise RuntimeError(f"it does not generate the {count} tokens that it is asked for")
        generated, scores["generating"] = np.array(answers), np.stack(steps)
    rows = (prompt + new[:-1] for prompt, new in zip(cycle(prompts), generated.tolist()))
    reread = np.stack([engine.read(row)[0][-count:] for row in rows])
    _check_numbers(reread)
    return scores | {"generated": generated, "reread": reread}
