"""What a prediction leaves open about a user's launch line."""

from dataclasses import replace

from kvcalib.checkpoint.contents import Checkpoint
from kvcalib.prediction import Prediction

from .launch import Launch
from .length import default_length


def with_guesses(prediction: Prediction, checkpoint: Checkpoint, launch: Launch) -> Prediction:
    assert launch.line
    guesses = [
        f"that {flag}, which is not modelled, changes neither the cache nor the length"
        for flag in launch.line.unmodelled
    ]
    unknown = (name for name in launch.line.skip_types if name != "sliding_window")
    guesses += [f"which layers are skipped as {name!r}" for name in unknown]
    if set(prediction.skip_layers) - {*launch.skip_layers, *prediction.skipped_by_type}:
        guesses.append("skipping only some of the layers that share a cache")
    if (launch.max_length or 0) > default_length(checkpoint, prediction.engine):
        guesses.append("that it starts, and answers well, with a length beyond the model's context")
    if not guesses:
        return prediction
    return replace(prediction, guesses=(*prediction.guesses, *guesses), basis="source")
