"""What to do about a measured fault. A remedy is named only where it can work and is untried."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from kvcalib.cache_format import E4M3, CacheDtype
from kvcalib.checkpoint.contents import Checkpoint
from kvcalib.checkpoint.record import (
    calibration_record,
    edit_ids,
    has_inexact_edit,
    vouched_scales,
)
from kvcalib.engines.launch import can_skip
from kvcalib.engines.lora import rules_out_edits
from kvcalib.findings import kvcalib_command
from kvcalib.prediction import Prediction
from kvcalib.results import Quality, TensorQuality
from kvcalib.scales import KINDS, LayerScales

_NO_SCALES = "This launch cannot be given scales: use one that can, or a 16-bit cache."
_COMPARE = f"{kvcalib_command('compare')} shows what each other cache loses."
_LIKE_THIS = "with --data like the text that you serve"
# A scale that leaves this much of fp8's range unused is too large for the whole layer.
_WASTED_RANGE = 64


@dataclass(frozen=True)
class Fixes:
    checkpoint: Checkpoint
    prediction: Prediction
    quality: Quality

    @property
    def takes_scales(self) -> bool:
        return self.prediction.scale_route in ("tensors", "side-file")

    @property
    def high_kl(self) -> str:
        return f"{self._other_cache} {self._accept}".strip()

    @property
    def high_weights_kl(self) -> str:
        if not self.quality.unscaled_reference:
            fix = "Quantise the weights less, or check how they were made."
        elif has_inexact_edit(self.checkpoint):
            fix = self.no_edit
        else:
            fix = "Calibrate the source with `--align` in place of `--fit`."
        return f"{fix} {self._accept}".strip()

    @property
    def no_edit(self) -> str:
        """With neither an edit nor scales to write, `calibrate` refuses."""
        if self.takes_scales and not self.prediction.kv_cache_dtype.scales_itself:
            return "Calibrate the source without an edit."
        return "Serve the source instead."

    @property
    def better_scales(self) -> str:
        if not self.takes_scales:
            return _NO_SCALES
        searched = self._recipe.get("method") == "search"
        return (
            f"Run {self._calibrate()}, {_LIKE_THIS}." if searched else f"Run {self._calibrate()}."
        )

    @property
    def clipping(self) -> str:
        """Our own scales clip only on text with larger values than calibration saw."""
        headroom = self._recipe.get("headroom")
        if not self.takes_scales or not isinstance(headroom, int | float):
            return self.better_scales
        # A searched scale lies up to an octave above what its headroom asks for.
        needed = 2 ** math.ceil(math.log2(2 * max(headroom, 1) * self._overshoot))
        return f"Run {self._calibrate(f'--headroom {needed}')}, best {_LIKE_THIS}."

    @property
    def query_overflow(self) -> str:
        if self.takes_scales and self.prediction.reads_q_scale:
            return self.better_scales
        return "This launch takes no q_scale: choose a backend that keeps Q in 16 bits."

    def underflow(self, layer: TensorQuality, scale: Sequence[float]) -> str:
        """`layer` has the figures of all heads together."""
        suits_layer = len(scale) == 1 and scale[0] * E4M3.largest < _WASTED_RANGE * layer.amax
        if not self.takes_scales or not suits_layer:
            return self.better_scales
        takes_heads = self._is_fp8 and self.prediction.engine == "vllm"
        if takes_heads and self.checkpoint.decoder.num_kv_heads > 1:
            per_head = self._calibrate("--granularity head")
            return f"One scale cannot span this layer's heads. Run {per_head}."
        return "One scale cannot span this layer's values. Use a 16-bit cache."

    def spare(self, layers: Collection[int]) -> str:
        """For layers that no scale suits."""
        skipped = sorted({*layers, *self.prediction.skip_layers})
        if self._is_fp8 and can_skip(self.prediction) and len(layers) < len(self.prediction.layers):
            verify = kvcalib_command("verify", *(f"--skip-layer {layer}" for layer in skipped))
            skip = f"To keep such layers in 16 bits, run {verify}."
        else:
            skip = self._other_cache
        return f"{self._align} {skip}".strip()

    @property
    def _align(self) -> str:
        """Where it is exact and untried. `--fit` is advised only with an estimate."""
        from kvcalib.calibration.edits.write import has_quantised_qk, why_not_editable  # with torch

        checkpoint = self.checkpoint
        if not (self._is_fp8 and self.takes_scales) or why_not_editable(checkpoint):
            return ""
        if edit_ids(checkpoint) or has_quantised_qk(checkpoint):
            return ""
        if rules_out_edits(self.prediction.command):
            return ""
        align = self._calibrate("--align")
        return f"{align} edits Q and K exactly, which is enough where RoPE turns few channels."

    @property
    def _is_fp8(self) -> bool:
        return self.prediction.kv_cache_dtype.is_fp8

    @property
    def _other_cache(self) -> str:
        return "A 16-bit cache loses nothing." if self._is_fp8 else _COMPARE

    @property
    def _accept(self) -> str:
        limit = self.quality.passing_max_kl
        return "" if limit is None else f"To accept this loss, add `--max-kl {limit:g}`."

    def _calibrate(self, *flags: str) -> str:
        return calibrate_command(self.prediction, *flags)

    @property
    def _overshoot(self) -> float:
        """The most by which a value goes beyond its scale's range."""
        ratios = [1.0]
        for layer, scales in zip(self.quality.layers, self.prediction.layers, strict=True):
            for head in layer.heads:
                ratios += [
                    seen.amax / (E4M3.largest * scale[head.head % len(scale)])
                    for kind in KINDS
                    if (seen := getattr(head, kind)) and (scale := scales.of(kind))
                ]
        return max(ratios)

    @cached_property
    def _recipe(self) -> dict[str, Any]:
        """The options that made the scales in use. Empty unless kvcalib measured them."""
        measured = vouched_scales(self.checkpoint)
        in_use = ((scales, measured.get(scales.layer)) for scales in self.prediction.layers)
        if not all(own and _same(scales, own) for scales, own in in_use):
            return {}
        recipe = (calibration_record(self.checkpoint) or {}).get("recipe")
        return recipe if isinstance(recipe, dict) else {}


def calibrate_command(prediction: Prediction, *flags: str) -> str:
    words = [*flags, *([] if prediction.engine == "vllm" else [f"--engine {prediction.engine}"])]
    if not prediction.kv_cache_dtype.is_fp8:
        words.append(f"--cache-dtype {prediction.kv_cache_dtype}")
    if prediction.kv_cache_dtype is CacheDtype.NVFP4:  # which few GPUs serve for every model
        words.append(f"--gpu {prediction.gpu}")
    return kvcalib_command("calibrate", *words)


def _same(in_use: LayerScales, measured: LayerScales) -> bool:
    """A loader may round a scale to 16 bits, and may pass over Q's."""
    pairs = ((max(in_use.of(kind)), max(measured.of(kind))) for kind in ("k", "v"))
    return all(math.isclose(*pair, rel_tol=0.01) for pair in pairs)
