"""The float32 reference, on any device: exact attention on the same fp8 bytes as the kernels."""

import torch
from torch import Tensor

from . import fp8
from .call import Call, Variant, check_write
from .exact import exact_attention


def write_cache(
    k: Tensor, v: Tensor | None, cache: Tensor, slots: Tensor, *, k_scale: Tensor, v_scale: Tensor
) -> None:
    k, v, v_scale = check_write(k, v, cache, slots, k_scale, v_scale)
    block_size, real = cache.shape[2], slots >= 0
    parts = [fp8.quantise(x[real], s, cache.dtype) for x, s in ((k, k_scale), (v, v_scale))]
    entries = torch.cat([part.view(torch.uint8) for part in parts], -1)
    cache.view(torch.uint8)[slots[real] // block_size, :, slots[real] % block_size] = entries


def paged_attention(
    q: Tensor,
    cache: Tensor,
    block_table: Tensor,
    cu_seqlens_q: Tensor,
    seq_lens: Tensor,
    *,
    max_query_len: int,
    max_seq_len: int,
    q_scale: Tensor | None,
    k_scale: Tensor,
    v_scale: Tensor,
    softmax_scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    chunk: int | None = None,
    latent_dim: int | None = None,
    v_head_dim: int | None = None,
) -> Tensor:
    variant = Variant.of(q, softmax_scale, window, chunk, softcap, sinks)
    call = Call(
        q, cache, block_table, cu_seqlens_q, seq_lens, max_query_len, max_seq_len,
        q_scale, k_scale, v_scale, variant, latent_dim, v_head_dim,
    )  # fmt: skip
    return attend(call)


def attend(call: Call) -> Tensor:
    q = call.q
    if call.q_scale is not None:
        stored = q if q.dtype == fp8.QUERY_DTYPE else fp8.quantise_query(q, call.q_scale)
        q = fp8.dequantise(stored, call.q_scale)
    out = call.new_output()
    if not len(q):
        return out
    sequences, positions = _locate_queries(call)
    # Sequences with the same pages, such as the steps of one decode, share one read of them.
    tables, table_of = call.block_table.unique(dim=0, return_inverse=True)
    for index in table_of[sequences].unique():
        mine = table_of[sequences] == index
        k, v = _read(call, tables[index], positions[mine])
        out[mine] = exact_attention(q[mine], k, v, positions[mine], call.variant).to(out.dtype)
    return out


def _locate_queries(call: Call) -> tuple[Tensor, Tensor]:
    """Each query's sequence, and its position there."""
    counts, lengths = call.cu_seqlens_q.diff().long(), call.seq_lens
    if call.cu_seqlens_q[0] != 0 or counts.min() < 0 or counts.sum() != len(call.q):
        raise ValueError("cu_seqlens_q must rise from 0 to the number of tokens in q")
    if (counts > lengths).any():
        raise ValueError("a sequence has more queries than its entry in seq_lens")
    if counts.max() > call.max_query_len or lengths.max() > call.max_seq_len:
        raise ValueError("a sequence exceeds max_query_len or max_seq_len")
    sequences = torch.repeat_interleave(counts)
    tokens = torch.arange(len(call.q), device=call.q.device)
    return sequences, tokens + (lengths - call.cu_seqlens_q[1:])[sequences]


def _read(call: Call, table: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    """A sequence's K and V. What no query sees is zero: an engine may have freed those pages."""
    cache, block_size = call.cache, call.cache.shape[2]
    first = int(call.variant.first_visible(positions).min())
    at = torch.arange(first, int(positions.max()) + 1, device=cache.device)
    entries = cache.view(torch.uint8)[table[at // block_size], :, at % block_size]
    entries = torch.nn.functional.pad(entries, (0, 0, 0, 0, first, 0))
    stored, latent_dim = entries.view(cache.dtype), call.latent_dim
    k = stored[..., : call.q.shape[2]]
    v = stored[..., :latent_dim] if latent_dim else stored[..., call.q.shape[2] :]
    return fp8.dequantise(k, call.k_scale), fp8.dequantise(v, call.v_scale)
