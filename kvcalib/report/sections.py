"""The verdict, what it covers, and the choice of cache: for the terminal, the page and the card."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from kvcalib.findings import Finding
from kvcalib.prediction import Prediction
from kvcalib.results import Candidate, Result, ServerInfo, Subject

from .tables import Table
from .wording import Fact, counted, figure, percent

ROLL_BACK = "Roll back with"
_BENCHMARK = (
    "Speeds are not this model's: they are the ratios of kvcalib's benchmark, with Llama 8B's "
    "shape at 32 x 8,192 tokens on an H100. --run times your own engine."
)


class Tile(NamedTuple):
    label: str
    value: str
    note: str


class Point(NamedTuple):
    """`gain` is how many times as many tokens fit as with 16 bits."""

    name: str
    gain: float
    kl: float
    interval: tuple[float, float] | None
    passes: bool
    is_chosen: bool = False


def scope(result: Result) -> str:
    """What the verdict leaves out. Empty only if every engine's cache was measured."""
    if result.plan:
        return "dry run: no checkpoint was written"
    if result.observation:
        return ""
    if not result.engines:
        return "nothing was measured"
    if not result.qualities:
        if any(prediction.observed for prediction in result.engines.values()):
            return "the engine gave no answers: nothing was measured"
        if result.server:
            return "static and server checks only: no layer was measured"
        return "static check only"
    unmeasured = [name for name in result.engines if name not in result.qualities]
    return f"static check only for {', '.join(unmeasured)}" if unmeasured else ""


def summary(result: Result) -> Iterator[Fact]:
    """What the cache loses, and what it saves."""
    for name, quality in result.qualities.items():
        where = f" in {name}" if len(result.qualities) > 1 else ""
        seen = result.observation
        kl = (
            f"{figure(seen.kl)} observed, {figure(quality.kl)} predicted"
            if seen
            else figure(quality.kl)
        )
        yield "KL", f"{kl}{where}; floor {figure(quality.kl_floor)}, limit {quality.max_kl:g}"
    if (seen := result.observation) and not result.qualities:
        yield "KL", f"{figure(seen.kl)} observed; limit {seen.max_kl:g}"
    if (figures := result.observation or result.quality) and len(figures.kinds) > 1:
        worst = max(figures.kinds, key=lambda kind: kind.kl)
        yield "Worst text", f"{worst.kind}, at {figure(worst.kl)}"
    if seen and seen.acceptance is not None and seen.acceptance_16bit is not None:
        rates = f"{seen.acceptance:.0%} of drafted tokens, and {seen.acceptance_16bit:.0%}"
        yield "Accepted", f"{rates} with a 16-bit cache"
    for task in result.tasks or ():
        scores = f"{task.score:.3g}, against {task.reference_score:.3g} with a 16-bit cache"
        yield "Task", f"{task.name}: {scores}"
    if held := result.capacity:
        saved = 1 - held.bytes_per_token / held.bytes_per_token_16bit
        yield "Memory", f"{saved:.0%} saved: {held.gain:.2f} times the tokens of a 16-bit cache"


def coverage(result: Result) -> Iterator[Fact]:
    doubts = {f.code: is_allowed(f, result) for f in result.findings if f.severity == "doubt"}
    for label, waived in (("Doubts", False), ("Allowed", True)):
        if named := [code for code in doubts if doubts[code] == waived]:
            yield label, ", ".join(named)
    warnings = (f for f in result.findings if f.severity == "warning")
    if result.strict and (codes := {f.code for f in warnings if not is_allowed(f, result)}):
        yield "Strict", f"these warnings fail under --strict: {', '.join(sorted(codes))}"
    yield from (("Engine", _engine(prediction)) for prediction in result.engines.values())
    if quality := result.quality:
        jumps = f", and by jumps to {quality.longest_position:,}"
        rows = _against_served(quality.longest_row, result.subject)
        yield "Tested", rows + jumps * (quality.longest_position > quality.longest_row)
    elif seen := result.observation:
        yield (
            "Tested",
            f"{_against_served(seen.longest_position, result.subject)}, in the engine alone",
        )
    if result.server_info:
        yield "Server", _published(result.server_info)
    if result.server:
        longest = max(gap.longest_prompt for gap in result.server)
        yield "Live test", _against_served(longest, result.subject)


