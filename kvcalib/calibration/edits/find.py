"""One pass of some calibration rows through the source model, which finds every layer's edit."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

import numpy as np

from kvcalib.cache_format import CacheDtype
from kvcalib.calibration import sampling
from kvcalib.checkpoint.biases import with_zero_biases
from kvcalib.data.positions import joined, to_the_end, with_quotes
from kvcalib.data.rows import Row, Rows
from kvcalib.errors import DataError
from kvcalib.runtime.batches import Batch
from kvcalib.runtime.forward import ForwardPass
from kvcalib.runtime.job import Job

from .balance import Sizes, balance, equalise
from .bench import Bench
from .factors import choose_factors
from .fit import EFFORT, Effort, fit
from .maps import LayerEdit
from .replay import Replayer
from .rope import Rope, probe_positions
from .rounding import ROUNDINGS
from .sink import settle_sink
from .sites import find_target
from .store import choose_stores

_CPU_TOKENS = {"--align": 6_000, "--fit": 12_000}
_HELD_BACK_EVERY = 6
_ANY_CONTEXT = 1 << 17  # for a model whose config gives none


@dataclass(frozen=True)
class Method:
    """`fitted_context` is the longest sequence that a fit must hold for. None is --align.

    `cache` is the one whose rounding the edit is for.
    """

    fitted_context: int | None = None
    cache: CacheDtype = CacheDtype.FP8_E4M3

    @property
    def flag(self) -> str:
        return "--fit" if self.fitted_context else "--align"

    @property
    def adds_biases(self) -> bool:
        """Where the model can take them. With fp8 they gain too little."""
        return bool(self.fitted_context) and not ROUNDINGS[self.cache].has_fixed_grid


@dataclass(frozen=True)
class Edits:
    """`fitted` lists the layers that kept their learned matrices.

    The folder `scratch` holds the weights that were rounded again, until they are written.
    """

    method: Method
    scratch: Path
    by_layer: dict[int, LayerEdit]
    fitted: tuple[int, ...] = ()


@dataclass(frozen=True)
class _Batches:
    """`stretched` is some of `plain` again, at far positions, and `joined` all of it end to end.

    The last two judge a fit, on rows that it has not seen.
    """

    probe: Batch
    plain: list[Batch]
    stretched: list[Batch]
    joined: list[Batch]
    unseen_near: list[Batch]
    unseen_far: list[Batch]

    @property
    def trial(self) -> list[Batch]:
        """Those that judge a layer's whole edit."""
        return [*self.unseen_near, *self.unseen_far] or [*self.plain, *self.stretched]

    def all(self) -> list[Batch]:
        rest = (self.stretched, self.joined, self.unseen_near, self.unseen_far)
        return [*self.plain, self.probe, *chain(*rest)]


def find_edits(job: Job, rows: Rows, method: Method, seed: int, scratch: Path) -> Edits:
    """A layer keeps its weights unless its edit, as it will be stored, does better than they do."""
    batches, effort = _batches(job, rows, method, seed), EFFORT[job.compute.device.type]
    job.announce("Editing Q and K", rows)
    edits, fitted = {}, []
    with _benches(job, batches, method, seed, scratch, job.checkpoint.decoder.attention) as benches:
        for bench in benches:
            edit, holds_fit = _edit_layer(bench, batches, method, effort)
            if edit.maps:
                gains = _gains_once_stored(bench, edit, batches)
                edits[bench.layer.index] = edit if gains else LayerEdit()
                fitted += [bench.layer.index] * (gains and holds_fit)
    return Edits(method, scratch, edits, tuple(fitted))


