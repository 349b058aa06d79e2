"""One pass of the calibration rows through the unquantised model, which yields every scale."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from kvcalib.data.rows import Rows
from kvcalib.options import Recipe
from kvcalib.runtime.attention import Attention
from kvcalib.runtime.job import Job
from kvcalib.runtime.runner import Lane, LayerDone, Trial
from kvcalib.runtime.tally import Tally, combine
from kvcalib.scales import KINDS, LayerScales

from . import sampling
from .align.choose import choose_turns
from .align.fold import Fold, Turned, find_fold
from .amax import LayerRange, amax_scales
from .search import Mantissas, search_mantissas, searched_scales
from .sensitivity import Sensitivity

# A turn can put a pair's whole length on one axis, and a gain adds as much again.
_ALIGNED_GROWTH = 2.0
_ALIGN_QUERIES = 3  # times the search's: there are far more choices to make


@dataclass(frozen=True)
class Calibration:
    ranges: list[LayerRange]
    scales: list[LayerScales]
    turned: dict[int, Turned]


@dataclass
class _Pass:
    """One rank's findings, and its samples of the layer that is loaded."""

    job: Job
    recipe: Recipe
    tally: Tally = field(default_factory=Tally)
    mantissas: dict[int, Mantissas] = field(default_factory=dict)
    turned: dict[int, Turned] = field(default_factory=dict)
    samples: list[Sensitivity] = field(default_factory=list)
    directions: Tensor | None = None
    fold: Fold | None = None

    def observe(self, attention: Attention) -> Tensor:
        self.tally.note_ranges(attention, self.recipe.granularity == "head")
        return self._go_on(attention)

    def observe_and_sample(self, attention: Attention) -> Tensor:
        self._sample(attention)
        return self.observe(attention)

    def sample(self, attention: Attention) -> Tensor:
        self._sample(attention)
        return self._go_on(attention)

    def try_folds(self, trial: Trial) -> None:
        if self.fold is None and self.observe_and_sample in trial.lane.streams.values():
            self.fold = find_fold(self.job.runner, trial)

    def finish_layer(self, layer: int) -> None:
        self.tally.check_finite(layer)
        samples, fold = self.samples, self.fold
        self.samples, self.directions, self.fold = [], None, None
        if not samples:
            return
        options = (self.recipe.granularity == "head", self.job.runner.checkpoint.decoder.is_mla)
        self.mantissas[layer] = search_mantissas(samples, *options)
        if fold is not None:
            self.turned[layer] = Turned(fold, choose_turns(samples, fold, self.mantissas[layer]))

    def _sample(self, attention: Attention) -> None:
        if self.directions is None:
            module = self.job.runner.attention_module(attention.layer)
            queries = sampling.QUERIES_PER_ROW * (_ALIGN_QUERIES if self.recipe.align else 1)
            self.directions = sampling.output_directions(
                module, attention, queries, self.recipe.seed
            )
        self.samples += sampling.sensitivities(attention, self.directions)

    def _go_on(self, attention: Attention) -> Tensor:
        if attention.layer == max(self.job.runner.checkpoint.decoder.attention):
            raise LayerDone
        return attention.unquantised()


def measure_scales(job: Job, rows: Rows, recipe: Recipe) -> Calibration:
    """The leader alone takes the sampled rows, so the scales do not depend on the ranks' number."""
    decoder = job.runner.checkpoint.decoder
    count = sampling.count_sample_rows(rows.rows) if recipe.method == "search" else 0
    sampled = rows.rows[:count]
    far, positions = sampling.stretched(sampled, decoder.context, recipe.seed)

    def work(batch_tokens: int) -> tuple[Tally, dict[int, Mantissas], dict[int, Turned]]:
        seen = _Pass(job, recipe)
        lanes = [
            Lane(sampled, {0: seen.observe_and_sample}),
            Lane(far, {0: seen.sample}, positions),
        ]
        job.runner.run(
            job.ranks.share(rows.rows[count:]),
            {0: seen.observe},
            beside=lanes if job.ranks.leads else (),
            batch_tokens=batch_tokens,
            stage="Calibrating",
            progress=job.progress,
            on_trial=seen.try_folds if recipe.align else None,
            after_layer=seen.finish_layer,
        )
        return seen.tally.on_host(), seen.mantissas, seen.turned

    # On a small model, searching a token costs about as much as running it.
    searched = sum(map(len, [*sampled, *far])) * (20 if recipe.align else 1)
    job.announce("Calibrating", rows, rows.tokens + sum(map(len, far)) + searched)
    results = job.on_every_rank(work)
    totals, (_, mantissas, turned) = combine(result[0] for result in results), results[0]
    ranges = [_range(layer, totals["amax", layer]) for layer in decoder.attention]
    scales = []
    for seen in ranges:
        floors = amax_scales(
            seen, recipe.headroom * (_ALIGNED_GROWTH if seen.layer in turned else 1)
        )
        scales.append(searched_scales(floors, mantissas[seen.layer]) if count else floors)
    return Calibration(ranges, scales, turned)


def _range(layer: int, amax: Any) -> LayerRange:
    return LayerRange(layer, dict(zip(KINDS, map(tuple, amax.tolist()), strict=True)))
