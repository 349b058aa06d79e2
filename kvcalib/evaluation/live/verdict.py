"""Judge a server's answers, and say what that shows."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from kvcalib.cache_format import CacheDtype
from kvcalib.engines.length import check_served_length
from kvcalib.evaluation.cache import QuantisedCache
from kvcalib.findings import Code, Finding
from kvcalib.results import Result, ServerGap
from kvcalib.runtime.job import Job
from kvcalib.scales import LayerScales

from .ask import Answers
from .gaps import Measure, measure_gaps, share_of_limit
from .prompts import FAR_START
from .published import caveats
from .score import Token, score

_TRY_ANOTHER = "Check that it serves this checkpoint; then try another backend, or a 16-bit cache."
_WORDS = {
    Measure.LOGPROBS: (
        "After {} prompts, the server's log-probabilities are {:.3g} nats from the model's",
        _TRY_ANOTHER,
    ),
    Measure.KL: ("On its {}, the server's KL from the model is {:.3g}", _TRY_ANOTHER),
    Measure.TYPICAL_KL: (
        "On its {}, the server's typical KL from the model is {:.3g}",
        _TRY_ANOTHER,
    ),
    Measure.CHOICE: (
        "The server's greedy {} are {:.3g} nats less likely than the model's best",
        f"Check that nothing overrides temperature 0 or adds a penalty. {_TRY_ANOTHER}",
    ),
    Measure.RECALL: (
        "The model recalls a passage from the prompt's {}, and the server does not: its KL there "
        "is {:.3g}",
        f"Check that nothing truncates prompts, or sets a sliding window. {_TRY_ANOTHER}",
    ),
}


def check_answers(job: Job, result: Result, answers: Answers) -> Result:
    tokens = job.within_memory(score, _own_cache(job, result), answers.completions)
    gaps = measure_gaps(tokens, answers.longest_row)
    result = replace(result, server=tuple(gaps), server_info=answers.info)
    info = answers.info
    result = result.adding(
        check_served_length(job.checkpoint.decoder, info.max_length, info.engine)
    )
    if failures := list(_mismatches(gaps)):
        return result.adding(failures)
    notes = [*_coverage(tokens, gaps), *caveats(info, result.engines)]
    return result.adding([Code.SERVER_SOUND.finding(" ".join(notes))])


def _mismatches(gaps: Sequence[ServerGap]) -> Iterator[Finding]:
    """The worst part for each measure. A server that is wrong everywhere fails dozens."""
    for measure, (words, fix) in _WORDS.items():
        if failed := [gap for gap in gaps if gap.measure == measure and not gap.gap <= gap.limit]:
            worst = max(failed, key=share_of_limit)
            others = f" This is the worst of {len(failed)} such parts." if len(failed) > 1 else ""
            yield Code.SERVER_MISMATCH.finding(
                f"{words.format(worst.prompts, worst.gap)}. Our own path gives "
                f"{worst.own_gap:.3g}; the limit is {worst.limit:.3g}.{others}",
                fix,
            )


def _coverage(tokens: Sequence[Token], gaps: Sequence[ServerGap]) -> Iterator[str]:
    longest = max(token.position for token in tokens) + 1
    yield f"The server's answers are sound, in sequences of up to {longest:,} tokens."
    if not any(gap.prompts == FAR_START for gap in gaps):
        yield "The model recalls no passage from the far start, so the server's recall is untested."
    if all(token.listed == 1 for token in tokens):
        yield "The server lists no other tokens by id, so a mild fault could go unseen."


def _own_cache(job: Job, result: Result) -> QuantisedCache:
    """The predicted launch if it gives a working quantised cache, else e4m3 at scale 1.0."""
    if prediction := next(iter(result.measurable.values()), None):
        return QuantisedCache.of(prediction, "prefill")
    layers = tuple(map(LayerScales, job.checkpoint.decoder.attention))
    return QuantisedCache(CacheDtype.FP8_E4M3, layers, "prefill", fp8_query=True)
