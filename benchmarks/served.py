"""What each way of calibrating loses on the real vLLM, against the source with a 16-bit cache.

    python -m benchmarks.served SOURCE SCRATCH [--setup '. DIR/env.sh'] [--also NAME=CHECKPOINT]...

The error is half the mean squared difference in prompt log-probabilities, in thousandths, which
estimates the KL. Calibration is on the built-in corpus, and the texts are from outside the project.
Prompts go in chunks, so that attention reads the cache. Outputs that SCRATCH holds are used again.
The source on Triton, with a 16-bit cache too, shows what bfloat16's own noise adds to every row.
`recall` is the long rows again with passages quoted from earlier in them, and scores the quotes.
"""

import argparse
import shlex
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import transformers
from numpy.typing import NDArray

import kvcalib
from kvcalib.data.positions import with_quotes
from testkit.texts import cut, outside_texts

from .servers import Served, serving
from .table import write_csv

METHODS: dict[str, dict[str, Any]] = {
    "amax": {"method": "amax", "headroom": 1},
    "search": {},
    "align": {"align": True},
    "fit": {"fit": True},
}
SOURCE = "source-16-bit"
_ROWS = {1024: 12, 8000: 4}  # of each text
_BANDS = (0, 256, 512, 1024, 2048, 4096, 8000)
_FLAGS = "--enforce-eager --max-num-batched-tokens 512 --max-num-seqs 8 --no-enable-prefix-caching"

Texts = dict[tuple[int, str], list[list[int]]]


def log_probabilities(server: Served, texts: Texts) -> dict[tuple[int, str], NDArray[Any]]:
    """[rows, positions - 1] for each length and text."""

    def of_row(row: list[int]) -> list[float]:
        reply = server.post("completions", prompt=row, max_tokens=1, prompt_logprobs=0)
        steps = reply["choices"][0]["prompt_logprobs"][1:]
        return [step[str(token)]["logprob"] for token, step in zip(row[1:], steps, strict=True)]

    return {key: np.array(list(map(of_row, rows))) for key, rows in texts.items()}


def errors(
    ours: dict[Any, NDArray[Any]], truth: dict[Any, NDArray[Any]], quoted: NDArray[np.bool_]
) -> Iterator[dict[str, Any]]:
    """For each length: over all, by text, and by band of positions."""
    squares = {key: 500 * (ours[key] - truth[key]) ** 2 for key in truth}
    for length in dict.fromkeys(length for length, _ in squares):
        parts = {kind: values for (own, kind), values in squares.items() if own == length}
        whole = np.concatenate([values for kind, values in parts.items() if kind != "recall"])
        if "recall" in parts:
            parts["recall"] = parts["recall"][quoted[:, 1:]]
        bands = {f"{a}-{b}": whole[:, a:b] for a, b in pairwise(_BANDS) if a < length}
        for part, values in ({"all": whole} | parts | bands).items():
            yield {"length": length, "part": part, "error": round(float(values.mean()), 2)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("source")
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--setup", default="", help="shell code that puts vllm on the path")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--also", action="append", default=[], metavar="NAME=CHECKPOINT")
    parser.add_argument("--csv", type=Path)
    options = parser.parse_args()
    options.scratch.mkdir(parents=True, exist_ok=True)

    folders = {name: options.scratch / name for name in options.methods}
    for name, folder in folders.items():
        if not folder.exists():
            kvcalib.calibrate(options.source, folder, no_verify=True, **METHODS[name])
    folders |= dict(pair.split("=", 1) for pair in options.also)
    commands = {SOURCE: shlex.join(["vllm", "serve", options.source])}
    for name, folder in folders.items():
        commands[name] = kvcalib.verify(folder, static=True).engines["vllm"].serve_command
    if "fit" in commands:
        commands["fit-16-bit"] = f"{commands['fit']} --kv-cache-dtype bfloat16"
    commands["source-on-triton"] = f"{commands[SOURCE]} --attention-backend TRITON_ATTN"

    tokenizer = transformers.AutoTokenizer.from_pretrained(options.source)
    context = transformers.AutoConfig.from_pretrained(options.source).max_position_embeddings
    texts = {
        (length, kind): cut(tokenizer, text, count, min(length, context - 1))
        for length, count in _ROWS.items()
        for kind, text in outside_texts().items()
        if length <= context
    }
    longest, random = max(texts)[0], np.random.default_rng(0)
    plain = np.array([row for kind in outside_texts() for row in texts[longest, kind][:2]])
    quoting = np.array([with_quotes(row, random) for row in plain])
    texts[longest, "recall"] = quoting.tolist()
    commands = {name: f"{command} {_FLAGS}" for name, command in commands.items()}
    with (
        serving(commands, options.setup, options.scratch) as servers,
        ThreadPoolExecutor(16) as pool,
    ):
        jobs = {name: pool.submit(log_probabilities, s, texts) for name, s in servers.items()}
        truth = jobs.pop(SOURCE).result()
        table = [
            {"scales": name} | row
            for name, job in jobs.items()
            for row in errors(job.result(), truth, quoting != plain)
        ]
    for row in table:
        print(*row.values(), sep="\t")
    if options.csv:
        write_csv(options.csv, table)


if __name__ == "__main__":
    main()
