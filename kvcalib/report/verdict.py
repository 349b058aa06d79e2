"""The verdict and what it covers: the last lines at the terminal, and the top of the page."""

from collections.abc import Iterator

from kvcalib.findings import Finding
from kvcalib.prediction import Prediction
from kvcalib.results import Result, ServerInfo, Subject

from .wording import Fact, counted


def word(result: Result) -> str:
    if not result.ok:
        return "FAILED"
    return "PASSED" if result.confirmed else "UNCONFIRMED"


def scope(result: Result) -> str:
    """What the verdict leaves out. Empty only if every engine's cache was measured."""
    if result.plan:
        return "dry run: nothing was measured, and no checkpoint was written"
    if result.observation:
        return ""
    if not result.engines:
        return "nothing was measured"
    if not result.qualities:
        if any(prediction.observed for prediction in result.engines.values()):
            return "the engine gave no answers: nothing was measured"
        if result.server:
            return "static and server checks only: no layer was measured"
        return "static check only: nothing was measured"
    unmeasured = [name for name in result.engines if name not in result.qualities]
    return f"static check only for {', '.join(unmeasured)}" if unmeasured else ""


def coverage(result: Result) -> Iterator[Fact]:
    yield from (("Doubt", doubt) for doubt in result.doubts)
    warnings = (f for f in result.findings if f.severity == "warning")
    if result.strict and (codes := {f.code for f in warnings if not is_allowed(f, result)}):
        yield "Strict", f"these warnings fail under --strict: {', '.join(sorted(codes))}"
    yield from (("Engine", _engine(prediction)) for prediction in result.engines.values())
    if result.qualities:
        longest = min(quality.longest_position for quality in result.qualities.values())
        row = min(quality.longest_row or longest for quality in result.qualities.values())
        jumps = f", by jumps in rows of up to {row:,}" if row < longest else ""
        yield "Tested", f"up to position {_against_context(longest, result.subject)}{jumps}"
    elif seen := result.observation:
        longest_row = _against_context(seen.longest_position, result.subject)
        yield "Tested", f"up to position {longest_row}, in the engine alone"
    if result.server_info:
        yield "Server", _published(result.server_info)
    if result.server:
        longest = max(gap.longest_prompt for gap in result.server)
        yield "Live test", f"prompts up to position {_against_context(longest, result.subject)}"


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
    return finding.severity == "warning" and finding.code in result.allowed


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


def _engine(prediction: Prediction) -> str:
    gpu = prediction.gpu.upper()
    where = f"on {gpu}" if prediction.observed else f"assuming {gpu}"
    return f"{prediction.engine} {prediction.version}, {where}: {source_of(prediction)}"


def _published(info: ServerInfo) -> str:
    published = [
        f"{info.engine or 'version'} {info.version}" if info.version else "version not published",
        *([f"{info.cache_dtype} cache"] if info.cache_dtype else []),
        "cache size not published"
        if info.cache_tokens is None
        else f"room for {counted(info.cache_tokens, 'token')}",
    ]
    return f"{info.model} at {info.url} ({', '.join(published)})"


def _against_context(longest: int, subject: Subject | None) -> str:
    if subject is None or subject.context is None:
        return f"{longest:,}; the model's context is not known"
    return f"{longest:,} of a context of {subject.context:,}"
