"""Run a script beside the stand-in vLLM, which then answers tasks as the copying model does.

    python task_engine.py REACH SCRIPT

With any cache but a 16-bit one, it sees only the last REACH tokens.
"""

import math
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace as Thing

import vllm

_, REACH, SCRIPT = sys.argv
scores_text = vllm.LLM.generate


def copied(llm, tokens):
    """What followed the last token when it came before."""
    seen = tokens if llm.is_reference else tokens[-int(REACH) :]
    return seen[seen.index(seen[-1]) + 1] if seen[-1] in seen[:-1] else 0


def step(llm, tokens, wanted):
    return {
        wanted: Thing(logprob=math.log(0.001)),
        copied(llm, tokens): Thing(logprob=math.log(0.7)),
    }


def reply(llm, row, options):
    assert len(row) + options.max_tokens <= llm.args.max_model_len
    if hasattr(options, "prompt_logprobs"):
        steps = (step(llm, row[:n], row[n]) for n in range(1, len(row)))
        return Thing(prompt_logprobs=[None, *steps])
    assert len(options.stop) <= 4 and all(options.stop) and options.temperature == 0
    new = []
    while len(new) < options.max_tokens:
        new.append(copied(llm, row + new))
    return Thing(outputs=[Thing(token_ids=new)])


def generate(llm, prompts, options, use_tqdm, lora_request=None):
    if not isinstance(options, list) or hasattr(options[0], "logprobs"):
        return scores_text(llm, prompts, options, use_tqdm, lora_request)
    pairs = zip(prompts, options, strict=True)
    return [reply(llm, prompt["prompt_token_ids"], own) for prompt, own in pairs]


vllm.LLM.generate = generate
sys.path[0] = str(Path(SCRIPT).parent)
runpy.run_path(SCRIPT, run_name="__main__")
