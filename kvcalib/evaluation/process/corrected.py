"""The prediction, corrected by what the running engine shows."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from kvcalib.cache_format import CacheDtype
from kvcalib.checkpoint.contents import Checkpoint
from kvcalib.engines.audit import same_scale
from kvcalib.engines.dialects import DIALECTS
from kvcalib.engines.judgement import ENGINES
from kvcalib.engines.launch import TITLES, Launch, is_release, layers_to_skip
from kvcalib.engines.length import check_served_length
from kvcalib.findings import Code, Finding, Remedy, kvcalib_command, spans
from kvcalib.prediction import Capacity, Prediction
from kvcalib.scales import KINDS, LayerScales

from .driver import Driver
from .state import EngineState

# Besides its doubts, the findings that the engine's start has answered, and those that its scales
# have.
_ANSWERED = {Code.LOAD_FAILURE, Code.BACKEND_UNSUPPORTED}
_ABOUT_SCALES = {
    *(Code.SCALES_IGNORED, Code.SCALES_RULED_OUT, Code.ATTENTION_EXCLUDED),
    *(Code.CACHE_MISREAD, Code.RANGE_HALVED),
}


def as_seen(
    driver: Driver,
    asked: Prediction,
    launch: Launch,
    checkpoint: Checkpoint,
    seen: EngineState,
    in_16_bits: EngineState,
) -> Prediction:
    """What takes the place of `asked`, the prediction that was made before the engine started."""
    decoder = checkpoint.decoder
    skipped = layers_to_skip(driver.name, decoder, launch.skip_layers)
    there = replace(launch, version=seen.version, gpu=seen.known_gpu or asked.gpu)
    expected = ENGINES[driver.name](seen.version).predict(
        checkpoint, replace(there, skip_layers=skipped)
    )
    # A flag that is not modelled may be why the engine does otherwise than expected.
    flags = (finding for finding in asked.findings if finding.code == Code.UNMODELLED_FLAG)
    own = (*expected.findings, *flags, *check_served_length(decoder, seen.max_length, driver.name))
    observed = as_observed(
        driver, replace(expected, command=asked.command, findings=own), seen, checkpoint
    )
    capacity = Capacity.of(seen.caches, in_16_bits.caches, seen.max_length)
    return replace(
        observed,
        findings=(*observed.findings, *_not_as_asked(asked, seen)),
        capacity=capacity and replace(capacity, observed=True),
    )


def as_observed(
    driver: Driver, predicted: Prediction, seen: EngineState, checkpoint: Checkpoint
) -> Prediction:
    """`predicted` is for the release and the GPU that were seen."""
    cached = [layer for layer in seen.layers if layer.cache.is_quantised == seen.cache.is_quantised]
    backends = list(dict.fromkeys(layer.backend for layer in cached))
    in_prefill, in_decode = predicted.fp8_query_in_prefill, predicted.fp8_query_in_decode
    if (backends, seen.cache) != ([predicted.backend], predicted.kv_cache_dtype):
        in_prefill, in_decode = driver.fp8_query(predicted.gpu, backends[0], seen.cache)
    used = tuple(
        layer.scales
        if driver.applies_scales(checkpoint.decoder, layer.backend)
        else LayerScales(layer.scales.layer)
        for layer in cached
    )
    holds = any({*scales.k_scale, *scales.v_scale} != {1.0} for scales in used)
    route = predicted.scale_route
    observed = replace(
        predicted,
        version=seen.version,
        gpu=seen.known_gpu or seen.gpu,
        loads=True,
        kv_cache_dtype=seen.cache,
        layers=used,
        backend=" and ".join(backends),
        scale_route="tensors" if holds and route != "side-file" else route,
        reads_q_scale=driver.has_q_scale and (in_prefill or in_decode),
        fp8_query_in_prefill=in_prefill,
        fp8_query_in_decode=in_decode,
        observed=True,
        draft_layers=seen.draft_layers,
        skip_layers=tuple(layer.scales.layer for layer in seen.layers if layer not in cached),
        fp8_layers=tuple(layer.scales.layer for layer in cached if layer.cache is not seen.cache),
        fnuz=seen.fnuz and seen.cache is CacheDtype.FP8_E4M3,
    )
    differences = list(_differences(predicted, observed))
    answered = _ANSWERED | (_ABOUT_SCALES if holds and differences else set())
    findings = [f for f in predicted.findings if f.severity != "doubt" and f.code not in answered]
    findings += driver.refusals(seen, checkpoint, predicted.command)
    findings += _unseen(seen, checkpoint, predicted)
    findings += [_differs(predicted, differences)] if differences else []
    return replace(observed, findings=tuple(findings))


def as_failed(predicted: Prediction, failure: Finding, version: str | None) -> Prediction:
    """What was predicted to stop it stays, since that comes with a remedy."""
    findings = (
        *(finding for finding in predicted.findings if finding.severity != "doubt"),
        failure,
    )
    failed = replace(predicted, loads=False, layers=(), observed=True, findings=findings)
    return replace(failed, version=version or predicted.version)


def _not_as_asked(asked: Prediction, seen: EngineState) -> Iterator[Finding]:
    """--engine and --gpu may name another place than the one that was observed."""
    engine, title = asked.engine, TITLES[asked.engine]
    is_same = asked.version == seen.version or is_release(asked.version, seen.version)
    if asked.version_origin == "named" and not is_same:
        message = f"{title} {seen.version} was observed, and {asked.version} may do otherwise."
        fix = f"Observe that release: {kvcalib_command('verify', '--run --engine-python PATH')}."
        yield Code.UNMODELLED_VERSION.finding(message, fix, engine)
    if asked.gpu_origin == "named" and asked.gpu != seen.known_gpu:
        message = (
            f"{title} was observed on {seen.gpu}, and may do otherwise on {asked.gpu.upper()}."
        )
        yield Code.UNMODELLED_GPU.finding(message, "Run on that GPU, or leave out `--gpu`.", engine)


def _unseen(seen: EngineState, checkpoint: Checkpoint, predicted: Prediction) -> Iterator[Finding]:
    engine, command = predicted.engine, predicted.command

    def unseen(code: Code, message: str) -> Finding:
        fix = Remedy("check-live", after=f"If it is sound, add `--allow {code}`.")
        return code.finding(message, fix, engine)

    if layers := checkpoint.decoder.attention.keys() - {s.scales.layer for s in seen.layers}:
        message = f"{TITLES[engine]} does not show the cache of layers {spans(layers)}."
        yield unseen(Code.UNMODELLED_ARCHITECTURE, message)
    shown = {str(flag.spelling).replace("_", "-"): flag.name for flag in command.flags}
    dialect = DIALECTS[engine]
    for flag in seen.other_flags:
        name = flag.replace("_", "-")
        if not dialect.passes(shown.get(name, name)):
            named = flag if name in shown else command.redact(flag)
            yield unseen(Code.UNMODELLED_FLAG, f"{named} is not modelled, and the run left it out.")
    for name in seen.changed_flags:
        own = [flag for flag in command.flags if flag.name.partition(".")[0] == name]
        if name.startswith("--spec") or not all(map(dialect.follows, own)):
            yield unseen(Code.UNMODELLED_FLAG, f"{name} may bear on the cache, and was left out.")
    if seen.changed_flags:
        message = (
            f"The run changed {', '.join(seen.changed_flags)}. It is one replica on this machine, "
            "and reads prompts in small pieces."
        )
        fix = Remedy("check-live")
        yield Code.RUN_DIFFERS.finding(message, fix, engine)


def _differences(predicted: Prediction, observed: Prediction) -> Iterator[str]:
    if not predicted.loads:
        yield "it starts"
        return
    if predicted.backend != observed.backend:
        yield f"the backend is {observed.backend}, not {predicted.backend}"
    if predicted.kv_cache_dtype is not observed.kv_cache_dtype:
        yield f"the cache is {observed.kv_cache_dtype}, not {predicted.kv_cache_dtype}"
    elif observed.kv_cache_dtype.is_calibrated:
        ours, theirs = ({s.layer: s for s in p.layers} for p in (predicted, observed))
        alike = (
            n
            for n in ours.keys() & theirs.keys()
            if all(same_scale(ours[n].of(kind), theirs[n].of(kind)) for kind in KINDS)
        )
        if others := (ours.keys() | theirs.keys()) - set(alike):
            yield f"layers {spans(others)} have other scales"


def _differs(predicted: Prediction, differences: Sequence[str]) -> Finding:
    engine = predicted.engine
    message = (
        f"{TITLES[engine]} does not do as the static check predicts: {'; '.join(differences)}."
    )
    fix = "This verdict rests on what was observed. Gate this launch with --run, not --static."
    severity = "info" if predicted.guesses else "warning"
    return Code.PREDICTION_DIFFERS.finding(message, fix, engine, severity=severity)  # type: ignore[arg-type]
