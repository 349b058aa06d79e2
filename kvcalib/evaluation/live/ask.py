"""Have the server continue held-out prompts of the kinds that take different paths through it."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from kvcalib.data.rows import Row, Rows
from kvcalib.errors import DataError, ServerError
from kvcalib.progress import Note
from kvcalib.runtime.job import Job

from .client import Completion, connect

NEW_TOKENS = 64
_SHORT_PROMPTS = 6
_SHORT_TOKENS = 96
_PREFIX_TOKENS = 512


@dataclass(frozen=True)
class Answer:
    kind: str
    prompt: Row
    completion: Completion


def ask_server(url: str, served_model: str | None, job: Job, rows: Rows) -> list[Answer]:
    decoder = job.checkpoint.decoder
    new_tokens = min(NEW_TOKENS, rows.longest // 4)
    if new_tokens < 8:
        raise DataError("The live check needs a row of at least 32 tokens.", "Give longer rows.")
    with connect(url) as server, ThreadPoolExecutor(_SHORT_PROMPTS + 2) as pool:
        model = served_model or server.only_model()
        job.progress(Note(f"Asking {server.url} for {new_tokens} tokens after each prompt."))

        def ask(request: tuple[str, Row]) -> Answer:
            completion = server.complete(model, request[1].tolist(), new_tokens)
            if not all(0 <= token < decoder.vocab_size for token in completion.token_ids):
                raise ServerError("The server's token ids are not this model's.", "Check the URL.")
            if not new_tokens // 2 <= len(completion.token_ids) <= new_tokens:
                raise ServerError(
                    f"The server gave {len(completion.token_ids)} tokens where {new_tokens} were "
                    "asked for, so its decoding cannot be judged.",
                    "The server must honour max_tokens and ignore_eos.",
                )
            return Answer(*request, completion)

        *together, follower = _prompts(rows, rows.longest - new_tokens)
        # Sent together, they are batched. The last waits, so that it finds its prefix cached.
        return [*pool.map(ask, together), ask(follower)]


def _prompts(rows: Rows, room: int) -> list[tuple[str, Row]]:
    """No prompt exceeds `room`. The last two share a prefix, and then differ."""
    ordered = sorted(rows.rows, key=len, reverse=True)
    longest, other = ordered[0], ordered[min(1, len(ordered) - 1)]
    short = [
        ("short", row[: min(_SHORT_TOKENS + 7 * number, room)])
        for number, row in enumerate(ordered[-_SHORT_PROMPTS:])
    ]
    prefix = other[: min(_PREFIX_TOKENS, room * 3 // 4)]
    ending = min(room - len(prefix), 24)
    endings = (longest[-ending:], longest[-2 * ending : -ending])
    shared = [("shared prefix", np.concatenate([prefix, ending])) for ending in endings]
    return [*short, ("long", longest[:room]), *shared]
