"""Ask each chosen engine about a checkpoint, and gather everything that is wrong with it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from kvcalib.cache_format import CacheDtype
from kvcalib.checkpoint import filenames
from kvcalib.checkpoint.contents import Checkpoint
from kvcalib.checkpoint.formats import declares_nvfp4, format_of, modelopt
from kvcalib.errors import OptionError
from kvcalib.findings import REPAIR, Code, Finding, Severity
from kvcalib.prediction import Prediction

from . import sglang, trtllm, vllm
from .audit import audit_checkpoint, audit_prediction
from .launch import Engine, Launch, layers_to_skip
from .length import audit_length, capped, default_length
from .sglang.release import SGLANG_1_0

# For each engine, the modelled release that is nearest to a version.
ENGINES: dict[str, Callable[[str | None], Engine]] = {
    "vllm": vllm.engine,
    "sglang": lambda _: sglang.engine(SGLANG_1_0),
    "trtllm": lambda _: trtllm.ENGINE,
}


@dataclass(frozen=True)
class Judgement:
    predictions: dict[str, Prediction]
    findings: tuple[Finding, ...]


def parse_engines(specs: Sequence[str]) -> list[tuple[Engine, str | None]]:
    """Read `NAME[==VERSION]` arguments."""
    if not specs:
        raise OptionError("No engine is named.", f"Use {', '.join(ENGINES)}.")
    versions: dict[str, str | None] = {}
    for spec in specs:
        name, pinned, version = (part.strip() for part in spec.lower().partition("=="))
        if name not in ENGINES or (pinned and not version):
            raise OptionError(
                f"Unknown engine {spec!r}.", f"Use {', '.join(ENGINES)}, or NAME==VERSION."
            )
        if versions.setdefault(name, version or None) != (version or None):
            raise OptionError(f"{name} is named with two versions.", "Check one version a run.")
    return [(ENGINES[name](version), version) for name, version in versions.items()]


def engine_specs(engine: str | Sequence[str]) -> list[str]:
    """One `NAME[==VERSION]` or several, checked."""
    specs = [engine] if isinstance(engine, str) else list(engine)
    parse_engines(specs)
    return specs


def predict_all(
    checkpoint: Checkpoint,
    engines: Sequence[str],
    launch: Launch,
    observed: Prediction | None = None,
) -> Judgement:
    """Each engine's prediction, and the findings with their usual fixes."""
    predictions: dict[str, Prediction] = {}
    findings: list[Finding] = []
    for engine, version in parse_engines(engines):
        skipped = layers_to_skip(engine.name, checkpoint.decoder, launch.skip_layers)
        flags = replace(launch, version=version, skip_layers=skipped)
        if checkpoint.decoder.fitted_context:
            flags = capped(checkpoint, engine.name, flags)
            findings += audit_length(checkpoint, engine.name, flags)
        prediction = engine.predict(checkpoint, flags)
        if more := tuple(_guesses(prediction, checkpoint, launch)):
            guesses = prediction.guesses + more
            prediction = replace(prediction, gpu=launch.gpu, guesses=guesses, basis="source")
        prediction = observed or prediction
        predictions[engine.name] = prediction
        findings += _audit_conflict(checkpoint, engine, flags)
        findings += [*prediction.findings, *audit_prediction(checkpoint, prediction)]
    # Once an engine has loaded a skipped layer, what is stored for that layer does not matter.
    unused = {layer for p in predictions.values() if p.loads for layer in p.skip_layers}
    stored = [finding for finding in audit_checkpoint(checkpoint) if finding.layer not in unused]
    if all(_suits_declared_cache(checkpoint, p) for p in predictions.values()):
        stored = [finding for finding in stored if finding.code != Code.OTHER_CACHE_FORMAT]
    return Judgement(predictions, (*stored, *findings))


def _suits_declared_cache(checkpoint: Checkpoint, prediction: Prediction) -> bool:
    """Scales for another format than fp8 do no harm in that format, or where none is read."""
    cache = prediction.kv_cache_dtype
    is_own = cache is CacheDtype.NVFP4 and declares_nvfp4(checkpoint)
    return prediction.loads and (is_own or cache.scales_itself)


def _guesses(prediction: Prediction, checkpoint: Checkpoint, launch: Launch) -> Iterator[str]:
    """What any engine's prediction leaves open about the GPU and the user's launch line."""
    if prediction.gpu != launch.gpu:  # only vLLM is modelled on other GPUs
        yield f"that it behaves on {launch.gpu.upper()} as on H100"
    if not launch.line:
        return
    for flag in launch.line.unmodelled:
        yield f"that {flag}, which is not modelled, changes neither the cache nor the length"
    for name in launch.skip_types:
        if name != "sliding_window":
            yield f"which layers are skipped as {name!r}"
    if set(prediction.skip_layers) - {*launch.skip_layers, *prediction.skipped_by_type}:
        yield "skipping only some of the layers that share a cache"
    if (launch.max_length or 0) > default_length(checkpoint, prediction.engine):
        yield "that it starts, and answers well, with a length beyond the model's context"


def _audit_conflict(checkpoint: Checkpoint, engine: Engine, launch: Launch) -> Iterator[Finding]:
    """Only one of config.json and hf_quant_config.json declares an fp8 cache.

    That is an error if the launch would end differently once both declared it.
    """
    own = format_of(checkpoint)
    declarations = own.declarations(checkpoint) if own else {}
    if own is None or len(set(declarations.values())) < 2:
        return
    silent, declaring = sorted(declarations, key=declarations.__getitem__)
    prediction = engine.predict(checkpoint, launch)
    agreed = engine.predict(own.declare(checkpoint, False), launch)
    # ModelOpt's mixed-precision exports are published with the KV key in the side file alone.
    published = declaring == filenames.SIDE_CONFIG and modelopt.is_mixed_precision(checkpoint)
    severity: Severity = "error"
    if prediction.loads != agreed.loads:
        outcome = f"which changes whether {engine.name} starts"
    elif prediction.kv_cache_dtype is not agreed.kv_cache_dtype:
        outcome = f"so {engine.name} leaves the cache in {prediction.kv_cache_dtype}"
    elif repr(prediction.layers) != repr(agreed.layers):  # so that NaN equals NaN
        outcome = f"so {engine.name} drops the scales"
    elif prediction.command != agreed.command and not published:
        outcome = f"so {engine.name} leaves the cache unquantised unless a flag overrides it"
    else:
        severity = "info" if published else "warning"
        outcome = f"which does not affect this launch of {engine.name}, but can affect others"
    message = f"{declaring} declares an fp8 cache and {silent} does not, {outcome}."
    yield Code.CONFIG_CONFLICT.finding(message, REPAIR, engine.name, severity=severity)
