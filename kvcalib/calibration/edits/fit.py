"""Learn each head's matrix, by descent on the loss in loss.py.

RoPE's slow pairs turn nearly alike, so a large channel can be spread over several of them, for a
small change in the scores and far less rounding noise.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from kvcalib.runtime.batches import Batch
from kvcalib.runtime.precision import in_tf32

from .balance import Sizes
from .bench import Bench
from .draws import Draw, draws
from .forms import form_for
from .loss import Loss, StoredNoise, Turner
from .maps import HeadMap, LayerEdit
from .rope import Rope
from .sites import Target

_WARM_UP_STEPS = 20


@dataclass(frozen=True)
class Effort:
    """A step samples as many queries as give it `scores` attention scores."""

    steps: int
    scores: int


EFFORT = {"cuda": Effort(300, 1 << 23), "cpu": Effort(120, 1 << 20)}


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
    turner, variant = Turner.of(rope, seen[0].q.device), seen[0].variant
    rows = [row for attention in seen for row in attention.rows]
    sizes, rows = Sizes.of(rows, rope), list(map(turner.unturned, rows))
    del seen
    # Only the distance between a query and a key counts, and a window bounds that.
    context = min(context, variant.window or context, variant.chunk or context)
    form = form_for(bench, edit, target, rope, context, sizes)
    loss = Loss(bench, turner, variant, StoredNoise.of(bench, edit, target, turner, batches))
    moments = [(torch.zeros_like(x), torch.zeros_like(x)) for x in form.learned]

    def descend(rate: Tensor, *draw: Tensor) -> None:
        with torch.enable_grad():
            gradients = torch.autograd.grad(loss.of(form.change(), Draw(*draw)), form.learned)
        for learned, gradient, own in zip(form.learned, gradients, moments, strict=True):
            learned.sub_(rate * _adam_direction(gradient, *own))

    step, steps = bench.replayer.replaying(descend), effort.steps * bench.rounding.patience
    with in_tf32():
        for number, draw in enumerate(draws(bench, rows, context, steps, effort.scores)):
            pace = min(1, (number + 1) / _WARM_UP_STEPS) * (1 - number / steps)
            step(torch.tensor(pace * bench.rounding.learning_rate), *draw)
    whole = form.maps()
    for learned in form.learned:
        learned /= 2
    return [whole, form.maps()]


def _adam_direction(gradient: Tensor, mean: Tensor, mean_square: Tensor) -> Tensor:
    """A few queries have most of the error, so each head's gradient counts by direction alone."""
    by_head = gradient.nan_to_num(0, 0, 0).flatten(1)
    gradient = torch.nn.functional.normalize(by_head, eps=1e-30).view_as(gradient)
    return mean.lerp_(gradient, 0.1) / (mean_square.lerp_(gradient.square(), 0.02).sqrt() + 1e-8)
