"""The options of `--align` and `--fit`, checked before the model runs."""

from kvcalib.checkpoint.contents import Checkpoint
from kvcalib.errors import OptionError
from kvcalib.options import DEFAULT_LENGTH, CalibrateOptions


def with_context(options: CalibrateOptions, source: Checkpoint) -> CalibrateOptions:
    """Under --fit, `context` is then a number, and no row is longer."""
    if (options.align or options.fit) and options.method != "search":
        flag = "--fit" if options.fit else "--align"
        raise OptionError(f"{flag} builds on the search.", "Use --method search.")
    if not options.fit:
        if options.context:
            raise OptionError("--context says how far a fit must hold.", "Add --fit, or drop it.")
        return options
    if options.in_place:
        raise OptionError(
            "--fit changes the model, and is proved against the source, so it keeps that source.",
            "Give another folder with -o.",
        )
    whole = source.decoder.context
    if not (context := options.context or whole):
        raise OptionError(f"{source.name}'s config gives no context.", "Give one with --context.")
    if whole and context > whole:
        raise OptionError(
            f"--context {context:,} is beyond the model's context of {whole:,} tokens.",
            "Lower it, or leave it out.",
        )
    if options.max_length and options.max_length > context:
        raise OptionError(
            f"--max-length {options.max_length:,} is beyond the {context:,} tokens to be fitted.",
            "Lower it, or leave it out.",
        )
    shorter = context if context < min(DEFAULT_LENGTH, whole or DEFAULT_LENGTH) else None
    return options.model_copy(
        update={"context": context, "max_length": options.max_length or shorter}
    )
