"""What `calibrate` will write, worked out before the model runs."""

from dataclasses import dataclass

from kvcalib.checkpoint import edit, projections
from kvcalib.checkpoint.contents import Checkpoint
from kvcalib.checkpoint.record import alignments
from kvcalib.checkpoint.write import Destination, bytes_to_write, check_space
from kvcalib.engines.fixes import OBSERVE
from kvcalib.engines.judgement import predict_all
from kvcalib.engines.layout import check_placeable, launch_for
from kvcalib.errors import UnsupportedError
from kvcalib.options import CalibrateOptions
from kvcalib.runtime.ranks import Ranks


@dataclass(frozen=True)
class Output:
    """`base` is what the output keeps of `source`, and `preview` that with made-up scales.

    `expands_latent` says that the engines cache an MLA model's expanded K and V.
    """

    source: Checkpoint
    destination: Destination
    base: Checkpoint
    preview: Checkpoint
    size: int
    expands_latent: bool = False


def plan_output(
    source: Checkpoint, destination: Destination, options: CalibrateOptions, ranks: Ranks
) -> Output:
    """Fail now if the engines could not be satisfied, or the output would not fit."""
    alignments(source)  # a broken record would otherwise stop the write
    base = source if destination.in_place else edit.without_other_weights(source)
    base = edit.with_fitted_context(base, options.context) if options.context else base
    per_head = options.granularity == "head"
    preview = check_placeable(base, options.engine, per_head, options.gpu, options.cache_dtype)
    expands_latent = _check_cached_alike(preview, options)
    edits = options.align or options.fit
    parts = (*projections.HOLD_QK, *sum(projections.QK_NORMS, ())) if edits else ()
    edited = tuple(f"{m}.{part}." for m in source.decoder.attention.values() for part in parts)
    size = ranks.from_leader(
        bytes_to_write, source, preview, destination, options.copy_weights, edited
    )
    ranks.from_leader(check_space, size, destination)
    return Output(source, destination, base, preview, size, expands_latent)


def _check_cached_alike(preview: Checkpoint, options: CalibrateOptions) -> bool:
    """One set of scales must suit what every engine caches. Returns whether that is expanded."""
    launch = launch_for(options.gpu, options.cache_dtype)
    judged = predict_all(preview, options.engine, launch).predictions.values()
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
