"""Edits of the Q and K weights: how one is found, written and proved harmless."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from kvcalib.checkpoint import projections
from kvcalib.checkpoint.contents import Checkpoint, Json
from kvcalib.checkpoint.decoder import Decoder
from kvcalib.checkpoint.shards import TensorInfo
from kvcalib.data.rows import Row
from kvcalib.errors import UnsupportedError
from kvcalib.runtime.forward import LayerStep
from kvcalib.runtime.job import Job

from .search import Mantissas
from .sensitivity import Sensitivity

_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_EDIT_FIRST = (
    "Edit the unquantised model, quantise the result's weights, and then calibrate that without "
    "the flag."
)
_CHECKED_TOKENS = 512
_FLOAT32_NOISE = 1e-6


class LayerEdit(Protocol):
    """New values for some parameters of one attention module."""

    @property
    def parameters(self) -> Sequence[str]:
        """Their names inside the module, such as `k_proj.weight`."""

    @property
    def growth(self) -> float:
        """The most by which it can enlarge Q or K. The scales leave that much more room."""

    def apply(self, parameter: str, value: Tensor) -> Tensor: ...

    def to_bytes(self) -> bytes:
        """What tells it from any other edit."""


ChooseEdit = Callable[[Sequence[Sensitivity], Mantissas], LayerEdit]


@dataclass(frozen=True)
class EditMethod:
    """A way of finding edits, which `flag` turns on.

    `prepare` tries the loaded layer on its first sampled batch. It returns None if that layer
    takes no edit, and otherwise the function that chooses one from all the layer's samples.
    `queries` and `cost` are multiples of the search's sampled queries and of its time.
    """

    flag: str
    prepare: Callable[[Decoder, LayerStep], ChooseEdit | None]
    queries: int
    cost: int

    def refusal(self, fault: str) -> UnsupportedError:
        return UnsupportedError(fault, f"Calibrate it without {self.flag}.")


def why_not_editable(checkpoint: Checkpoint) -> tuple[str, str] | None:
    """What keeps this checkpoint's Q and K from being edited, and what to do instead."""
    decoder = checkpoint.decoder
    if decoder.is_mla:
        return "it has a latent (MLA) cache", "Calibrate it without that flag."
    holders = {f"{m}.{p}" for m in decoder.attention.values() for p in projections.HOLD_QK}
    for name, tensor in checkpoint.weights.items():
        module, _, part = name.rpartition(".")
        if module in holders and (tensor.dtype not in _FLOATS or part.startswith("weight_")):
            return f"{module} is quantised", _EDIT_FIRST
    return None


def check_editable(checkpoint: Checkpoint, method: EditMethod) -> None:
    if obstacle := why_not_editable(checkpoint):
        reason, fix = obstacle
        raise UnsupportedError(f"{method.flag} cannot edit this model's Q and K: {reason}.", fix)


def with_edits(
    checkpoint: Checkpoint, edits: Mapping[int, LayerEdit], method: EditMethod
) -> tuple[Checkpoint, Json]:
    """The checkpoint, edited as its shards are streamed out, and the entry for kvcalib.json."""
    by_name = {
        f"{checkpoint.decoder.attention[layer]}.{parameter}": (edit, parameter)
        for layer, edit in edits.items()
        for parameter in edit.parameters
    }
    if not by_name or not by_name.keys() <= checkpoint.weights.keys():
        raise method.refusal(f"{method.flag} finds nothing to edit in {checkpoint.name}.")

    def edited(tensor: TensorInfo) -> TensorInfo:
        if tensor.name not in by_name:
            return tensor
        return replace(tensor, transform=partial(_edit_bytes, tensor, *by_name[tensor.name]))

    shards = {file: tuple(map(edited, tensors)) for file, tensors in checkpoint.shards.items()}
    digest = hashlib.sha256(b"".join(edit.to_bytes() for edit in edits.values())).hexdigest()
    return replace(checkpoint, shards=shards), {"id": digest, "tensors": sorted(by_name)}


def check_unchanged(job: Job, edited: Checkpoint, row: Row, method: EditMethod) -> Json:
    """Hold the edit's KL, in float32, to that of merely computing in the checkpoint's dtype."""
    source = job.checkpoint
    truth = job.on(source, "float32").within_memory(_log_probabilities, row)

    def kl(other: Job) -> float:
        actual = other.within_memory(_log_probabilities, row)
        return (truth.exp() * (truth - actual)).sum(-1).mean().item()

    change = kl(job.on(edited, "float32"))
    noise = max(kl(job.on(source, source.decoder.dtype)), _FLOAT32_NOISE)
    if not change <= noise:
        raise method.refusal(
            f"{method.flag} would change the model by a KL of {change:.3g}, more than its own "
            f"rounding noise of {noise:.3g}. Nothing was written."
        )
    return {"kl": change, "rounding_kl": noise}


def _edit_bytes(tensor: TensorInfo, edit: LayerEdit, parameter: str, data: bytes) -> bytes:
    value = torch.frombuffer(bytearray(data), dtype=_FLOATS[tensor.dtype]).view(tensor.shape)
    return edit.apply(parameter, value).view(torch.uint8).numpy().tobytes()


def _log_probabilities(job: Job, row: Row) -> Tensor:
    batches = job.batches([row[:_CHECKED_TOKENS]])
    with job.forward(batches, stage="Checking the edit", logits=True) as forward:
        forward.run()
        chunks = (logits.streams[None].float().log_softmax(-1).cpu() for logits in forward.logits())
        return torch.cat(list(chunks))
