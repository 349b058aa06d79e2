"""A cheap digest that tells one model's weights from another's.

It covers every weight's name, dtype and shape, and a sample of the bytes. The sample depends on
the tensors alone, so sharding and file names make no difference. It guards against mistakes, not
against forgery: an edit that misses every sampled byte is not seen.

Records hold these digests. Any change to what is hashed voids every record already written.
"""

import hashlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial

from .decoder import Decoder
from .files import Files
from .names import starts_with_any
from .projections import FUSED_BY_HEAD, FUSED_QKV
from .shards import TensorInfo

SAMPLE_BYTES = 16 * 2**10
# On the hub, each sample is one request. 512 reach Q, K, V and O in each of 128 layers.
ATTENTION_SAMPLES = 512
SPREAD_SAMPLES = 32
_GOLDEN_RATIO = 0.6180339887

# A tensor, and where its sample lies: 0 is at its start, and 1 at its end.
Sample = tuple[TensorInfo, float]


def fingerprint(files: Files, weights: Mapping[str, TensorInfo], decoder: Decoder) -> str:
    names = sorted(weights)
    describe = cache(lambda dtype, shape: f"{dtype} {shape}")  # few differ, even among 90,000
    forms = [describe(tensor.dtype, tensor.shape) for tensor in map(weights.__getitem__, names)]
    digest = hashlib.sha256("\n".join(names + forms).encode())
    samples = _attention_samples(weights, decoder) + _spread_samples(weights, names)
    with ThreadPoolExecutor(32) as pool:
        each = pool.map if files.revision else map  # threads repay their cost only on the hub
        for data in each(partial(_read, files), samples):
            digest.update(data)
    return digest.hexdigest()


def _attention_samples(weights: Mapping[str, TensorInfo], decoder: Decoder) -> list[Sample]:
    """The largest first, so that the limit cuts off norms and weight scales, not projections."""
    modules = [f"{module}." for module in decoder.attention.values()]
    # Looking for the last part, such as self_attn, first rules out the experts quickly.
    last_parts = {module.split(".")[-2] for module in modules}
    candidates = {name for part in last_parts for name in weights if part in name}
    tensors = [weights[name] for name in filter(starts_with_any(modules), candidates)]
    tensors.sort(key=lambda tensor: (tensor.start - tensor.end, tensor.name))
    samples = [(tensor, place) for tensor in tensors for place in _places(tensor, decoder)]
    return samples[:ATTENTION_SAMPLES]


def _spread_samples(weights: Mapping[str, TensorInfo], names: list[str]) -> list[Sample]:
    """From all over the model. Even steps could land on the same part of every layer."""
    if len(names) > SPREAD_SAMPLES:
        names = [names[int(n * _GOLDEN_RATIO % 1 * len(names))] for n in range(SPREAD_SAMPLES)]
    return [(weights[name], 0.5) for name in names]


def _places(tensor: TensorInfo, decoder: Decoder) -> tuple[float, ...]:
    """The middle or, where one matrix holds all three, a place in each of Q, K and V."""
    projection = tensor.name.split(".")[-2]
    if projection not in FUSED_QKV or tensor.end - tensor.start <= SAMPLE_BYTES:
        return (0.5,)
    heads, kv_heads = decoder.num_heads, decoder.num_kv_heads
    before_k = heads // kv_heads if projection in FUSED_BY_HEAD else heads
    return (0.0, (before_k + 0.5) / (heads + 2 * kv_heads), 1.0)


def _read(files: Files, sample: Sample) -> bytes:
    tensor, place = sample
    assert tensor.origin is not None
    size = tensor.end - tensor.start
    length = min(size, SAMPLE_BYTES)
    offset = min(max(int(place * size) - length // 2, 0), size - length)
    return files.read(tensor.origin, tensor.start + offset, length)
