"""Carry turns into a checkpoint's stored weights, and prove that the model is still the same."""

import hashlib
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from kvcalib.checkpoint import shards
from kvcalib.checkpoint.contents import Checkpoint, Json
from kvcalib.data.rows import Row
from kvcalib.errors import UnsupportedError
from kvcalib.runtime.attention import Attention
from kvcalib.runtime.job import Job
from kvcalib.runtime.runner import Logits

from .fold import Turned

_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_PROJECTIONS = ("q_proj", "k_proj", "qkv_proj", "c_attn", "query_key_value")
_CHECKED_TOKENS = 512
_FLOAT32_NOISE = 1e-6
_WITHOUT = "Calibrate it without --align."


def check_alignable(job: Job) -> None:
    checkpoint = job.runner.checkpoint
    if checkpoint.decoder.is_mla:
        raise UnsupportedError("--align cannot edit a model with a latent (MLA) cache.", _WITHOUT)
    prefixes = tuple(
        f"{m}.{p}." for m in checkpoint.decoder.attention.values() for p in _PROJECTIONS
    )
    for name, weight in job.runner.weights.encoded.items():
        if name.startswith(prefixes) and weight.parts != (name,):
            raise UnsupportedError(
                f"--align edits the Q and K projections, and {name} is quantised.",
                "Align the unquantised model and then quantise it, or leave out --align.",
            )


def with_turns(checkpoint: Checkpoint, turned: Mapping[int, Turned]) -> tuple[Checkpoint, Json]:
    """The edit, which happens as each shard is streamed out, and its entry for kvcalib.json."""
    edits = {
        f"{checkpoint.decoder.attention[layer]}.{site.parameter}": (turns, site.parameter)
        for layer, turns in turned.items()
        for site in turns.fold.sites
    }
    if not edits or not edits.keys() <= checkpoint.weights.keys():
        raise UnsupportedError(f"--align finds nothing to edit in {checkpoint.name}.", _WITHOUT)

    def edited(tensor: shards.TensorInfo) -> shards.TensorInfo:
        if tensor.name not in edits:
            return tensor
        return replace(tensor, transform=partial(_turn_bytes, tensor, *edits[tensor.name]))

    files = {file: tuple(map(edited, tensors)) for file, tensors in checkpoint.shards.items()}
    digest = hashlib.sha256(b"".join(t.turns.numpy().tobytes() for t in turned.values()))
    return replace(checkpoint, shards=files), {"id": digest.hexdigest(), "tensors": sorted(edits)}


def check_unchanged(job: Job, aligned: Checkpoint, row: Row) -> Json:
    """Hold the edit's KL, in float32, to that of merely computing in the checkpoint's dtype."""
    source = job.runner.checkpoint
    truth = _log_probabilities(job.on(source, "float32"), row)

    def kl(other: Job) -> float:
        return (truth.exp() * (truth - _log_probabilities(other, row))).sum(-1).mean().item()

    change = kl(job.on(aligned, "float32"))
    noise = max(kl(job.on(source, source.decoder.dtype)), _FLOAT32_NOISE)
    if not change <= noise:
        raise UnsupportedError(
            f"Aligning would change the model by a KL of {change:.3g}, more than its own rounding "
            f"noise of {noise:.3g}. Nothing was written.",
            _WITHOUT,
        )
    return {"kl": change, "rounding_kl": noise}


def _turn_bytes(tensor: shards.TensorInfo, turned: Turned, parameter: str, data: bytes) -> bytes:
    value = torch.frombuffer(bytearray(data), dtype=_FLOATS[tensor.dtype]).view(tensor.shape)
    return turned.apply(parameter, value).view(torch.uint8).numpy().tobytes()


def _log_probabilities(job: Job, row: Row) -> Tensor:
    chunks: list[Tensor] = []

    def keep(logits: Logits) -> None:
        chunks.append(logits.streams[0].float().log_softmax(-1).cpu())

    job.runner.run(
        [row[:_CHECKED_TOKENS]],
        {0: Attention.unquantised},
        batch_tokens=job.runner.compute.most_batch_tokens,
        stage="Checking the edit",
        progress=job.progress,
        on_logits=keep,
    )
    return torch.cat(chunks)
