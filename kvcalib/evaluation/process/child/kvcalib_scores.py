"""Score text and long generations in a vLLM that has started."""

from dataclasses import dataclass
from itertools import cycle
from typing import Any

import numpy as np

_DECODES_AT_ONCE = 16  # with their prefixes cached, all start in one batch, and then all decode


@dataclass(frozen=True)
class Engine:
    """Its answers are [steps, listed, 2]: the likeliest ids, and their log-probabilities."""

    vllm: Any
    llm: Any
    listed: int

    def generate(self, prompts: list[list[int]], each: list[dict[str, Any]]) -> Any:
        usual = {"temperature": 0, "logprobs": self.listed, "ignore_eos": True, "detokenize": False}
        options = [self.vllm.SamplingParams(**usual | own) for own in each]
        rows = [{"prompt_token_ids": prompt} for prompt in prompts]
        return self.llm.generate(rows, options, use_tqdm=False)

    def likeliest(self, steps: Any) -> Any:
        pairs = ([(token, entry.logprob) for token, entry in step.items()] for step in steps)
        top = [sorted(step, key=lambda pair: -pair[1])[: self.listed] for step in pairs]
        return np.array(top, dtype=np.float32).reshape(-1, self.listed, 2)

    def read(self, row: list[int]) -> tuple[Any, Any]:
        """The answer at each token of a prompt, and the log-probability of each but the first.

        Unless they are flat, a long row's are millions of objects. Each step has its own token,
        and then the likeliest in order.
        """
        options = {"max_tokens": 1, "prompt_logprobs": self.listed, "flat_logprobs": True}
        (reply,) = self.generate([row], [options])
        flat = reply.prompt_logprobs
        columns = [np.fromiter(column, np.float32) for column in (flat.token_ids, flat.logprobs)]
        steps = np.stack(columns, 1).reshape(len(row) - 1, 1 + self.listed, 2)
        last = self.likeliest([reply.outputs[0].logprobs[0]])
        return np.concatenate([steps[:, 1:], last]), steps[:, 0, 1]


def score_text(engine: Engine, job: Any) -> dict[str, Any]:
    rows = [row.tolist() for row in np.split(job["ids"], job["lengths"].cumsum()[:-1])]
    prefill, following = map(np.concatenate, zip(*map(engine.read, rows), strict=True))
    # The first new token is forced to be the text's own, so the second is a decode step on it.
    # allowed_token_ids would be the plainer way, but 0.24 at times masks the allowed token too.
    decode, places = [], job["decoded"].tolist()
    for start in range(0, len(places), _DECODES_AT_ONCE):
        some = places[start : start + _DECODES_AT_ONCE]
        forced = [{"max_tokens": 2, "logit_bias": {rows[row][at]: 100}} for row, at in some]
        replies = engine.generate([rows[row][:at] for row, at in some], forced)
        if [reply.outputs[0].token_ids[0] for reply in replies] != [rows[r][at] for r, at in some]:
            raise RuntimeError("it does not choose a token whose logit_bias is 100")
        decode += [reply.outputs[0].logprobs[1] for reply in replies]
    return {"prefill": prefill, "decode": engine.likeliest(decode), "following": following}


def score_generations(engine: Engine, plan: dict[str, Any], job: Any) -> dict[str, Any]:
    """Sample them in one batch, unless the job brings other launches'. Then read them back."""
    prompts, count, scores = plan["prompts"], plan["new_tokens"], {}
    if (generated := job.get("generated")) is None:
        each = [{"max_tokens": count, "temperature": 1, "seed": seed} for seed in plan["seeds"]]
        answers = [reply.outputs[0] for reply in engine.generate(prompts, each)]
        if any(len(answer.token_ids) != count for answer in answers):
            raise RuntimeError(f"it does not generate the {count} tokens that it is asked for")
        generated = np.array([answer.token_ids for answer in answers])
        scores["generating"] = np.stack([engine.likeliest(answer.logprobs) for answer in answers])
    rows = (prompt + new[:-1] for prompt, new in zip(cycle(prompts), generated.tolist()))
    reread = np.stack([engine.read(row)[0][-count:] for row in rows])
    return scores | {"generated": generated, "reread": reread}
