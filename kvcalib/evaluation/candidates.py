"""The launches that `compare` tries, one for each cache, and the one that it recommends."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from kvcalib.cache_format import CacheDtype
from kvcalib.checkpoint.formats import declares_nvfp4
from kvcalib.checkpoint.record import recorded_cache_flag
from kvcalib.engines.judgement import parse_engines
from kvcalib.engines.launch import Launch
from kvcalib.engines.rollback import with_working_backend
from kvcalib.engines.vllm.launch import model_dtype_of
from kvcalib.engines.vllm.speed import benchmark_speed
from kvcalib.engines.vllm.surveys import nearest_release
from kvcalib.findings import RECALIBRATE, Code, Finding, kvcalib_command, open_doubts, passes
from kvcalib.results import Candidate, Result, Speed
from kvcalib.scales import LayerScales

from .fit_advice import advise_fit
from .gates.kl import CACHE_KL_CODES
from .inputs import CheckInput
from .launches import CheckedLaunch, predict
from .pipeline import conclude

_QUANTISED = ("fp8", "fp8_per_token_head", "int8_per_token_head", "int4_per_token_head", "nvfp4")
_LOSSES = {*CACHE_KL_CODES, Code.ENGINE_KL, Code.TASK_DROP}
_OTHERS = "Give others with --cache."


def candidates(given: CheckInput, caches: Sequence[str]) -> list[CheckedLaunch]:
    """One for each of `caches`, or of the usual ones. Skipped layers make one more, of fp8."""
    launch, ((_, version),) = given.launch, parse_engines(given.options.engine)
    is_float16 = model_dtype_of(given.checkpoint.decoder, launch) is CacheDtype.FLOAT16
    usual = ["float16" if is_float16 else "bfloat16"]
    usual += [name for name in _QUANTISED if name in nearest_release(version).caches]
    wanted = [(name, replace(launch, skip_layers=())) for name in caches or usual]
    wanted += [("fp8", launch)] * bool(launch.skip_layers)
    found: dict[str, CheckedLaunch] = {}
    for name, flags in wanted:
        # kvcalib's own command for fp8 has whatever other flags that cache needs.
        is_own = name == "fp8" and not launch.line and not declares_nvfp4(given.checkpoint)
        each = _predicted(given, replace(flags, kv_cache_dtype=None if is_own else name))
        if _is_plain_fp8(each) and each.prediction.has_scales:
            layers = tuple(LayerScales(scales.layer) for scales in each.prediction.layers)
            at_one = CheckedLaunch(each.launch, replace(each.prediction, layers=layers), (), True)
            found.setdefault(_name(at_one), at_one)
        is_baseline = not each.prediction.kv_cache_dtype.is_quantised
        found.setdefault(_name(each), replace(each, is_baseline=is_baseline))
    return list(found.values())


def advised(given: CheckInput, checked: Sequence[CheckedLaunch]) -> list[CheckedLaunch]:
    """fp8 with the fewest layers skipped that let it pass, if it loses too much in all of them."""
    if given.options.run or given.launch.skip_layers:  # under --run, the GPU is ours by now
        return []
    return [
        _predicted(given, replace(each.launch, skip_layers=each.advice.skip_layers))
        for each in checked
        if each.advice and _is_plain_fp8(each)
    ]


def recommend(given: CheckInput, checked: Sequence[CheckedLaunch]) -> Result:
    """The verdict is on the fastest cache that `verify` would pass or, if none, on the nearest."""
    measured = [each for each in checked if each.figures]
    rows = [_candidate(given, each, measured) for each in measured]
    contenders = [n for n, each in enumerate(measured) if not each.is_baseline]
    findings = [note for each in checked for note in _left_out(given, each)]
    if not contenders:
        message = "None of these caches is smaller than 16 bits, and can be served and measured."
        return conclude(given, [], [*findings, Code.NO_CACHE_PASSES.finding(message, _OTHERS)])
    doubts = [len(open_doubts(each.findings, given.options.allow)) for each in measured]
    passing = [n for n in contenders if not rows[n].faults]
    if passing:
        shown = max(passing, key=lambda n: (-doubts[n], _merit(rows[n])))
        rows[shown] = replace(rows[shown], recommended=True)
    else:
        shown = min(contenders, key=lambda n: (math.isnan(rows[n].kl), rows[n].kl))
    findings += _what_may_help(given, measured, rows[shown])
    rows.sort(key=lambda row: -(row.bytes_per_token or 0))
    return conclude(given, [measured[shown]], findings, candidates=tuple(rows))


def _predicted(given: CheckInput, launch: Launch) -> CheckedLaunch:
    ((engine, _),) = parse_engines(given.options.engine)
    return predict(given, with_working_backend(given.checkpoint, engine, launch))[0]


def _name(launch: CheckedLaunch) -> str:
    cache, skipped = launch.prediction.kv_cache_dtype, len(launch.prediction.skip_layers)
    if not cache.is_quantised:
        return "16 bits"
    name = "fp8" if cache is CacheDtype.FP8_E4M3 else launch.prediction.cache_name
    if skipped:
        return f"{name}, {skipped} layer{'s' * (skipped > 1)} skipped"
    if not cache.is_fp8 or not launch.prediction.loads:
        return name
    return f"{name} with its scales" if launch.prediction.has_scales else f"{name} at 1.0"


def _is_plain_fp8(launch: CheckedLaunch) -> bool:
    is_e4m3 = launch.prediction.kv_cache_dtype is CacheDtype.FP8_E4M3
    return is_e4m3 and not launch.is_baseline and not launch.prediction.skip_layers


def _faults(given: CheckInput, launch: CheckedLaunch) -> list[Finding]:
    """Any but a loss in answers comes first, since it has a remedy of its own."""
    strict, allowed = given.options.strict, given.options.allow
    found = (each for each in launch.findings if not passes([each], strict=strict, allowed=allowed))
    return sorted(found, key=lambda finding: (finding.severity != "error", finding.code in _LOSSES))


def _candidate(
    given: CheckInput, launch: CheckedLaunch, measured: Sequence[CheckedLaunch]
) -> Candidate:
    prediction, capacity, figures = launch.prediction, launch.prediction.capacity, launch.figures
    assert figures
    return Candidate(
        name=_name(launch),
        cache=prediction.cache_name,
        backend=prediction.backend,
        skip_layers=prediction.skip_layers,
        kl=figures.kl,
        kl_interval=figures.kl_interval,
        kl_decode=figures.kl_decode,
        max_kl=figures.max_kl,
        faults=tuple(dict.fromkeys(finding.code for finding in _faults(given, launch))),
        bytes_per_token=capacity.bytes_per_token if capacity else None,
        bytes_per_token_16bit=capacity.bytes_per_token_16bit if capacity else None,
        speed=_speed(launch, measured),
        serve_command=None if launch.is_unscaled_baseline else prediction.serve_command,
        guesses=prediction.guesses,
        tasks=launch.tasks,
    )


def _speed(launch: CheckedLaunch, measured: Sequence[CheckedLaunch]) -> Speed | None:
    """As the engine was timed or, without --run, as in kvcalib's benchmark."""
    if not launch.observation:
        return benchmark_speed(launch.prediction)
    base = next((each.speed for each in measured if each.is_baseline and each.speed), None)
    return launch.speed.against(base) if launch.speed and base else launch.speed


