"""The model that --reference names, which the KL is then measured from."""

from kvcalib.checkpoint.contents import Checkpoint
from kvcalib.data.encode import Encoder
from kvcalib.data.rows import Rows
from kvcalib.errors import OptionError
from kvcalib.runtime.job import Job

_FIX = "Give --reference the model that this checkpoint was made from."


def open_reference(job: Job, reference: Checkpoint, text: Rows) -> Job:
    """The same job on the reference, if a token id means the same to both models."""
    ours, theirs = job.checkpoint.decoder, reference.decoder
    if ours.vocab_size != theirs.vocab_size:
        raise OptionError(
            f"{reference.name} has another vocabulary: {theirs.vocab_size:,} tokens, where "
            f"{job.checkpoint.name} has {ours.vocab_size:,}.",
            _FIX,
        )
    encoders = job.encoder, Encoder(reference, job.encoder.trust_remote_code)
    if all(encoder.has_tokenizer for encoder in encoders):
        first, second = (encoder.tokenizer.get_vocab() for encoder in encoders)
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
    return job.on(reference)