def subject_facts(subject: Subject) -> Iterator[Fact]:
    yield "Model", subject.model + (f", revision {subject.revision}" if subject.revision else "")
    yield "Weights", f"fingerprint {subject.weights_fingerprint[:16]}"
    if subject.reference:
        yield "Reference", subject.reference
    if subject.data:
        yield "Data", subject.data
    compute = " on ".join(filter(None, [subject.dtype, subject.device]))
    yield "Checked", subject.date + (f", in {compute}" if compute else "")


def is_allowed(finding: Finding, result: Result) -> bool:
    return finding.severity in ("doubt", "warning") and finding.code in result.allowed


def source_of(prediction: Prediction) -> str:
    """How we know what the engine does. `basis` speaks of kvcalib's tests, not of this job."""
    if prediction.observed:
        return "observed"
    if prediction.guesses:
        return "guessed, not observed"
    rules = "by tested rules" if prediction.basis == "run" else "from its source"
    return f"predicted {rules}, not observed"


def launch_label(result: Result) -> str:
    if not result.ok:
        return "The launch that was judged"
    if best := result.recommended:
        return f"The fastest that passes is {best.name}. Serve it with"
    return "Once it is written, serve with" if result.plan else "Serve with"


def rollbacks(predictions: Iterable[Prediction]) -> list[str]:
    """A launch that has a sound 16-bit cache already needs none."""
    return [back for p in predictions if (back := p.rollback_command) and back != p.serve_command]


def _engine(prediction: Prediction) -> str:
    def told(name: str, origin: str) -> str:
        return name if prediction.observed or origin == "named" else f"{name} ({origin})"

    release = told(f"{prediction.engine} {prediction.version}", prediction.version_origin)
    gpu = told(prediction.card or prediction.gpu.upper(), prediction.gpu_origin)
    taken_for = f", taken for {prediction.gpu.upper()}" if prediction.card else ""
    return f"{release} on {gpu}{taken_for}: {source_of(prediction)}"


def _published(info: ServerInfo) -> str:
    published = [
        f"{info.engine or 'version'} {info.version}" if info.version else "version not published",
        *([f"{info.cache_dtype} cache"] if info.cache_dtype else []),
        "cache size not published"
        if info.cache_tokens is None
        else f"room for {counted(info.cache_tokens, 'token')}",
    ]
    return f"{info.model} at {info.url} ({', '.join(published)})"


def _against_served(longest: int, subject: Subject | None) -> str:
    if subject is None or subject.served_length is None:
        return f"to {longest:,} tokens; the served length is not known"
    return f"to {longest:,} of the {subject.served_length:,} tokens served"


def opening(result: Result) -> Iterator[Tile]:
    if best := result.recommended:
        speed = best.speed and best.speed.decode
        source = best.speed and {"benchmark": "our benchmark", "engine": "vLLM"}[best.speed.source]
        note = f"decodes {speed:.2f} times as fast as 16 bits, in {source}" if speed else ""
        yield Tile("Serve", best.name, note)
    if capacity := result.capacity:
        ours, theirs = capacity.bytes_per_token, capacity.bytes_per_token_16bit
        note = f"{ours:,} bytes a token, against {theirs:,} with 16 bits"
        if capacity.has_windows and capacity.length:
            note += f", in a sequence of {capacity.length:,}"
        yield Tile("Cache memory saved", f"{1 - ours / theirs:.0%}", note)
    elif result.engines:
        yield Tile("Cache memory saved", "-", "this cache's layout is not known")
    if (seen := result.observation or result.quality) is None:
        yield from [Tile("Quality lost", "-", "not measured")] * bool(result.engines)
        return
    floor = f"floor {figure(result.quality.kl_floor)}, " if result.quality else ""
    note = f"nats a token; {floor}limit {seen.max_kl:g}"
    if seen.kl and seen.perplexity and seen.reference_perplexity:
        change = seen.perplexity / seen.reference_perplexity - 1
        note += f". Perplexity {'falls' if change < 0 else 'rises'} by {percent(abs(change))}"
    yield Tile("Quality lost", f"KL {figure(seen.kl)}", note)


