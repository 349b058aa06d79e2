"""What a cache loses on the real vLLM, with and without an edit.

    python -m benchmarks.served SOURCE UNEDITED EDITED... --scratch DIR [--cache DTYPE] [--csv FILE]

The error is half the mean squared difference in prompt log-probabilities from SOURCE with a 16-bit
cache, which estimates the KL. Prompts go in chunks, so that attention reads the cache. cases.py
describes the table. DIR keeps each launch's answers, so runs that share it, even at the same time,
start no engine twice.
"""

import fcntl
import hashlib
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

import kvcalib
from kvcalib.checkpoint.contents import open_checkpoint
from kvcalib.checkpoint.record import fingerprints
from kvcalib.data.rows import Row
from kvcalib.serve_command import ServeCommand

from .cases import Cases, Scores, parser_for
from .servers import Served, serving

_FLAGS = "--enforce-eager --max-num-batched-tokens 512 --max-num-seqs 8 --no-enable-prefix-caching"


def log_probabilities(cases: Cases, checkpoint: str, command: ServeCommand) -> Scores:
    line, scratch = f"{command.shell()} {_FLAGS}", cases.options.scratch
    launch = line, fingerprints(open_checkpoint(checkpoint)), cases.rows.sha256()
    name = f"{Path(checkpoint).name}-{hashlib.sha256(repr(launch).encode()).hexdigest()[:8]}"
    with (scratch / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (saved := scratch / f"{name}.npy").exists():
            with serving({name: line}, cases.options.setup, scratch, _room(cases)) as servers:
                answers = [_of_row(servers[name], row) for row in cases.rows.rows]
            np.save(saved, np.concatenate(answers))
    scores: Scores = np.load(saved)
    return scores


def _of_row(server: Served, row: Row) -> list[float]:
    reply = server.post("completions", prompt=row.tolist(), max_tokens=1, prompt_logprobs=0)
    steps = reply["choices"][0]["prompt_logprobs"][1:]
    return [step[str(token)]["logprob"] for token, step in zip(row[1:], steps, strict=True)]


def _room(cases: Cases) -> int:
    """Bytes for one row's K and V in 16 bits, and some to spare."""
    decoder = cases.source.decoder
    values = 2 * decoder.num_layers * decoder.num_kv_heads * decoder.head_dim * cases.context
    return 2 * values + 300_000_000


def in_16_bits(cases: Cases, checkpoint: str) -> ServeCommand:
    launch = kvcalib.verify(checkpoint, static=True, context=cases.context).engines["vllm"]
    assert launch.rollback, f"vLLM has no sound 16-bit cache for {checkpoint}"
    return launch.rollback.with_flags({"--dtype": cases.dtype, "--kv-cache-dtype": cases.dtype})


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--scratch", type=Path, required=True, help="for answers and logs")
    parser.add_argument("--setup", default="", help="shell code that puts vllm on the path")
    parser.add_argument(
        "--alone",
        action="store_true",
        help="also serve each edit with a 16-bit cache and, for the floor, SOURCE on Triton",
    )
    cases = Cases(options := parser.parse_args())
    options.scratch.mkdir(parents=True, exist_ok=True)
    plain, edited = in_16_bits(cases, options.source), options.checkpoints[1:]
    print(f"Scoring {cases.rows}.", flush=True)

    with ThreadPoolExecutor(2 * len(options.checkpoints) + 1) as pool:
        start = partial(pool.submit, log_probabilities, cases)
        truth = start(options.source, plain)
        jobs = {name: {"error": start(name, p.command)} for name, p in cases.launches.items()}
        if options.alone:
            floor = start(options.source, plain.with_flags({"--attention-backend": "TRITON_ATTN"}))
            for name in edited:
                jobs[name] |= {"alone": start(name, in_16_bits(cases, name)), "floor": floor}
        for name, own in jobs.items():
            errors = {key: (job.result() - truth.result()) ** 2 / 2 for key, job in own.items()}
            cases.add(name, errors.pop("error"), errors)


if __name__ == "__main__":
    main()
