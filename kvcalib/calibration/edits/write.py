"""Edits in a checkpoint's files: which can take one, and the check that an exact one is exact."""

import hashlib

import torch
from torch import Tensor

from kvcalib.checkpoint import filenames, names
from kvcalib.checkpoint.contents import Checkpoint, Json
from kvcalib.checkpoint.edit import with_documents, with_tensors
from kvcalib.checkpoint.record import EDITS, edit_ids
from kvcalib.data.rows import Row
from kvcalib.errors import DeviceError, UnsupportedError
from kvcalib.runtime.job import Job
from kvcalib.weights import stored_weights

from .find import Edits
from .store import Changes, choose_stores

_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_EDIT_FIRST = (
    "Edit the unquantised model, quantise the result's weights, and then calibrate that without "
    "the flag."
)
_CHECKED_TOKENS = 512
_FLOAT32_NOISE = 1e-6


def why_not_editable(checkpoint: Checkpoint) -> tuple[str, str] | None:
    """What keeps this checkpoint's Q and K from being edited, and what to do instead."""
    decoder = checkpoint.decoder
    if decoder.is_mla:
        return "it has a latent (MLA) cache", "Calibrate it without that flag."
    if decoder.fitted_context:
        return "they have been fitted already", "Start from the model that they were fitted from."
    holders = {f"{m}.{p}" for m in decoder.attention.values() for p in names.HOLD_QK}
    for name, tensor in checkpoint.weights.items():
        module, _, part = name.rpartition(".")
        if module in holders and (tensor.dtype not in _FLOATS or part.startswith("weight_")):
            return f"{module} is quantised", _EDIT_FIRST
    return None


def check_editable(checkpoint: Checkpoint, flag: str) -> None:
    if obstacle := why_not_editable(checkpoint):
        reason, fix = obstacle
        raise UnsupportedError(f"{flag} cannot edit this model's Q and K: {reason}.", fix)


def with_edits(checkpoint: Checkpoint, edits: Edits) -> tuple[Checkpoint, Json]:
    """The checkpoint, edited as its shards are streamed out, and the entry for kvcalib.json."""
    flag, context = edits.method.flag, edits.method.fitted_context
    stores, paths = choose_stores(checkpoint, edits.scratch), checkpoint.decoder.attention
    edited = {f"{paths[n]}.{p}" for n, edit in edits.by_layer.items() for p in edit.parameters}
    if not edits.by_layer or not edited <= stored_weights(checkpoint).keys():
        raise _refusal(flag, f"{flag} finds nothing to edit in {checkpoint.name}.")
    changes: Changes = {}
    for layer, edit in edits.by_layer.items():
        changes |= stores[layer].changes(edit)
    digest = hashlib.sha256(b"".join(edit.to_bytes() for edit in edits.by_layer.values()))
    entry = {"id": digest.hexdigest(), "tensors": sorted(edited)}
    fit = {"context": context, "fitted_layers": list(edits.fitted)} if context else {}
    config = checkpoint.config | {EDITS: [*edit_ids(checkpoint), entry["id"]]}
    output = with_documents(with_tensors(checkpoint, changes), {filenames.CONFIG: config})
    return output, entry | fit


def check_unchanged(job: Job, edited: Checkpoint, row: Row) -> Json:
    """Hold the edit's KL, in float32, to that of merely computing in the checkpoint's dtype."""
    try:
        change, noise = _change_and_noise(job, edited, row)
    except DeviceError:
        if not job.compute.on_gpu:
            raise
        # One short row has no batches to shrink, and float32 doubles the weights.
        change, noise = _change_and_noise(job.on(job.checkpoint, device="cpu"), edited, row)
    if not change <= noise:
        raise _refusal(
            "--align",
            f"--align would change the model by a KL of {change:.3g}, more than its own "
            f"rounding noise of {noise:.3g}. Nothing was written.",
        )
    return {"kl": change, "rounding_kl": noise}


def _change_and_noise(job: Job, edited: Checkpoint, row: Row) -> tuple[float, float]:
    source = job.checkpoint
    truth = job.on(source, "float32").within_memory(_log_probabilities, row)

    def kl(other: Job) -> float:
        actual = other.within_memory(_log_probabilities, row)
        return (truth.exp() * (truth - actual)).sum(-1).mean().item()

    noise = max(kl(job.on(source, source.decoder.dtype)), _FLOAT32_NOISE)
    return kl(job.on(edited, "float32")), noise


def _refusal(flag: str, fault: str) -> UnsupportedError:
    return UnsupportedError(fault, f"Calibrate it without {flag}.")


def _log_probabilities(job: Job, row: Row) -> Tensor:
    batches = job.batches([row[:_CHECKED_TOKENS]])
    with job.forward(batches, stage="Checking the edit", logits=True) as forward:
        forward.run()
        chunks = (logits.streams[None].float().log_softmax(-1).cpu() for logits in forward.logits())
        return torch.cat(list(chunks))