def error_left(
    job: Job, rows: Rows, method: Method, layers: Collection[int], seed: int
) -> dict[int, float]:
    """For each of `layers`, the share of the cache's squared error that a short fit leaves."""
    job = job.on(with_zero_biases(job.checkpoint)) if method.adds_biases else job
    batches, effort = _batches(job, rows, method, seed), EFFORT[job.compute.device.type]
    effort, left = replace(effort, steps=effort.steps // 2), dict.fromkeys(layers, 1.0)
    with _benches(job, batches, method, seed, Path(), layers) as benches:
        for bench in benches:
            edit, _ = _edit_layer(bench, batches, method, effort)
            before, after = bench.errors(batches.trial, [LayerEdit(), edit]).tolist()
            left[bench.layer.index] = after / before if after < before else 1.0
    return left


@contextmanager
def _benches(
    job: Job, batches: _Batches, method: Method, seed: int, scratch: Path, layers: Collection[int]
) -> Iterator[Iterator[Bench]]:
    """Each of `layers` that can be edited, while it is loaded."""
    device = job.compute.device
    stores, replayer = choose_stores(job.checkpoint, scratch, device), Replayer(device)
    # All the queries that read a shared cache would need one edit.
    layers = set(layers) - job.checkpoint.decoder.sharing_a_cache

    def each(forward: ForwardPass) -> Iterator[Bench]:
        for layer in forward.layers():
            if layer.index in layers:
                yield Bench(layer, seed, stores[layer.index], ROUNDINGS[method.cache], replayer)
            elif layer.index > max(layers, default=-1):
                return
            layer.run()

    with job.forward(batches.all(), stage="Editing Q and K") as forward:
        yield each(forward)


def _edit_layer(
    bench: Bench, batches: _Batches, method: Method, effort: Effort
) -> tuple[LayerEdit, bool]:
    """The layer's edit, and whether it holds a fit."""
    probe, edit, kept = bench.layer.at(batches.probe), LayerEdit(), None
    if not (target := find_target(probe)):
        return edit, False
    assert batches.probe.positions is not None
    still, sampled = probe.with_one_hidden_state().attention(), [*batches.plain, *batches.stretched]
    rope = Rope.measured(still, batches.probe.positions[0], target.pairs)

    def settled(edit: LayerEdit) -> LayerEdit:
        """With 4 bits, two edits compare only once neither's sink is left to luck."""
        if bench.rounding.has_fixed_grid:
            return edit
        samples = bench.samples(sampled, edit)
        return edit.then(settle_sink(target, samples, bench.rounding, bench.seed))

    if target.gains:
        edit = edit.then(equalise(target, Sizes.of(bench.rows(batches.plain, edit), rope)))
    if target.takes_any_matrix and not rope.frequencies.all():
        balanced = edit.then(balance(target, rope, bench.samples(sampled, edit), still.variant))
        edit = balanced if bench.prefers(balanced, edit, [sampled]) else edit
    edit = settled(edit)
    if (context := method.fitted_context) and target.projections:
        fits = fit(bench, edit, target, rope, [*batches.plain, *batches.joined], context, effort)
        unseen = [batches.unseen_near, batches.unseen_far]
        candidates = (settled(edit.then(*maps)) for maps in fits)
        kept = next((each for each in candidates if bench.prefers(each, edit, unseen)), None)
        edit = kept or edit
    if bench.rounding.has_fixed_grid:
        edit = edit.then(choose_factors(target, bench.samples(sampled, edit)))
    return edit, kept is not None


def _gains_once_stored(bench: Bench, edit: LayerEdit, batches: _Batches) -> bool:
    stored = bench.store.settled(edit, bench.layer, batches.plain)
    return bench.prefers(stored, LayerEdit(), [batches.trial])


def _batches(job: Job, rows: Rows, method: Method, seed: int) -> _Batches:
    context, fitted = job.checkpoint.decoder.context, method.fitted_context
    most = sampling.SAMPLE_TOKENS if job.compute.on_gpu else _CPU_TOKENS[method.flag]
    plain = list(rows.rows[: sampling.count_sample_rows(rows.rows, most)])
    near: list[Row] = []
    if fitted:
        if len(plain) < 2:
            raise DataError("--fit needs two rows: one is held back.", "Give more rows.")
        held_back = range(len(plain) - 1, 0, -_HELD_BACK_EVERY)
        near = [plain.pop(index) for index in held_back]
    far = joined(near, fitted) if fitted else []
    long = joined(plain, fitted) if fitted and job.compute.on_gpu else []
    if fitted:
        # Few queries of ordinary text look far back, so a fit would trade their recall away.
        random = np.random.default_rng(seed)
        plain, near, far, long = (
            [with_quotes(row, random) for row in some] for some in (plain, near, far, long)
        )

    # Exact edits must hold wherever the model can be served, whatever a fit covers.
    positions = probe_positions(context or _ANY_CONTEXT)
    (probe,) = job.batches([np.resize(max(plain, key=len), len(positions))], [positions])
    return _Batches(
        probe,
        job.batches(plain),
        job.batches(*sampling.stretched(plain, fitted or context, seed)),
        job.batches([row for row in long if len(row) > max(map(len, plain))]),
        job.batches(near),
        job.batches(far, [to_the_end(len(row), fitted or 0) for row in far]),
    )
