"""A token's KL and loss in one Triton kernel. Imported only when a CUDA tensor arrives."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvcalib.attention.kernels.common import FUSE, NO_SCORE, Value

_LOGITS_AT_ONCE = 4096


def kl_and_loss(truth: Tensor, guess: Tensor, next_ids: Tensor) -> Tensor:
    """Of [tokens, vocab] logits, as [2, tokens]."""
    out = truth.new_empty(2, len(truth), dtype=torch.float32)
    _compare[(len(truth),)](
        truth.contiguous(), guess.contiguous(), next_ids, out,
        VOCAB=truth.shape[1], BLOCK=_LOGITS_AT_ONCE, num_warps=8, **FUSE,
    )  # fmt: skip
    return out


@triton.jit
def _load(row_ptr: Value, start: Value, VOCAB: tl.constexpr, BLOCK: tl.constexpr) -> Value:
    at = start + tl.arange(0, BLOCK)
    return tl.load(row_ptr + at, at < VOCAB, -float("inf")).to(tl.float32)


@triton.jit
def _normaliser(row_ptr: Value, VOCAB: tl.constexpr, BLOCK: tl.constexpr) -> tuple[Value, Value]:
    """The largest logit, and the log-sum-exp less that. Added up, they would lose digits."""
    top, total = tl.full([], NO_SCORE, tl.float32), tl.zeros([], tl.float32)
    for start in range(0, VOCAB, BLOCK):
        logits = _load(row_ptr, start, VOCAB, BLOCK)
        peak = tl.maximum(top, tl.max(logits, 0))
        total = total * tl.exp(top - peak) + tl.sum(tl.exp(logits - peak), 0)
        top = peak
    return top, tl.log(total)


@triton.jit
def _compare(
    truth_ptr: Value, guess_ptr: Value, next_ptr: Value, out_ptr: Value,
    VOCAB: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    truth_ptr += token * VOCAB
    guess_ptr += token * VOCAB
    truth_top, truth_rest = _normaliser(truth_ptr, VOCAB, BLOCK)
    guess_top, guess_rest = _normaliser(guess_ptr, VOCAB, BLOCK)
    kl = tl.zeros([BLOCK], tl.float32)
    for start in range(0, VOCAB, BLOCK):
        truth = _load(truth_ptr, start, VOCAB, BLOCK) - truth_top - truth_rest
        guess = _load(guess_ptr, start, VOCAB, BLOCK) - guess_top - guess_rest
        weights = tl.exp(truth)
        kl += tl.where(weights > 0, weights * (truth - guess), 0.0)
    tl.store(out_ptr + token, tl.sum(kl, 0))
    following = tl.load(guess_ptr + tl.load(next_ptr + token)).to(tl.float32)
    tl.store(out_ptr + tl.num_programs(0) + token, guess_rest - (following - guess_top))
