"""The live check: does a running server answer as the unquantised model would?

Faults in an engine's own attention leave the files sound, so no prediction can see them.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from kvcalib.cache_format import CacheDtype
from kvcalib.engines.length import check_served_length
from kvcalib.evaluation.inputs import CheckInput
from kvcalib.evaluation.launches import CheckedLaunch
from kvcalib.evaluation.simulator.cache import QuantisedCache
from kvcalib.findings import Code, Finding
from kvcalib.results import ServerGap, ServerInfo
from kvcalib.runtime.job import Job
from kvcalib.scales import LayerScales

from .ask import FAR_START, Kind, ask_server
from .distances import Token, measure_distances
from .gaps import Measure, measure_gaps, share_of_limit
from .published import differences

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


def score(given: CheckInput, launches: Sequence[CheckedLaunch]) -> list[CheckedLaunch]:
    """The server is compared with a simulation of the first launch that has one."""
    simulated = next((each.to_simulate for each in launches if each.to_simulate), None)
    job = given.job_for(simulated or launches[0].prediction).alone()
    if simulated:
        cache = QuantisedCache.of(simulated, "prefill")
    else:
        at_one = tuple(map(LayerScales, given.checkpoint.decoder.attention))
        cache = QuantisedCache(CacheDtype.FP8_E4M3, at_one, "prefill", fp8_query=True)
    info, tokens = given.ranks.from_leader(_ask, given, job, cache)
    gaps = tuple(measure_gaps(tokens))
    if not (findings := list(_mismatches(gaps))):
        findings.append(Code.SERVER_SOUND.finding(" ".join(_coverage(tokens, gaps, info))))
    findings += differences(given, info, [each.prediction for each in launches])
    findings += check_served_length(given.checkpoint.decoder, info.max_length, info.engine)
    return [
        replace(each, server=gaps, server_info=info, served_length=info.max_length).adding(findings)
        for each in launches
    ]


def _ask(given: CheckInput, job: Job, cache: QuantisedCache) -> tuple[ServerInfo, list[Token]]:
    info, completions = ask_server(given)
    return info, job.within_memory(measure_distances, cache, completions)


def _mismatches(gaps: Sequence[ServerGap]) -> Iterator[Finding]:
    """The worst part for each measure. A server that is wrong everywhere fails dozens."""
    for measure, (words, fix) in _WORDS.items():
        if failed := [gap for gap in gaps if gap.measure == measure and not gap.gap <= gap.limit]:
            worst = max(failed, key=share_of_limit)
            others = f" This is the worst of {len(failed)} such parts." if len(failed) > 1 else ""
            yield Code.SERVER_MISMATCH.finding(
                f"{words.format(worst.prompts, worst.gap)}. Simulation gives "
                f"{worst.own_gap:.3g}; the limit is {worst.limit:.3g}.{others}",
                fix,
            )


def _coverage(
    tokens: Sequence[Token], gaps: Sequence[ServerGap], info: ServerInfo
) -> Iterator[str]:
    longest = max(token.position for token in tokens) + 1
    in_a_row = max(t.step for t in tokens if t.question.kind is Kind.GENERATION) + 1
    yield (
        f"The server's answers are sound, in sequences of up to {longest:,} tokens, and for "
        f"{in_a_row:,} generated in a row."
    )
    if info.cache_dtype in (None, "auto"):
        yield "It does not publish its cache's dtype, and a 16-bit cache would pass too."
    if not any(gap.prompts == FAR_START for gap in gaps):
        yield "The model recalls no passage from the far start, so the server's recall is untested."
    if all(token.listed == 1 for token in tokens):
        yield "The server lists no other tokens by id, so a mild fault could go unseen."
