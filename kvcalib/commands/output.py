"""An output: what is planned before the model runs, and what its check then leaves in it."""

from dataclasses import dataclass, replace
from pathlib import Path

from kvcalib.checkpoint import edit, names
from kvcalib.checkpoint.contents import Checkpoint, Json
from kvcalib.checkpoint.record import alignments
from kvcalib.checkpoint.write import Destination, Draft, check_space
from kvcalib.data.sources import unnamed
from kvcalib.engines import static_check
from kvcalib.engines.judgement import predict_all
from kvcalib.engines.layout import check_placeable, launch_for
from kvcalib.errors import UnsupportedError
from kvcalib.evaluation.inputs import CheckInput
from kvcalib.findings import OBSERVE, Code
from kvcalib.options import CalibrateOptions
from kvcalib.report.card import card_section
from kvcalib.results import Result
from kvcalib.runtime.ranks import Ranks

_FIGURES = (
    "kl",
    "kl_decode",
    "kl_unscaled",
    "kl_floor",
    "kl_weights",
    "max_kl",
    "passing_max_kl",
    "perplexity",
    "reference_perplexity",
    "distinct_tokens",
    "longest_position",
)


@dataclass(frozen=True)
class Output:
    """`base` is what the output keeps of `source`, and `preview` that with made-up scales.

    `edited` are the prefixes of the tensors that an edit may change.
    `expands_latent` says that the engines cache an MLA model's expanded K and V.
    """

    source: Checkpoint
    destination: Destination
    base: Checkpoint
    preview: Checkpoint
    size: int
    edited: tuple[str, ...]
    expands_latent: bool = False


def plan_output(
    source: Checkpoint, destination: Destination, options: CalibrateOptions, ranks: Ranks
) -> Output:
    """Fail now if the engines could not be satisfied, or the output would not fit."""
    alignments(source)  # a broken record would otherwise stop the write
    base = source if destination.in_place else edit.for_new_folder(source, destination.data)
    if options.fit and options.context:
        base = edit.with_fitted_context(base, options.context)
    preview, edited = _preview(base, options), _edited_prefixes(source, options)
    expands_latent = _check_cached_alike(preview, options)
    size = ranks.from_leader(check_space, source, preview, destination, edited)
    return Output(source, destination, base, preview, size, edited, expands_latent)


def plan_again(
    output: Output, largest: Checkpoint, scratch_bytes: int, options: CalibrateOptions, ranks: Ranks
) -> Output:
    """For an edit that may change the tensors' forms, and make `base` into `largest`."""
    preview = _preview(largest, options)
    size = ranks.from_leader(
        check_space, output.source, preview, output.destination, output.edited, scratch_bytes
    )
    return replace(output, preview=preview, size=size)


def _preview(base: Checkpoint, options: CalibrateOptions) -> Checkpoint:
    per_head, edited = options.granularity == "head", options.align or options.fit
    return check_placeable(base, options.engine, per_head, options.gpu, options.cache_dtype, edited)


def _edited_prefixes(source: Checkpoint, options: CalibrateOptions) -> tuple[str, ...]:
    parts = names.EDITED if options.align or options.fit else ()
    return tuple(f"{m}.{part}." for m in source.decoder.attention.values() for part in parts)


def deliver(draft: Draft, given: CheckInput, result: Result, record: Json, how: str) -> Result:
    """Put a checked draft in its place, unless it has failed and would replace a checkpoint.

    `how` says on the model card where the scales came from.
    """
    name, failed, output = draft.destination.name, result.verdict == "FAILED", None
    if failed and draft.destination.is_occupied:
        message = f"The check failed, so nothing was written: {name} is as it was."
        fix = "To keep an output that fails, write a new folder with -o."
        files = Code.WEIGHT_FILES.finding(message, fix)
    elif failed or record["command"] == "calibrate":
        verdict, section = _to_publish(given, result, how)
        files, output = draft.put_in_place(record | {"verdict": verdict}, section), Path(name)
    else:  # `apply` measures nothing, so it has no verdict to record
        files, output = draft.put_in_place(record), Path(name)
    return replace(result, findings=(*result.findings, files), output=output)


def _to_publish(given: CheckInput, result: Result, how: str) -> tuple[Json, str]:
    """The verdict as the record and the card give it. Neither names a path or the user's data."""
    if result.subject and result.subject.data:
        result = replace(result, subject=replace(result.subject, data=unnamed(result.subject.data)))
    nameless = replace(given.checkpoint, name="MODEL")
    launches = static_check(nameless, given.options.engine, given.launch).predictions.values()
    return _verdict_json(result), card_section(result, how, launches)


def _verdict_json(result: Result) -> Json:
    """The result without its messages and commands, which may hold paths."""
    whole = result.to_json()
    engines = {
        name: {key: engine[key] for key in ("version", "gpu", "backend", "observed")}
        | {"quality": engine["quality"] and {key: engine["quality"][key] for key in _FIGURES}}
        for name, engine in whole["engines"].items()
    }
    codes = dict.fromkeys((finding.code, finding.severity) for finding in result.findings)
    return {key: whole[key] for key in ("ok", "confirmed", "doubts", "subject")} | {
        "strict": result.strict,
        "allowed": list(result.allowed),
        "findings": [{"code": code, "severity": severity} for code, severity in codes],
        "engines": engines,
    }


def _check_cached_alike(preview: Checkpoint, options: CalibrateOptions) -> bool:
    """One set of scales must suit what every engine caches. Returns whether that is expanded."""
    launch = launch_for(options.gpu, options.cache_dtype)
    judged = predict_all(preview, options.engine, launch).predictions.values()
    if options.cache.scales_itself:
        return any(prediction.expands_latent for prediction in judged)
    if not (scaled := [p for p in judged if not p.kv_cache_dtype.scales_itself]):
        first = next(iter(judged))
        raise UnsupportedError(
            f"{preview.name} needs no calibration: {first.engine} gives it the "
            f"{first.kv_cache_dtype} cache, which scales itself.",
            f"Serve it with `{first.serve_command}`. {OBSERVE}",
        )
    if len({prediction.expands_latent for prediction in scaled}) > 1:
        raise UnsupportedError(
            "One of these engines caches this model's latent, and another its expanded K and V.",
            "Write one checkpoint for each engine.",
        )
    return scaled[0].expands_latent
