"""`--align`: edit the Q and K weights so that the same function rounds better to fp8.

Read a rotary pair of channels as one complex number. Multiplying K's by a factor c, and Q's by
1 / conj(c), commutes with RoPE and leaves every attention score as it was. It does move large,
nearly constant channels onto finer parts of the fp8 grid. A factor is a gain and an angle.
"""

from functools import partial

from kvcalib.calibration.edit import ChooseEdit, EditMethod
from kvcalib.checkpoint.decoder import Decoder
from kvcalib.runtime.forward import LayerStep

from .choose import choose_factors
from .sites import find_target


def _prepare(decoder: Decoder, step: LayerStep) -> ChooseEdit | None:
    """Layers that share a cache are left alone: all their queries would need one edit."""
    if step.layer.index in (*decoder.kv_sharing, *decoder.kv_sharing.values()):
        return None
    return partial(choose_factors, find_target(step))


# It has far more choices to make than the search, so it samples more queries.
ALIGN = EditMethod("--align", _prepare, queries=3, cost=20)
