"""Leaving some layers' caches in 16 bits, which only vLLM can do (config/cache.py, 0.35.0)."""

from collections.abc import Iterable
from dataclasses import replace

from kvcalib.checkpoint.decoder import Decoder
from kvcalib.errors import OptionError
from kvcalib.findings import spans
from kvcalib.prediction import Prediction

FLAG = "--kv-cache-dtype-skip-layers"


def can_skip(prediction: Prediction) -> bool:
    return prediction.engine == "vllm"


def skipping(prediction: Prediction, decoder: Decoder, layers: Iterable[int]) -> Prediction:
    """The same launch with these layers, and any that share their caches, left out of `layers`."""
    wanted = set(layers)
    if not can_skip(prediction):
        raise OptionError(f"{prediction.engine} cannot skip layers.", "Drop --skip-layer.")
    if unknown := wanted - set(decoder.attention):
        raise OptionError(
            f"There is no cache to skip in layer {spans(unknown)}.",
            f"Choose from {spans(decoder.attention)}.",
        )
    if prediction.loads:  # those that it skips already
        wanted |= set(decoder.attention) - {scales.layer for scales in prediction.layers}
    owners = {decoder.kv_sharing.get(layer, layer) for layer in wanted}
    skipped = [
        layer for layer in decoder.attention if decoder.kv_sharing.get(layer, layer) in owners
    ]
    command = f"{prediction.serve_command.partition(f' {FLAG} ')[0]} {FLAG}"
    return replace(
        prediction,
        layers=tuple(scales for scales in prediction.layers if scales.layer not in skipped),
        serve_command=" ".join([command, *map(str, skipped)]),
    )
