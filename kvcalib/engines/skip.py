"""Leaving some layers' caches in 16 bits, which only vLLM can do (config/cache.py)."""

from collections.abc import Collection, Iterable
from dataclasses import replace

from kvcalib.checkpoint.decoder import Decoder
from kvcalib.errors import OptionError
from kvcalib.findings import spans
from kvcalib.prediction import Prediction

from .command import quote

FLAG = "--kv-cache-dtype-skip-layers"


def can_skip(prediction: Prediction) -> bool:
    """Whether skipping layers is sound advice for this launch."""
    return prediction.engine == "vllm" and not prediction.misreads_skipped_layers


def layers_to_skip(engine: str, decoder: Decoder, wanted: Collection[int]) -> tuple[int, ...]:
    """The layers that --skip-layer names, checked, and any that share their caches."""
    if not wanted:
        return ()
    if engine != "vllm":
        raise OptionError(f"{engine} cannot skip layers.", "Drop --skip-layer.")
    skipped = _with_shared_caches(decoder, wanted)
    if len(skipped) == len(decoder.attention):
        raise OptionError("--skip-layer leaves no fp8 cache to check.", "Skip fewer layers.")
    return skipped


def skip_flag(
    layers: Collection[int], types: Collection[str] = (), by_type: Collection[int] = ()
) -> str:
    """The end of a serve command. The flag takes every word after it, so it comes last."""
    words = [*map(quote, types), *(str(layer) for layer in layers if layer not in by_type)]
    return f" {FLAG} {' '.join(words)}" if words else ""


def skipping(prediction: Prediction, decoder: Decoder, layers: Iterable[int]) -> Prediction:
    """The same launch with more layers skipped, for a search. A user's own gets `static_check`."""
    if not can_skip(prediction):
        raise OptionError(
            f"{prediction.engine} cannot skip layers on {prediction.backend}.", "Drop --skip-layer."
        )
    skipped = _with_shared_caches(decoder, {*layers, *prediction.skip_layers})
    in_16_bits, types = set(skipped), (prediction.skip_types, prediction.skipped_by_type)
    command = prediction.serve_command.removesuffix(skip_flag(prediction.skip_layers, *types))
    return replace(
        prediction,
        layers=tuple(scales for scales in prediction.layers if scales.layer not in in_16_bits),
        skip_layers=skipped,
        serve_command=command + skip_flag(skipped, *types),
        capacity=None,
    )


def _with_shared_caches(decoder: Decoder, wanted: Collection[int]) -> tuple[int, ...]:
    if unknown := set(wanted) - set(decoder.attention):
        raise OptionError(
            f"There is no cache to skip in layer {spans(unknown)}.",
            f"Choose from {spans(decoder.attention)}.",
        )
    owner = {layer: decoder.kv_sharing.get(layer, layer) for layer in decoder.attention}
    owners = {owner[layer] for layer in wanted}
    return tuple(layer for layer in decoder.attention if owner[layer] in owners)
