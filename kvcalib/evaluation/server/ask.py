"""Prompts that take different paths through a server, and that need different parts of its cache.

Most are starts of a few rows, and ask for one token. That costs a server with a prefix cache
little, one pass of ours scores them all, and the text stays real: greedy text soon grows so
predictable that it hides a fault.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import partial
from itertools import cycle, islice, pairwise
from multiprocessing.pool import ThreadPool

import numpy as np

from kvcalib.data.rows import Row, Rows
from kvcalib.errors import DataError, ServerError
from kvcalib.evaluation.generations import KIND, plan_generations
from kvcalib.evaluation.inputs import CheckInput
from kvcalib.progress import Note, Step
from kvcalib.results import ServerInfo

from .client import connect
from .published import is_sglangs_own, server_info
from .replies import Completion

NEW_TOKENS = 32
FEWEST_CUTS = 16
_AT_ONCE = 32
_TOKENS_AT_ONCE = 1 << 19  # or the last prompts in a server's queue would time out
_SPARE_TOKENS = 8  # SGLang refuses a prompt that ends so near to its context's end
_SHORT_PROMPTS = 6
_SHORT_TOKENS = 96
_PREFIX_TOKENS = 512
_FIRST_BAND = 128
_ROWS_A_BAND = 4
_CUTS_A_BAND = 160  # or one for every two positions, if that is more
# Longer prompts are rationed: the server may have no prefix cache, and we have none.
_CHEAP_TOKENS = 2560
_TOKENS_A_BAND = 1 << 19
_PASSAGE_TOKENS = 16
_CUE_TOKENS = 4
_FEW_CUES = range(_CUE_TOKENS, _PASSAGE_TOKENS, 2)

FAR_START = "far start"
DEPTHS = {FAR_START: 0.0, "middle": 0.4, "last third": 0.7}


class Kind(StrEnum):
    SHORT = "short"
    LONG = "long"
    SHARED_PREFIX = "shared prefix"
    BAND = "band"
    RECALL = "recall"
    GENERATION = KIND


@dataclass(frozen=True, eq=False)
class Passage:
    """Random tokens that a prompt holds at `depth`, and begins to repeat at its end."""

    depth: str
    tokens: Row


@dataclass(frozen=True, eq=False)
class Question:
    """With a `passage`, the prompt ends with its first `cue` tokens.

    With a `seed` the answer is sampled, and without one it is greedy.
    """

    kind: Kind
    prompt: Row
    new_tokens: int
    passage: Passage | None = None
    cue: int = 0
    seed: int | None = None


def bands(length: int) -> list[range]:
    """Positions in bands that double. The last takes in a remainder too small to judge."""
    edges = [0, *(_FIRST_BAND << n for n in range(32) if (_FIRST_BAND << n) * 1.25 <= length)]
    return [range(*pair) for pair in pairwise([*edges, length])]


def make_questions(rows: Rows, new_tokens: int, seed: int) -> list[list[Question]]:
    """Groups to send one after another, so that the later ones meet a filled prefix cache.

    No prompt and its answer are longer than the longest row.
    """
    ordered = sorted(rows.rows, key=len, reverse=True)
    room = rows.longest - new_tokens
    random = np.random.default_rng([int(rows.sha256(), 16), abs(seed)])
    short = [
        Question(Kind.SHORT, row[: min(_SHORT_TOKENS + 7 * number, room)], new_tokens)
        for number, row in enumerate(ordered[-_SHORT_PROMPTS:])
    ]
    long = Question(Kind.LONG, ordered[0][: min(room, _CHEAP_TOKENS)], new_tokens)
    leader, follower = _shared_prefix(ordered, room, new_tokens)
    banded = [
        question
        for band in bands(rows.longest)
        for question in _in_band(ordered, band, room, new_tokens, random)
    ]
    # The two differ only in their passages, so a cache that mistakes one for the other shows.
    words = np.unique(np.concatenate([row[1:] for row in ordered]))
    recall = _recall(ordered[0][:-1], words, random)
    twin = _recall(ordered[0][:-1], words, random) if rows.longest <= _CHEAP_TOKENS else []
    plan = plan_generations(rows, seed)
    generations = [
        Question(Kind.GENERATION, prompt, plan.new_tokens, seed=its_seed)
        for prompt, its_seed in zip(plan.prompts, plan.seeds, strict=True)
    ]
    decoded = [question for question in banded if question.new_tokens > 1]
    cuts = [question for question in banded if question.new_tokens == 1]
    groups = [[*short, long, leader], [follower, *decoded], [*recall, *cuts], twin, generations]
    return list(filter(None, groups))


def _shared_prefix(ordered: list[Row], room: int, new_tokens: int) -> list[Question]:
    longest, other = ordered[0], ordered[min(1, len(ordered) - 1)]
    prefix = other[: min(_PREFIX_TOKENS, room * 3 // 4)]
    size = min(room - len(prefix), 24, len(longest) // 2)
    endings = (longest[-size:], longest[-2 * size : -size])
    return [Question(Kind.SHARED_PREFIX, np.append(prefix, end), new_tokens) for end in endings]


def _in_band(
    ordered: list[Row],
    band: range,
    room: int,
    new_tokens: int,
    random: np.random.Generator,
) -> list[Question]:
    """A few rows are continued from within the band, and cut at many places for one token."""
    reaching = [row for row in ordered if len(row) >= band.stop]
    if band.stop > _CHEAP_TOKENS:
        row = reaching[random.integers(len(reaching))]
        return _in_far_band(row, band, _ROWS_A_BAND * new_tokens, random)
    chosen = islice(cycle(reaching[n] for n in random.permutation(len(reaching))), _ROWS_A_BAND)
    cuts = max(_CUTS_A_BAND, len(band) // 2) // _ROWS_A_BAND
    questions = {}
    for share, row in enumerate(chosen):
        last = max(1, min(band.stop - new_tokens, room))
        start = last - max(0, last - band.start) * share // _ROWS_A_BAND
        lengths = np.arange(band.start + 1, band.stop)
        # The longest goes first, so that the others find their prefix cached.
        picked = np.sort(random.choice(lengths, min(cuts, len(lengths)), replace=False))[::-1]
        for length, count in [(start, new_tokens), *((length, 1) for length in picked)]:
            # Rows may start alike, and the same question twice is no more evidence.
            questions[row[:length].tobytes(), count] = Question(Kind.BAND, row[:length], count)
    return list(questions.values())


def _in_far_band(
    row: Row, band: range, new_tokens: int, random: np.random.Generator
) -> list[Question]:
    """One row is continued to the band's end, and cut once in each of equal stretches before."""
    start, cuts = band.stop - new_tokens, max(FEWEST_CUTS, _TOKENS_A_BAND // band.stop)
    edges = np.linspace(band.start + 1, start, cuts + 1).astype(int)
    lengths = random.integers(edges[:-1], edges[1:])[::-1]
    continued = Question(Kind.BAND, row[:start], new_tokens, seed=int(random.integers(1 << 31)))
    return [continued, *(Question(Kind.BAND, row[:length], 1) for length in lengths)]


def _recall(text: Row, words: Row, random: np.random.Generator) -> list[Question]:
    """Plant passages in `text`, repeat them at its end, and ask for the repeats token by token.

    Any language model can copy, and none can guess. The first passage follows the first token,
    which may be a BOS.
    """
    size = min(_PASSAGE_TOKENS, len(text) // 3)
    depths = list(DEPTHS.items())[: len(DEPTHS) if len(text) >= 10 * size else 1]
    drawn = random.choice(words, (len(depths), size), replace=len(words) < len(depths) * size)
    row, body = text.copy(), len(text) - drawn.size
    questions = []
    for number, ((depth, share), tokens) in enumerate(zip(depths, drawn, strict=True)):
        # The farthest is repeated last, so that it is asked for from the greatest distance.
        planted, repeat = 1 + int(share * body), len(text) - (number + 1) * size
        row[planted : planted + size] = row[repeat : repeat + size] = tokens
        passage = Passage(depth, tokens)
        cues = range(1, size, 2 if number else 1)
        asked = [(cue, 1) for cue in (cues if len(text) <= _CHEAP_TOKENS else _FEW_CUES)]
        asked += [] if number else [(_CUE_TOKENS, size - _CUE_TOKENS)]
        questions += [
            Question(Kind.RECALL, row[: repeat + cue], count, passage, cue) for cue, count in asked
        ]
    return questions


def ask_server(given: CheckInput) -> tuple[ServerInfo, dict[Question, Completion]]:
    options, text = given.options, given.text
    assert options.server
    if text.longest < 32:
        raise DataError("The live check needs a row of at least 32 tokens.", "Give longer rows.")
    most = given.served_length and given.served_length - _SPARE_TOKENS
    rows = replace(text, rows=tuple(row[:most] for row in text.rows))
    groups = make_questions(rows, min(NEW_TOKENS, rows.longest // 4), options.seed)
    questions = [question for group in groups for question in group]
    with connect(options.server) as server:
        model = options.served_model or server.only_model()
        given.progress(Note(f"Sending {len(questions)} prompts to {server.url}."))
        generates = is_sglangs_own(server, model) and server.can_generate()
        complete = server.generate if generates else partial(server.complete, model)
        ask = partial(_ask, complete, given.checkpoint.decoder.vocab_size)
        answered = {}
        for group in groups:
            longest = max(len(question.prompt) for question in group)
            # Unlike an executor, a pool does not wait for its threads, so Ctrl-C ends a hung one.
            with ThreadPool(min(_AT_ONCE, -(-_TOKENS_AT_ONCE // longest))) as pool:
                for question, completion in pool.imap_unordered(ask, group):
                    answered[question] = completion
                    given.progress(Step("Asking the server", len(answered), len(questions)))
        in_order = {question: answered[question] for question in questions}
        return server_info(server, model), in_order


def _ask(
    complete: Callable[..., Completion], vocab_size: int, question: Question
) -> tuple[Question, Completion]:
    asked = question.new_tokens
    completion = complete(question.prompt.tolist(), asked, question.seed)
    if not all(0 <= token < vocab_size for step in completion.listed for token in step):
        raise ServerError("The server's token ids are not this model's.", "Check the URL.")
    fewest = asked if question.kind is Kind.GENERATION else asked / 2
    if not fewest <= len(completion.token_ids) <= asked:
        raise ServerError(
            f"The server gave {len(completion.token_ids)} tokens where {asked} were asked for, so "
            "its decoding cannot be judged.",
            "The server must honour max_tokens and ignore_eos.",
        )
    return question, completion
