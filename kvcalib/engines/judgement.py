"""Ask each chosen engine about a checkpoint, and gather everything that is wrong with it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from kvcalib.checkpoint import filenames
from kvcalib.checkpoint.contents import Checkpoint
from kvcalib.checkpoint.formats import format_of, modelopt
from kvcalib.errors import OptionError
from kvcalib.findings import REPAIR, Code, Finding, Severity, open_doubts
from kvcalib.prediction import Prediction

from . import sglang, trtllm, vllm
from .audit import audit_checkpoint, audit_prediction
from .guesses import doubt, guess, unmodelled_flag
from .launch import OVERRIDE_FLAGS, TITLES, Engine, Launch, layers_to_skip
from .length import audit_length, capped, default_length, engine_limit
from .overrides import Overrides
from .sglang.release import SGLANG_1_0
from .target import Gpu, installed_version, modelled_gpu, target_gpu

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
    """Each engine's model, and its version: the one named, or else the one installed here."""
    versions = {name: named or installed_version(name) for name, named in _named(specs).items()}
    return [(ENGINES[name](version), version) for name, version in versions.items()]


def _named(specs: Sequence[str]) -> dict[str, str | None]:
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
    return versions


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
    gpu, named = target_gpu(launch.gpu), _named(engines)
    for engine, version in parse_engines(engines):
        skipped = layers_to_skip(engine.name, checkpoint.decoder, launch.skip_layers)
        flags = replace(launch, version=version, gpu=gpu.modelled, skip_layers=skipped)
        flags = capped(checkpoint, engine.name, flags)
        findings += audit_length(checkpoint, engine.name, flags)
        findings += Overrides(checkpoint, engine.name, flags).findings()
        prediction = _on_gpu(engine.predict(checkpoint, flags), gpu)
        own = (*prediction.findings, *_line_guesses(prediction, checkpoint, launch))
        prediction = replace(
            prediction,
            findings=own,
            basis="source" if open_doubts(own) else prediction.basis,
            version_origin="named" if named[engine.name] else "detected" if version else "assumed",
        )
        prediction = observed or prediction
        predictions[engine.name] = prediction
        findings += _audit_conflict(checkpoint, engine, flags)
        findings += [*prediction.findings, *audit_prediction(checkpoint, prediction)]
    # Once an engine has loaded a skipped layer, what is stored for that layer does not matter.
    unused = {layer for p in predictions.values() if p.loads for layer in p.skip_layers}
    stored = [finding for finding in audit_checkpoint(checkpoint) if finding.layer not in unused]
    if all(p.loads and p.kv_cache_dtype.scales_itself for p in predictions.values()):
        stored = [finding for finding in stored if finding.code != Code.OTHER_CACHE_FORMAT]
    return Judgement(predictions, (*stored, *findings))


def _on_gpu(prediction: Prediction, gpu: Gpu) -> Prediction:
    """A GPU that the engine's model does not know is one doubt, whatever follows from it."""
    engine, findings = prediction.engine, prediction.findings
    card = gpu.card if gpu.card and not modelled_gpu(gpu.card) else None
    if card or prediction.gpu != gpu.modelled:  # only vLLM is modelled beyond the H100
        message = (
            f"{TITLES[engine]} is not modelled on {card or gpu.modelled.upper()}; this prediction "
            f"is that for {prediction.gpu.upper()}."
        )
        instead = "If another GPU will serve, name it with `--gpu`." if gpu.card else ""
        others = (finding for finding in findings if finding.code != Code.UNMODELLED_GPU)
        findings = (*others, doubt(Code.UNMODELLED_GPU, engine, message, instead))
    where = prediction.gpu if card else gpu.modelled
    return replace(prediction, findings=findings, gpu=where, gpu_origin=gpu.origin, card=card)


def _line_guesses(
    prediction: Prediction, checkpoint: Checkpoint, launch: Launch
) -> Iterator[Finding]:
    """What any engine's prediction leaves open about the user's launch line."""
    if not launch.line or prediction.refuses_line:
        return
    engine, setting = prediction.engine, Code.UNMODELLED_SETTING
    overrides = Overrides(checkpoint, engine, launch)
    overriding = [OVERRIDE_FLAGS[engine]] if overrides.has_other_keys else []
    for flag in (*launch.line.unmodelled, *overriding):
        yield unmodelled_flag(engine, flag, "may change the cache or the length")
    for name in launch.skip_types:
        if name != "sliding_window":
            yield guess(setting, engine, f"which layers are skipped as {name!r}")
    if set(prediction.skip_layers) - {*launch.skip_layers, *prediction.skipped_by_type}:
        yield guess(setting, engine, "what skipping only some layers that share a cache does")
    served = launch.fixed_length or engine_limit(checkpoint, engine)
    if served > default_length(overrides.stretched, engine):
        what = "that it starts, and answers well, with a length beyond the model's context"
        yield guess(setting, engine, what)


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