def _merit(row: Candidate) -> tuple[float, float, float]:
    """Decode speed, then size, then error. A cache that nobody timed comes last."""
    rate = (row.speed.decode_tokens_per_second or row.speed.decode) if row.speed else None
    return rate or 0.0, -(row.bytes_per_token or math.inf), -row.kl


def _left_out(given: CheckInput, launch: CheckedLaunch) -> Iterator[Finding]:
    def note(name: str, reason: str, fix: str = "") -> Finding:
        return Code.CACHE_LEFT_OUT.finding(f"{name} is left out. {reason}", fix, launch.engine)

    prediction, is_fp8 = launch.prediction, _is_plain_fp8(launch)
    if launch.is_unscaled_baseline:
        return
    if not launch.figures and launch.errors:
        error = max(launch.errors, key=lambda e: (e.code == Code.ENGINE_FAILURE, bool(e.engine)))
        yield note(_name(launch), error.message, error.fix if is_fp8 or prediction.observed else "")
    elif not launch.figures:
        yield note(_name(launch), "kvcalib cannot round to it.", "Add `--run` to observe it.")
    elif is_fp8 and not prediction.has_scales:
        takes = prediction.scale_route == "tensors"
        reason = "The checkpoint has none." if takes else "vLLM takes none for this model."
        yield note("fp8 with scales", reason, RECALIBRATE * takes)
    elif is_fp8 and launch.advice and given.options.run and not given.launch.skip_layers:
        flags = " ".join(f"--skip-layer {layer}" for layer in launch.advice.skip_layers)
        yield note("fp8 with layers skipped", "In simulation it passes.", f"Add `{flags}`.")


def _what_may_help(
    given: CheckInput, measured: Sequence[CheckedLaunch], shown: Candidate
) -> Iterator[Finding]:
    fp8 = next((each for each in measured if _is_plain_fp8(each) and _faults(given, each)), None)
    fault = _faults(given, fp8)[0] if fp8 else None
    fix = fault.fix if fault and fault.code not in _LOSSES else ""
    if not shown.recommended:
        message = f"No cache that is smaller than 16 bits passes. The nearest is {shown.name}."
        yield Code.NO_CACHE_PASSES.finding(message, fix or _OTHERS)
        yield from advise_fit(given, measured)
    elif fp8 and fault:
        if fault.code in CACHE_KL_CODES:  # this check passes, so it spends no time on a trial
            needs_flag = fp8.launch.kv_cache_dtype or recorded_cache_flag(given.checkpoint)
            verify = kvcalib_command("verify", *["--kv-cache-dtype fp8"] * bool(needs_flag))
            fix = f"{verify} says what may help it."
        message = f"{_name(fp8)} does not pass ({fault.code}). {fault.message}"
        yield Code.FP8_FAILS.finding(message, fix, fault.engine, fault.layer)
