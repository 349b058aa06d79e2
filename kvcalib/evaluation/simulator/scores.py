"""How far each token's prediction under an fp8 cache is from the true one."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, fields

import torch
from torch import Tensor

from kvcalib.attention import kernel_for
from kvcalib.data.held_out import HeldOut
from kvcalib.errors import ActivationError
from kvcalib.evaluation.figures import Parts, Tokens
from kvcalib.runtime.forward import Logits

from .cache import PhaseCaches, decode_stride, is_decoded
from .probes import Sums

# The streams whose caches are not rounded: the checkpoint's own, and that of --reference.
UNQUANTISED, REFERENCE = "the checkpoint", "the reference"
AGAIN = "the checkpoint, run again"  # with its sums in another order, which gives the floor
_LOGITS_IN_CACHE = 1 << 19  # a CPU takes five times as long over larger pieces


@dataclass(frozen=True)
class StreamScores(Sums):
    """Each tensor has one entry for each token, with the rows end to end."""

    kl: Tensor  # from the reference, or without one from the checkpoint's 16-bit stream
    own_kl: Tensor  # from that stream in either case
    agrees: Tensor  # 1 where the likeliest token is the same
    loss: Tensor  # minus the log-probability of the row's next token


@dataclass(frozen=True)
class Scores(Tokens):
    """A rank fills in its own rows and leaves the others at zero, so the ranks' scores add up."""

    streams: dict[Hashable, StreamScores]

    @staticmethod
    def empty(text: HeldOut, names: Sequence[Hashable]) -> "Scores":
        shape = (len(fields(StreamScores)), text.tokens)
        return Scores(text, {n: StreamScores(*torch.zeros(shape).double()) for n in names})

    def __add__(self, other: "Scores") -> "Scores":
        return Scores(self.text, {name: s + other[name] for name, s in self.streams.items()})

    def __getitem__(self, stream: Hashable) -> StreamScores:
        return self.streams[stream]

    @property
    def truth(self) -> Hashable:
        return REFERENCE if REFERENCE in self.streams else UNQUANTISED

    def parts(self, launch: PhaseCaches) -> Parts:
        """In decode, the KL is about those tokens alone that were decode steps."""
        lengths = self.lengths[self.rows]
        decoded = is_decoded(self.offsets, lengths, decode_stride(lengths))
        counted = {"prefill": torch.ones_like(decoded), "decode": decoded}
        phases = [(self[cache].kl, counted[cache.phase]) for cache in launch.phases]
        return Parts(self, phases, self[UNQUANTISED].kl if REFERENCE in self.streams else None)

    def record(self, rows: Tensor, logits: Logits) -> None:
        """`rows` gives the row of each token in `logits`."""
        tokens = self.index_of(rows, logits.positions)
        truth, own = logits.streams[self.truth], logits.streams[UNQUANTISED]
        best, next_ids = truth.max(-1).indices, self.next_ids[tokens].to(truth.device)
        guesses = [logits.streams[name] for name in self.streams]
        kls, losses = kl_and_loss(truth, guesses, next_ids)
        own_kls = kls if own is truth else kl_and_loss(own, guesses, next_ids)[0]
        for n, (name, scores) in enumerate(self.streams.items()):
            if name in (REFERENCE, UNQUANTISED) and losses[n].isnan().any():
                raise ActivationError(
                    f"The logits of {name} hold nan, with no fp8 in use.",
                    "Check the last layer's weights. For a float16 model, try --dtype float32.",
                )
            scores.kl[tokens], scores.own_kl[tokens] = kls[n], own_kls[n]
            scores.loss[tokens] = losses[n]
            scores.agrees[tokens] = (guesses[n].max(-1).indices == best).cpu().double()


def kl_and_loss(truth: Tensor, guesses: Sequence[Tensor], next_ids: Tensor) -> Tensor:
    """From [tokens, vocab] logits to [2, guesses, tokens] on the host. A NaN spoils both."""
    if kernel_for(truth.device) == "triton":
        from . import kernel

        scores = torch.stack([kernel.kl_and_loss(truth, guess, next_ids) for guess in guesses], 1)
    else:
        tokens = max(1, _LOGITS_IN_CACHE // truth.shape[1]) if truth.is_cpu else len(truth)
        pieces = zip(*(x.split(tokens) for x in (truth, next_ids, *guesses)), strict=True)
        scores = torch.cat([_by_torch(*piece) for piece in pieces], 2)
    return scores.cpu().double()


def _by_torch(truth: Tensor, next_ids: Tensor, *guesses: Tensor) -> Tensor:
    truth = truth.float().log_softmax(-1)
    weights = truth.exp()
    ruled_out, scores = (weights == 0).nonzero(as_tuple=True), []
    for logits in guesses:
        guess = logits.float().log_softmax(-1)
        loss = -guess.gather(1, next_ids[:, None])[:, 0]
        terms = torch.sub(truth, guess, out=guess).mul_(weights)
        terms[ruled_out] = 0
        scores.append(torch.stack([terms.sum(-1), loss]))
    return torch.stack(scores, 1)