def points(result: Result) -> list[Point]:
    """The candidates or, for one launch, it beside 16 bits. Empty if nothing was measured."""
    if result.candidates:
        return [
            Point(c.name, c.gain, c.kl, c.kl_interval, not c.faults, c.recommended)
            for c in result.candidates
            if c.gain
        ]
    seen, capacity, own = result.observation or result.quality, result.capacity, result.quality
    if not (seen and capacity):
        return []
    name = next(iter(result.engines.values())).kv_cache_dtype.value
    found = [Point(name, capacity.gain, seen.kl, seen.kl_interval, result.ok, True)]
    if own or not (result.subject and result.subject.reference):
        in_16_bits = (own and own.kl_weights) or 0.0
        found.append(Point("16 bits", 1.0, in_16_bits, None, in_16_bits <= seen.max_kl))
    return found


def candidate_table(candidates: Sequence[Candidate]) -> Table:
    timed = any(each.speed and each.speed.source == "engine" for each in candidates)
    speeds = ["decode tokens/s", "prefill tokens/s"] if timed else ["decode speed", "prefill speed"]
    headers = ["cache", "KL", "95% interval", "bytes a token", "capacity", *speeds]
    headers += [*(task.name for task in candidates[0].tasks or ()), "verdict"]
    rows = [
        [
            each.name,
            figure(each.kl),
            _ends(each),
            f"{each.bytes_per_token:,}" if each.bytes_per_token else "-",
            _times(each.gain),
            *_speeds(each),
            *(f"{task.score:.3f}" for task in each.tasks or ()),
            _verdict(each),
        ]
        for each in candidates
    ]
    failed = [row for row, each in enumerate(candidates) if each.faults]
    return Table(headers, rows, {"KL": f"{candidates[0].max_kl:g}"}, failed)


def notes(result: Result) -> Iterator[Fact]:
    """Where the table's figures come from, and what else it shows."""
    candidates = result.candidates or ()
    timed = next((c.speed for c in candidates if c.speed and c.speed.source == "engine"), None)
    if timed and timed.sequences:
        prompts = f"{counted(timed.sequences, 'prompt')} of {timed.length:,} tokens"
        yield "Speed", f"Timed in your vLLM, on {prompts} at once."
    elif any(each.speed for each in candidates):
        elsewhere = (best := result.recommended) and best.speed and best.speed.elsewhere
        yield "Speed", _BENCHMARK + " Your GPU or backend is another." * bool(elsewhere)
    passing = [each for each in candidates if each.is_eligible and each.gain]
    smallest = max(passing, key=lambda each: each.gain or 0, default=None)
    best = result.recommended
    if smallest and best and (smallest.gain or 0) > (best.gain or math.inf):
        yield "Smallest", f"Of those that pass, {smallest.name} holds the most tokens."
    if guessed := [each.name for each in candidates if each.guesses]:
        which = "every cache" if len(guessed) == len(candidates) else ", ".join(guessed)
        yield "Guessed", f"What the engine does with {which} rests on guesses, which --json lists."


def _ends(candidate: Candidate) -> str:
    ends = candidate.kl_interval
    return " to ".join(figure(max(end, 0.0)) for end in ends) if ends and any(ends) else "-"


def _speeds(candidate: Candidate) -> list[str]:
    if (speed := candidate.speed) is None:
        return ["-", "-"]
    if speed.source == "benchmark":
        return [_times(speed.decode), _times(speed.prefill)]
    rates = (speed.decode_tokens_per_second, speed.prefill_tokens_per_second)
    return [f"{rate:,.0f}" for rate in rates]


def _verdict(candidate: Candidate) -> str:
    if candidate.faults:
        return candidate.faults[0]
    if candidate.serve_command is None:
        return "to compare"
    return "recommended" if candidate.recommended else "passes"


def _times(ratio: float | None) -> str:
    return f"{ratio:.2f}x" if ratio else "-"
