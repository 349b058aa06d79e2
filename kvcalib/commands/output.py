"""What `calibrate` will write, worked out before the model runs."""

from dataclasses import dataclass

from kvcalib.checkpoint import edit, projections
from kvcalib.checkpoint.contents import Checkpoint
from kvcalib.checkpoint.record import alignments
from kvcalib.checkpoint.write import Destination, bytes_to_write, check_space
from kvcalib.engines.layout import check_placeable
from kvcalib.options import CalibrateOptions
from kvcalib.runtime.ranks import Ranks


@dataclass(frozen=True)
class Output:
    """`base` is what the output keeps of `source`, and `preview` that with made-up scales."""

    source: Checkpoint
    destination: Destination
    base: Checkpoint
    preview: Checkpoint
    size: int


def plan_output(
    source: Checkpoint, destination: Destination, options: CalibrateOptions, ranks: Ranks
) -> Output:
    """Fail now if the engines could not be satisfied, or the output would not fit."""
    alignments(source)  # a broken record would otherwise stop the write
    base = source if destination.in_place else edit.without_other_weights(source)
    base = edit.with_fitted_context(base, options.context) if options.context else base
    preview = check_placeable(base, options.engine, options.granularity == "head")
    edits = options.align or options.fit
    parts = (*projections.HOLD_QK, *sum(projections.QK_NORMS, ())) if edits else ()
    edited = tuple(f"{m}.{part}." for m in source.decoder.attention.values() for part in parts)
    size = ranks.from_leader(
        bytes_to_write, source, preview, destination, options.copy_weights, edited
    )
    ranks.from_leader(check_space, size, destination)
    return Output(source, destination, base, preview, size)
