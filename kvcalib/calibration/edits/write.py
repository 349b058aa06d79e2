"""Edits in a checkpoint's files: which can take one, and the check that an exact one is exact."""

import hashlib
from pathlib import Path

import torch
from torch import Tensor

from kvcalib.checkpoint import filenames, names
from kvcalib.checkpoint.contents import Checkpoint, Json
from kvcalib.checkpoint.edit import with_documents, with_tensors
from kvcalib.checkpoint.record import EDITS, INEXACT_EDIT, edit_ids, has_inexact_edit
from kvcalib.data.rows import Row
from kvcalib.errors import DeviceError, OptionError, UnsupportedError
from kvcalib.runtime.job import Job
from kvcalib.weights import stored_weights
from kvcalib.weights.ignore import with_ignored
from kvcalib.weights.matrix import FLOATS

from .find import Edits
from .store import Changes, choose_stores

_CHECKED_TOKENS = 512
_FLOAT32_NOISE = 1e-6


def has_quantised_qk(checkpoint: Checkpoint) -> bool:
    """No edit of such weights is exact, so each is measured from its source."""
    holders = {f"{m}.{p}" for m in checkpoint.decoder.attention.values() for p in names.HOLD_QK}
    return any(
        tensor.dtype not in FLOATS and name.rpartition(".")[0] in holders
        for name, tensor in checkpoint.weights.items()
    )


def why_not_editable(checkpoint: Checkpoint) -> tuple[str, str] | None:
    """What keeps this checkpoint's Q and K from being edited, and what to do instead."""
    if checkpoint.decoder.is_mla:
        return "it has a latent (MLA) cache", "Calibrate it without that flag."
    if checkpoint.decoder.fitted_context:
        return "they have been fitted already", "Start from the model that they were fitted from."
    if has_inexact_edit(checkpoint):
        return (
            "they have been edited and rounded once, and a second proof would leave out that cost",
            "Start from the checkpoint that --align was given.",
        )
    return None


def check_editable(checkpoint: Checkpoint, flag: str, in_place: bool) -> None:
    if obstacle := why_not_editable(checkpoint):
        reason, fix = obstacle
        raise UnsupportedError(f"{flag} cannot edit this model's Q and K: {reason}.", fix)
    if in_place and has_quantised_qk(checkpoint):
        raise OptionError(
            f"{flag} is not exact on quantised weights, and is proved against the source, so it "
            "keeps that source.",
            "Give another folder with -o.",
        )


def at_its_largest(checkpoint: Checkpoint) -> tuple[Checkpoint, int]:
    """Its form if every layer's projections are edited, and the bytes of scratch space needed."""
    stores = choose_stores(checkpoint, Path(), torch.device("cpu")).values()
    changes = {name: new for store in stores for name, new in store.new_forms().items()}
    return _with_changes(checkpoint, changes), sum(store.scratch_bytes for store in stores)


def with_edits(
    checkpoint: Checkpoint, edits: Edits, device: torch.device
) -> tuple[Checkpoint, Json]:
    """The checkpoint, edited as its shards are streamed out, and the entry for kvcalib.json."""
    flag, context = edits.method.flag, edits.method.fitted_context
    stores, paths = choose_stores(checkpoint, edits.scratch, device), checkpoint.decoder.attention
    edited = {f"{paths[n]}.{p}" for n, edit in edits.by_layer.items() for p in edit.parameters}
    if not edits.by_layer or not edited <= stored_weights(checkpoint).keys():
        raise _refusal(flag, f"{flag} finds nothing to edit in {checkpoint.name}.")
    changes: Changes = {}
    for layer, edit in edits.by_layer.items():
        changes |= stores[layer].changes(edit)
    digest = hashlib.sha256(b"".join(edit.to_bytes() for edit in edits.by_layer.values()))
    entry: Json = {"id": digest.hexdigest(), "tensors": sorted(edited)}
    output = _with_changes(checkpoint, changes)
    config = output.config | {EDITS: [*edit_ids(checkpoint), entry["id"]]}
    if has_quantised_qk(checkpoint):
        config[INEXACT_EDIT] = True
        entry["added_bytes"] = _size(output) - _size(checkpoint)
    fit = {"context": context, "fitted_layers": list(edits.fitted)} if context else {}
    return with_documents(output, {filenames.CONFIG: config}), entry | fit


def _with_changes(checkpoint: Checkpoint, changes: Changes) -> Checkpoint:
    unpacked = [
        new.name.removesuffix(".weight")
        for name, new in changes.items()
        if new and new.dtype != checkpoint.weights[name].dtype
    ]
    return with_tensors(with_ignored(checkpoint, unpacked), changes)


def _size(checkpoint: Checkpoint) -> int:
    return sum(tensor.end - tensor.start for tensor in checkpoint.weights.values())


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
        return (truth.exp() * (truth - actual)).sum(-1).mean().clamp(min=0).item()

    noise = max(kl(job.on(source, source.decoder.dtype)), _FLOAT32_NOISE)
    return kl(job.on(edited, "float32")), noise


def _refusal(flag: str, fault: str) -> UnsupportedError:
    return UnsupportedError(fault, f"Calibrate it without {flag}.")


def _log_probabilities(job: Job, row: Row) -> Tensor:
    batches = job.batches([row[:_CHECKED_TOKENS]])
    with job.forward(batches, stage="Checking the edit", logits=True) as forward:
        forward.run()
        return torch.cat([each.streams[None].float().log_softmax(-1) for each in forward.logits()])
