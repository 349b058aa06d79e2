"""Which layers to leave in 16 bits, when an fp8 cache in all of them costs too much."""

from collections.abc import Callable, Collection, Iterable
from itertools import accumulate
from operator import sub

import numpy as np

from kvcalib.data.rows import Rows
from kvcalib.engines.launch import skipping
from kvcalib.evaluation.figures import SPARE, Parts
from kvcalib.evaluation.inputs import CheckInput
from kvcalib.prediction import Prediction
from kvcalib.results import Advice, LayerCost, Quality
from kvcalib.runtime.attention import real_tokens
from kvcalib.runtime.job import Job

from .cache import PhaseCaches, QuantisedCache
from .streams import Streams, run_streams

_SETS_PER_PASS = 3


def advise(given: CheckInput, prediction: Prediction, quality: Quality) -> Advice | None:
    """The fewest of the costliest layers with which every KL passes; None if it takes all."""
    job, text, max_kl = given.job_for(prediction), given.simulated_text, given.options.max_kl
    decoder = job.checkpoint.decoder
    cache_kl = quality.kl - (quality.kl_weights or 0)
    ranking = rank_layers(job, QuantisedCache.of(prediction, "prefill"), text, cache_kl)

    def launch(count: int) -> Prediction:
        return skipping(prediction, decoder, [cost.layer for cost in ranking[:count]])

    measured: dict[int, Parts] = {}

    def meeting(counts: Collection[int]) -> list[int]:
        launches = {count: PhaseCaches.of(launch(count)) for count in counts}
        caches = dict.fromkeys(cache for each in launches.values() for cache in each.phases)
        scores, _ = run_streams(job, text, Streams(list(caches), given.reference_job), "Comparing")
        measured.update({count: scores.parts(each) for count, each in launches.items()})
        return [count for count in counts if measured[count].meet(max_kl)]

    # The worst part is taken to shrink in step with the whole text's KL.
    worst = quality.passing_max_kl / SPARE if quality.passing_max_kl else quality.kl
    left = accumulate((cost.estimated_kl for cost in ranking), sub, initial=quality.kl)
    enough = (count for count, kl in enumerate(left) if kl * worst <= max_kl * quality.kl)
    meets = fewest(meeting, max(1, next(enough, len(ranking))), len(ranking))
    advised = launch(meets)
    if not advised.layers:
        return None
    skipped = sorted(set(decoder.attention) - {layer.layer for layer in advised.layers})
    owners = set(decoder.attention) - set(decoder.kv_sharing)
    return Advice(
        skip_layers=tuple(skipped),
        kl=measured[meets].figures()[1],
        cache_growth=len(owners.intersection(skipped)) / len(owners),
        serve_command=advised.serve_command,
        ranking=tuple(ranking),
    )


def fewest(meeting: Callable[[Collection[int]], list[int]], guess: int, most: int) -> int:
    """The count that is enough where one less is not. Zero is not enough, and `most` is.

    `meeting` says which of some counts are. Each call is a pass through the model, so they lie
    close together near the `guess`, and ever further apart away from it.
    """
    fails, meets = 0, most
    counts: Iterable[float] = range(guess - 1, guess - 1 + _SETS_PER_PASS)
    while meets - fails > 1:
        tried = sorted({min(max(round(count), fails + 1), meets - 1) for count in counts})
        meets = min([meets, *meeting(tried)])
        fails = max([fails, *(count for count in tried if count < meets)])
        low, high = np.arcsinh([fails - guess, meets - guess])
        counts = guess + np.sinh(np.linspace(low, high, _SETS_PER_PASS + 2)[1:-1])
    return meets


def rank_layers(job: Job, cache: QuantisedCache, rows: Rows, kl: float) -> list[LayerCost]:
    """Share `kl` among the layers, costliest first, from one pass.

    Each layer is run on unquantised inputs with and without fp8. Its share follows the squared
    change in its output, relative to each token's hidden state, which the later norms see.
    """

    by_rank = job.on_every_rank(_changes, cache, rows)
    totals = {layer: sum(rank.get(layer, 0.0) for rank in by_rank) for layer in by_rank[0]}
    whole = sum(totals.values()) or 1.0
    costs = [LayerCost(s.layer, kl * totals[s.layer] / whole) for s in cache.layers]
    return sorted(costs, key=lambda cost: -cost.estimated_kl)


def _changes(job: Job, cache: QuantisedCache, rows: Rows) -> dict[int, float]:
    changes: dict[int, float] = {}
    with job.forward(job.batches(job.ranks.share(rows.rows)), stage="Ranking layers") as forward:
        for layer in forward.layers():
            changes[layer.index] = 0.0
            for step in layer.steps():
                outputs = (step.output(attend=attend) for attend in (None, cache.run))
                exact, rounded = (real_tokens(x, step.batch.lengths).float() for x in outputs)
                change = (rounded - exact).square().sum(-1) / exact.square().sum(-1)
                changes[layer.index] += change.nan_to_num(0).sum().item()
                step.advance()
    return changes
