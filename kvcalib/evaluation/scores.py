"""How far each token's prediction under an fp8 cache is from the true one."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, fields
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from kvcalib.attention import kernel_for
from kvcalib.data.held_out import HeldOut
from kvcalib.errors import ActivationError
from kvcalib.results import Limits
from kvcalib.runtime.forward import Logits

from .cache import QuantisedCache, is_decoded
from .sums import Sums

# The streams whose caches are not rounded: the checkpoint's own, and that of --reference.
UNQUANTISED, REFERENCE = "the checkpoint", "the reference"
_MOST_PERPLEXITY = 1000.0


@dataclass(frozen=True)
class StreamScores(Sums):
    """Each tensor has one entry for each token, with the rows end to end."""

    kl: Tensor  # from the reference, or without one from the checkpoint's 16-bit stream
    own_kl: Tensor  # from that stream in either case
    agrees: Tensor  # 1 where the likeliest token is the same
    loss: Tensor  # minus the log-probability of the row's next token


@dataclass(frozen=True)
class Scores:
    """A rank fills in its own rows and leaves the others at zero, so the ranks' scores add up."""

    text: HeldOut
    streams: dict[Hashable, StreamScores]

    @staticmethod
    def empty(text: HeldOut, caches: Sequence[QuantisedCache], with_reference: bool) -> "Scores":
        names = [*[REFERENCE] * with_reference, UNQUANTISED, *caches]
        shape = (len(fields(StreamScores)), text.tokens)
        return Scores(text, {n: StreamScores(*torch.zeros(shape).double()) for n in names})

    def __add__(self, other: "Scores") -> "Scores":
        return Scores(self.text, {name: s + other[name] for name, s in self.streams.items()})

    def __getitem__(self, stream: Hashable) -> StreamScores:
        return self.streams[stream]

    @property
    def truth(self) -> Hashable:
        return REFERENCE if REFERENCE in self.streams else UNQUANTISED

    @cached_property
    def lengths(self) -> Tensor:
        return torch.tensor([len(row) for row in self.text.rows])

    @cached_property
    def rows(self) -> Tensor:
        return torch.repeat_interleave(self.lengths)

    @cached_property
    def offsets(self) -> Tensor:
        """Each token's place in its row."""
        return torch.arange(len(self.rows)) - self._starts[self.rows]

    @cached_property
    def positions(self) -> Tensor:
        """And where the model is told that it stands."""
        return torch.from_numpy(np.concatenate(self.text.places)).long()

    @cached_property
    def next_ids(self) -> Tensor:
        """Those of tokens that are not `followed` mean nothing."""
        return torch.from_numpy(np.concatenate(self.text.rows)).long().roll(-1)

    @cached_property
    def followed(self) -> Tensor:
        """The tokens whose next one tells a perplexity: not a row's last, nor one after a jump."""
        return (self.offsets < self.lengths[self.rows] - 1) & (self.offsets == self.positions)

    @cached_property
    def _starts(self) -> Tensor:
        return self.lengths.cumsum(0) - self.lengths

    def index_of(self, rows: Tensor, offsets: Tensor) -> Tensor:
        return self._starts[rows] + offsets

    def max_perplexity(self) -> float:
        """Any language model beats guessing each token by how often it comes in the text.

        In a short text, most tokens come once and that guess is far too good.
        """
        ids = self.next_ids[self.followed]
        if not len(ids) or self.text.distinct_tokens < Limits.distinct_tokens:
            return _MOST_PERPLEXITY
        shares = ids.unique(return_counts=True)[1] / len(ids)
        return min(_MOST_PERPLEXITY, 2 * float(torch.special.entr(shares).sum().exp()))

    def counted(self, cache: QuantisedCache) -> Tensor:
        """Which tokens this stream's KL is about: in decode, only those that were decode steps."""
        decoded = is_decoded(self.offsets, self.lengths[self.rows])
        return decoded if cache.phase == "decode" else torch.ones_like(decoded)

    def record(self, rows: Tensor, logits: Logits) -> None:
        """`rows` gives the row of each token in `logits`."""
        tokens = self.index_of(rows, logits.positions)
        truth, own = logits.streams[self.truth], logits.streams[UNQUANTISED]
        best, next_ids = truth.argmax(-1), self.next_ids[tokens].to(truth.device)
        for name, scores in self.streams.items():
            guess = logits.streams[name]
            kl, loss = kl_and_loss(truth, guess, next_ids)
            if name in (REFERENCE, UNQUANTISED) and loss.isnan().any():
                raise ActivationError(
                    f"The logits of {name} hold nan, with no fp8 in use.",
                    "Check the last layer's weights. For a float16 model, try --dtype float32.",
                )
            scores.kl[tokens], scores.loss[tokens] = kl, loss
            scores.own_kl[tokens] = kl if own is truth else kl_and_loss(own, guess, next_ids)[0]
            scores.agrees[tokens] = (guess.argmax(-1) == best).cpu().double()


def mean(values: Tensor) -> float:
    """Zero for no tokens."""
    return float(values.sum()) / max(len(values), 1)


def kl_and_loss(truth: Tensor, guess: Tensor, next_ids: Tensor) -> Tensor:
    """From [tokens, vocab] logits to [2, tokens] on the host. A NaN in `guess` spoils both."""
    if kernel_for(truth.device) == "triton":
        from . import kernel

        return kernel.kl_and_loss(truth, guess, next_ids).cpu().double()
    truth, guess = (logits.float().log_softmax(-1) for logits in (truth, guess))
    weights = truth.exp()
    kl = torch.where(weights > 0, weights * (truth - guess), 0).sum(-1)
    return torch.stack([kl, -guess.gather(1, next_ids[:, None])[:, 0]]).cpu().double()
