"""Put held-out text to a launch and to the same engine with a 16-bit cache, or time a launch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from kvcalib.checkpoint.contents import Checkpoint
from kvcalib.data.held_out import HeldOut
from kvcalib.data.rows import Rows
from kvcalib.engines.launch import LENGTH_FLAGS
from kvcalib.engines.lora import adapters_in
from kvcalib.errors import EngineError, OptionError
from kvcalib.evaluation.divergence import LISTED
from kvcalib.evaluation.generations import plan_generations
from kvcalib.evaluation.inputs import CheckInput
from kvcalib.progress import Note
from kvcalib.results import Speed
from kvcalib.serve_command import ServeCommand

from .driver import Driver, Settings
from .running import Arrays, EngineFailure, running, unreadable
from .state import EngineState, seen_in

_MOST_DECODES, _FEWEST_DECODES = 2048, 128
_DECODES_A_BAND = 16  # at least, which is enough for a band to fail
_DECODE_PROMPT_TOKENS = 1 << 22  # in all, in case the launch has no prefix cache
_CONTINUED, _CONTINUED_TOKENS = 128, 32  # the answers whose drafts are counted
# What is timed.
SEQUENCES, LENGTH = 32, 8192
# The difference between these two lengths of answer is all decode steps.
NEW_TOKENS = (40, 240)
_SHARE_OF_CACHE = 0.8  # CUDA graphs take some of the memory that the eager reference had


@dataclass(frozen=True)
class Reply:
    """What one start showed and answered. `decoded` has each decode step's row and position."""

    seen: EngineState
    scores: Arrays
    decoded: NDArray[np.int64]


def ask_launch(
    driver: Driver, given: CheckInput, command: ServeCommand, clears_scales: bool
) -> Reply:
    """Raises EngineFailure if the launch fails."""
    text = engine_text(given)
    given.progress(Note(f"Starting {driver.title}, to score {text}."))
    steps = _decode_steps(text, given.options.seed)
    return _run(driver, given, given.checkpoint, command, {"decoded": steps}, {}, clears_scales)


def engine_text(given: CheckInput) -> HeldOut:
    """The engine answers with one more token, which has to fit."""
    limit = given.served_length
    return replace(given.text, rows=tuple(row[: limit and limit - 1] for row in given.text.rows))


def ask_reference(
    driver: Driver, given: CheckInput, command: ServeCommand, replies: Sequence[Reply]
) -> Reply:
    """The launch that gave the first of the `replies`, with a 16-bit cache.

    It reads what each of them generated.
    """
    seen = replies[0].seen
    in_16_bits = driver.in_16_bits(seen, given.reference)
    given.progress(Note(f"Starting {driver.title} again, with a 16-bit cache."))
    asked = {
        "decoded": np.zeros((0, 2), dtype=np.int64),
        "generated": np.concatenate([reply.scores["generated"] for reply in replies]),
    }
    try:
        return _run(
            driver, given, given.reference or given.checkpoint, command, asked, in_16_bits, True
        )
    except EngineFailure as failure:
        shorter = f"{LENGTH_FLAGS[driver.name]} {seen.max_length // 2}"
        raise EngineError(
            f"The launch works, but with a 16-bit cache to compare it with, "
            f"{driver.title} {failure}",
            f"If that cache lacks memory, try `-- {shorter}`. The log is {failure.log}.",
        ) from None


def _run(
    driver: Driver,
    given: CheckInput,
    model: Checkpoint,
    command: ServeCommand,
    asked: Arrays,
    changes: Settings,
    clears_scales: bool,
) -> Reply:
    text = engine_text(given)
    questions = given.tasks.questions if given.options.task else None
    plan = plan_generations(text, given.options.seed)
    generations = vars(plan) | {"prompts": [prompt.tolist() for prompt in plan.prompts]}
    settings = driver.to_score(model) | changes
    job = {"settings": settings, "listed": LISTED, "generations": generations}
    job["adapters"] = [adapter.fields for adapter in adapters_in(command)]
    lengths = np.array([len(row) for row in text.rows])
    arrays = {"ids": np.concatenate(text.rows), "lengths": lengths, **asked}
    arrays["continued"] = _continued(text, given.options.seed)
    if questions:
        arrays |= questions.as_arrays()
    job["clears_scales"] = clears_scales
    with running(driver, given.options, command, job, arrays) as child:
        started = child.started()
        if (seen := seen_in(started, model, driver.cache_dtype)) is None:
            raise unreadable(
                driver, started["version"], "it shows no attention layer with KV scales."
            )
        if seen.max_length <= text.longest:
            raise OptionError(
                f"{driver.title} takes {seen.max_length:,} tokens, and a row has {text.longest:,}.",
                f"Add `--max-length {seen.max_length - 1}`.",
            )
        if questions:
            questions.check_fit(driver.name, seen.max_length)
        return Reply(seen, child.scores(), asked["decoded"])


def _decode_steps(text: Rows, seed: int) -> NDArray[np.int64]:
    """[steps, 2]. Neither a row's first token nor its last can be one."""
    steps = [(n, at) for n, row in enumerate(text.rows) for at in range(1, len(row) - 1)]
    places = np.random.default_rng(abs(seed)).permutation(np.array(steps, np.int64).reshape(-1, 2))
    affordable = 2 * _DECODE_PROMPT_TOKENS // text.longest
    chosen = np.arange(len(places)) < np.clip(affordable, _FEWEST_DECODES, _MOST_DECODES)
    bands = np.log2(places[:, 1].clip(min=128)).astype(int)  # as they are reported
    for band in np.unique(bands):
        chosen[np.flatnonzero(bands == band)[:_DECODES_A_BAND]] = True
    return places.compress(chosen, axis=0)


def _continued(text: Rows, seed: int) -> NDArray[np.int64]:
    """[answers, 3]: a row, where it is cut, and how many tokens follow."""
    places = _decode_steps(text, seed)[:_CONTINUED]
    return np.column_stack([places, (text.longest - places[:, 1]).clip(max=_CONTINUED_TOKENS)])


def time_launch(
    driver: Driver, given: CheckInput, command: ServeCommand, in_16_bits: EngineState
) -> Speed | None:
    """The prompts fit the cache `in_16_bits`, so that none is preempted. None if noise wins."""
    checkpoint = given.checkpoint
    most = min(in_16_bits.max_length, LENGTH + NEW_TOKENS[1])
    short, long = NEW_TOKENS if most >= 2 * NEW_TOKENS[1] else (1, most // 2)
    room = int(_SHARE_OF_CACHE * (in_16_bits.cache_tokens or 0))
    sequences = min(SEQUENCES, max(room // most, 1))
    length = most - long
    given.progress(Note(f"Starting {driver.title} again, to time {sequences} x {length:,} tokens."))
    ids = np.random.default_rng(0).integers(1, min(checkpoint.decoder.vocab_size, 1000), 1 << 19)
    arrays = {"prompts": ids[: sequences * length].reshape(sequences, length)}
    settings = {"model": checkpoint.name, "enable_prefix_caching": False}
    rounds = [short, 1, short, long]  # the first compiles the kernels
    job = {"settings": settings, "new_tokens": rounds}
    with running(driver, given.options, command, job, arrays) as child:
        child.started()
        _, prefill, before, after = child.scores()["seconds"].tolist()
    if not (prefill > 0 and after > before):
        return None
    return Speed(
        "engine",
        decode_tokens_per_second=sequences * (long - short) / (after - before),
        prefill_tokens_per_second=sequences * length / prefill,
        sequences=sequences,
        length=length,
    )
