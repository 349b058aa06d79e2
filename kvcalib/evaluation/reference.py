"""The model that --reference names, which the KL is then measured from."""

from kvcalib.checkpoint.contents import Checkpoint
from kvcalib.data.encode import Encoder
from kvcalib.data.rows import Rows
from kvcalib.errors import OptionError
from kvcalib.runtime.job import Job

_FIX = "Give --reference the model that this checkpoint was made from."


def open_reference(job: Job, reference: Checkpoint, text: Rows) -> Job:
    """The same job on the reference."""
    check_reference(job.checkpoint, job.encoder, reference, text)
    return job.on(reference)


def check_reference(
    checkpoint: Checkpoint, encoder: Encoder, reference: Checkpoint, text: Rows
) -> None:
    """A token id must mean the same to both models."""
    ours, theirs = checkpoint.decoder, reference.decoder
    if ours.vocab_size != theirs.vocab_size:
        raise OptionError(
            f"{reference.name} has another vocabulary: {theirs.vocab_size:,} tokens, where "
            f"{checkpoint.name} has {ours.vocab_size:,}.",
            _FIX,
        )
    encoders = encoder, Encoder(reference, encoder.trust_remote_code)
    if all(each.has_tokenizer for each in encoders):
        first, second = (each.tokenizer.get_vocab() for each in encoders)
        # Fine-tuning often names a few spare ids, which the original leaves without a token.
        if not (first.items() <= second.items() or second.items() <= first.items()):
            raise OptionError(
                f"{reference.name} has another vocabulary: its tokenizer gives other ids.", _FIX
            )
    if theirs.context and text.longest > theirs.context:
        raise OptionError(
            f"{reference.name} takes {theirs.context:,} tokens, and a row has {text.longest:,}.",
            f"Add `--max-length {theirs.context}`.",
        )
