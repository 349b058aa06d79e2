"""A cheap digest that tells one model's weights from another's.

It covers every weight's name, dtype and shape, and a sample of the bytes. The sample depends on
the tensors alone, so sharding and file names make no difference. It guards against mistakes, not
against forgery: an edit that misses every sampled byte is not seen.

Records hold these digests, so what is hashed can only be added to, as a further digest.
"""

import hashlib
import re
import zlib
from collections import defaultdict
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from itertools import chain, islice, zip_longest
from typing import NamedTuple

from .decoder import Decoder
from .files import Files
from .names import FUSED_BY_HEAD, FUSED_QKV, starts_with_any
from .shards import TensorInfo

SAMPLE_BYTES = 16 * 2**10
# On the hub, each sample is one request. 512 reach Q, K, V and O in each of 128 layers.
ATTENTION_SAMPLES = 512
SPREAD_SAMPLES = 32
OTHER_SAMPLES = 512
_GOLDEN_RATIO = 0.6180339887

# A tensor, and where its sample lies: 0 is at its start, and 1 at its end.
Sample = tuple[TensorInfo, float]


class Fingerprint(NamedTuple):
    """Records of release 0.1.0 hold `narrow`, which stops before the samples of every kind."""

    whole: str
    narrow: str


def fingerprint(files: Files, weights: Mapping[str, TensorInfo], decoder: Decoder) -> Fingerprint:
    names = sorted(weights)
    describe = cache(lambda dtype, shape: f"{dtype} {shape}")  # few differ, even among 90,000
    forms = [describe(tensor.dtype, tensor.shape) for tensor in map(weights.__getitem__, names)]
    digest = hashlib.sha256("\n".join(names + forms).encode())
    samples = _attention_samples(weights, decoder) + _spread_samples(weights, names)
    digest.update(b"".join(_read_all(files, samples)))
    narrow, sampled = digest.hexdigest(), {tensor.name for tensor, _ in samples}
    rest = [name for name in names if name not in sampled]
    digest.update(b"".join(_read_all(files, _samples_of_every_kind(weights, rest))))
    return Fingerprint(digest.hexdigest(), narrow)


def attention_bytes(
    files: Files, weights: Mapping[str, TensorInfo], decoder: Decoder
) -> dict[tuple[int, str, float], bytes]:
    """Samples by layer, name within the attention module, and place. Prefixes may then differ."""
    samples = _attention_samples(weights, decoder)
    return {
        (layer, tensor.name.removeprefix(f"{module}."), place): data
        for (tensor, place), data in zip(samples, _read_all(files, samples), strict=True)
        for layer, module in decoder.attention.items()
        if tensor.name.startswith(f"{module}.")
    }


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


def _samples_of_every_kind(weights: Mapping[str, TensorInfo], names: list[str]) -> list[Sample]:
    """A kind is a name less its layer's and expert's numbers. They take turns, each shuffled."""
    kinds, labels = defaultdict(list), re.sub(r"\.\d+(?=\.)", "", "\n".join(names)).split("\n")
    for kind, name in zip(labels, names, strict=False):
        kinds[kind].append(name)
    shuffled = (sorted(kind, key=lambda name: zlib.crc32(name.encode())) for kind in kinds.values())
    turns = filter(None, chain.from_iterable(zip_longest(*shuffled)))
    return [(weights[name], 0.5) for name in islice(turns, OTHER_SAMPLES)]


def _places(tensor: TensorInfo, decoder: Decoder) -> tuple[float, ...]:
    """The middle or, where one matrix holds all three, a place in each of Q, K and V."""
    projection = tensor.name.split(".")[-2]
    if projection not in FUSED_QKV or tensor.end - tensor.start <= SAMPLE_BYTES:
        return (0.5,)
    heads, kv_heads = decoder.num_heads, decoder.stated_kv_heads
    before_k = heads // kv_heads if projection in FUSED_BY_HEAD else heads
    return (0.0, (before_k + 0.5) / (heads + 2 * kv_heads), 1.0)


def _read_all(files: Files, samples: list[Sample]) -> list[bytes]:
    with ThreadPoolExecutor(32) as pool:
        each = pool.map if files.revision else map  # threads repay their cost only on the hub
        return list(each(partial(_read, files), samples))


def _read(files: Files, sample: Sample) -> bytes:
    tensor, place = sample
    if tensor.content:  # an edit that is not yet written
        return b""
    assert tensor.origin is not None
    size = tensor.end - tensor.start
    length = min(size, SAMPLE_BYTES)
    offset = min(max(int(place * size) - length // 2, 0), size - length)
    return files.read(tensor.origin, tensor.start + offset, length)
