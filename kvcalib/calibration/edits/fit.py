"""Learn each head's matrix, by descent on the loss in loss.py.

RoPE's slow pairs turn nearly alike, so a large channel can be spread over several of them, for a
small change in the scores and far less rounding noise. Each step makes up new positions for its
row, so that the matrices hold over the whole context.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from kvcalib.calibration.sampling import rows_of
from kvcalib.data.positions import with_jumps
from kvcalib.runtime.batches import Batch

from .balance import Sizes
from .bench import Bench
from .forms import Form, form_for
from .loss import Draw, Loss, StoredNoise, Turner
from .maps import HeadMap, LayerEdit
from .rope import Rope
from .sites import Target

_WARM_UP_STEPS = 20
_SHARE_WITH_JUMPS = 0.7


@dataclass(frozen=True)
class Effort:
    """A step samples as many queries as give it `scores` attention scores."""

    steps: int
    scores: int


EFFORT = {"cuda": Effort(240, 1 << 24), "cpu": Effort(120, 1 << 20)}


def fit(
    bench: Bench,
    edit: LayerEdit,
    target: Target,
    rope: Rope,
    batches: Sequence[Batch],
    context: int,
    effort: Effort,
) -> list[list[HeadMap]]:
    """What to add to `edit`: the fit, and one of half its strength. `batches` have no jumps."""
    seen = bench.attention(batches, edit)
    device, variant, random = seen[0].q.device, seen[0].variant, np.random.default_rng(bench.seed)
    turner = Turner(rope.by_channel.float().to(device), rope.quarter_turn.to(device))
    rows = [turner.unturned(row) for attention in seen for row in rows_of(attention)]
    del seen
    lengths = np.array([len(row.k) for row in rows])
    # Only the distance between a query and a key counts, and a window bounds that.
    context = min(context, variant.window or context, variant.chunk or context)
    form = form_for(bench, edit, target, rope, context, Sizes.of(rows, rope))
    stored = StoredNoise.of(bench, edit, target, turner, batches)
    loss = Loss(bench, turner, variant, stored, torch.Generator(device).manual_seed(bench.seed))

    optimiser = torch.optim.Adam(form.learned, betas=(0.9, 0.98), fused=True)
    for step, index in enumerate(random.choice(len(rows), effort.steps, p=lengths / lengths.sum())):
        row, length = rows[index], int(lengths[index])
        reach = context if random.random() < _SHARE_WITH_JUMPS else length
        queries = min(length, max(16, effort.scores // (length * row.q.shape[1])))
        draw = Draw.of(with_jumps(length, reach, random), queries, random, device)
        with torch.enable_grad():
            loss.of(form.change(), row, draw).backward()
        pace = min(1, (step + 1) / _WARM_UP_STEPS) * (1 - step / effort.steps)
        _descend(optimiser, form, pace * bench.rounding.learning_rate)
    whole = form.maps()
    for tensor in form.learned:
        tensor.data /= 2
    return [whole, form.maps()]


def _descend(optimiser: torch.optim.Adam, form: Form, rate: float) -> None:
    """A few queries have most of the error, so each head's gradient counts by direction alone."""
    for tensor in form.learned:
        assert tensor.grad is not None
        by_head = tensor.grad.nan_to_num(0, 0, 0).flatten(1)
        tensor.grad = torch.nn.functional.normalize(by_head, eps=1e-30).view_as(tensor)
    optimiser.param_groups[0]["lr"] = rate
    optimiser.step()
    optimiser.zero_grad()
