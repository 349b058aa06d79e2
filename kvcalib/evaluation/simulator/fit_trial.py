"""A short fit of the few layers that the cache costs most, which stands for the whole fit."""

from dataclasses import dataclass

import numpy as np

from kvcalib.calibration.edits.find import Method, error_left
from kvcalib.data.rows import Rows
from kvcalib.evaluation.inputs import CheckInput
from kvcalib.prediction import Prediction

from .advice import rank_layers
from .cache import QuantisedCache

_LAYERS = 3
_ROWS, _RANKED_ROWS = 6, 2
_ROW_TOKENS = {True: 2048, False: 256}  # with a GPU and without


@dataclass(frozen=True)
class FitTrial:
    """`error_left` is the share of the cache's KL, in the whole model, that a fit would leave."""

    layers: tuple[int, ...]
    error_left: float


def try_fit(given: CheckInput, prediction: Prediction, context: int) -> FitTrial:
    job, method = given.job_for(prediction), Method(context, prediction.kv_cache_dtype)
    length = _ROW_TOKENS[job.compute.on_gpu]
    longest = sorted(given.text.rows, key=len, reverse=True)[:_ROWS]
    rows = Rows(tuple(row[:length] for row in longest), given.text.origin)

    few = Rows(rows.rows[:_RANKED_ROWS], rows.origin)
    ranking = rank_layers(job, QuantisedCache.of(prediction, "prefill"), few, kl=1.0)
    shares = {cost.layer: cost.estimated_kl for cost in ranking}
    shared = job.checkpoint.decoder.sharing_a_cache  # which no edit touches
    layers = [layer for layer in shares if layer not in shared][:_LAYERS]
    seed, on_leader = given.options.seed, job.ranks.from_leader
    left = on_leader(job.alone().within_memory, error_left, rows, method, layers, seed)
    # The costliest layers have most to gain, so the others are taken to gain the least of these.
    usual = max(left.values(), default=1.0)
    lefts = [1.0 if layer in shared else left.get(layer, usual) for layer in shares]
    return FitTrial(tuple(sorted(layers)), float(np.dot(lefts, list(shares.values()))))
