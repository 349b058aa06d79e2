"""What a verdict is about."""

from datetime import UTC, datetime

from kvcalib.checkpoint.contents import Checkpoint
from kvcalib.checkpoint.record import identify, weights_fingerprint
from kvcalib.results import Subject


def subject_of(checkpoint: Checkpoint) -> Subject:
    """As a static check sees it. The measured check adds the text, the device and the dtype."""
    return Subject(
        **identify(checkpoint),
        weights_fingerprint=weights_fingerprint(checkpoint),
        context=checkpoint.decoder.context,
        date=datetime.now(UTC).isoformat(timespec="seconds"),
    )
