"""Put the prompts to the server, and collect its answers."""

from dataclasses import dataclass
from functools import partial
from multiprocessing.pool import ThreadPool

from kvcalib.data.rows import Rows
from kvcalib.errors import DataError, ServerError
from kvcalib.progress import Note, Step
from kvcalib.results import ServerInfo
from kvcalib.runtime.job import Job

from .client import Server, connect
from .prompts import Question, make_questions
from .published import server_info
from .replies import Completion

NEW_TOKENS = 32
_AT_ONCE = 32


@dataclass(frozen=True)
class Answers:
    info: ServerInfo
    completions: dict[Question, Completion]
    longest_row: int


def ask_server(url: str, served_model: str | None, job: Job, rows: Rows, seed: int = 0) -> Answers:
    new_tokens = min(NEW_TOKENS, rows.longest // 4)
    if new_tokens < 8:
        raise DataError("The live check needs a row of at least 32 tokens.", "Give longer rows.")
    groups = make_questions(rows, new_tokens, seed)
    questions = [question for group in groups for question in group]
    # Unlike an executor, this pool does not wait for its threads, so Ctrl-C ends a hung request.
    with connect(url) as server, ThreadPool(_AT_ONCE) as pool:
        model = served_model or server.only_model()
        job.progress(Note(f"Sending {len(questions)} prompts to {server.url}."))
        ask = partial(_ask, server, model, job.checkpoint.decoder.vocab_size)
        answered = {}
        for group in groups:
            for question, completion in pool.imap_unordered(ask, group):
                answered[question] = completion
                job.progress(Step("Asking the server", len(answered), len(questions)))
        in_order = {question: answered[question] for question in questions}
        return Answers(server_info(server, model), in_order, rows.longest)


def _ask(
    server: Server, model: str, vocab_size: int, question: Question
) -> tuple[Question, Completion]:
    asked = question.new_tokens
    completion = server.complete(model, question.prompt.tolist(), asked)
    if not all(0 <= token < vocab_size for step in completion.listed for token in step):
        raise ServerError("The server's token ids are not this model's.", "Check the URL.")
    if not asked / 2 <= len(completion.token_ids) <= asked:
        raise ServerError(
            f"The server gave {len(completion.token_ids)} tokens where {asked} were asked for, so "
            "its decoding cannot be judged.",
            "The server must honour max_tokens and ignore_eos.",
        )
    return question, completion
