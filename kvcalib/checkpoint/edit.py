"""Edits to a checkpoint, in memory. Engines judge the result before anything is written."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from kvcalib.errors import CheckpointError

from . import filenames
from .contents import Checkpoint, Json, is_mistral_native
from .decoder import FITTED_CONTEXT
from .documents import remote_code
from .shards import TensorInfo


def with_scale_tensors(checkpoint: Checkpoint, scales: Sequence[TensorInfo]) -> Checkpoint:
    """Drop every old scale, wherever it is, and put `scales` in one added, indexed shard."""
    old = {scale.tensor.name for scale in checkpoint.scales}
    kept = {
        file: tuple(tensor for tensor in tensors if tensor.name not in old)
        for file, tensors in checkpoint.shards.items()
    }
    listed = {file: kept[file] for file in checkpoint.listed if kept[file]}
    unlisted = {f: checkpoint.shards[f] for f in kept if f not in checkpoint.listed and kept[f]}
    taken = {*listed, *unlisted, *checkpoint.other_files}
    # transformers would open the lone shard and ignore the index beside it.
    if filenames.LONE_SHARD in listed:
        renamed = _free_name("model-00001-of-00001.safetensors", taken)
        listed[renamed] = listed.pop(filenames.LONE_SHARD)
    elif filenames.LONE_SHARD in taken:
        raise CheckpointError(
            f"{checkpoint.name}/{filenames.LONE_SHARD} is not in the index, yet transformers "
            "would load it in place of the shards that are.",
            "Move it out of the folder, or write a new folder with -o.",
        )
    if scales:
        listed[_free_name(filenames.SCALE_SHARD, taken)] = tuple(scales)
    stale = filenames.SGLANG_SCALES.values()
    documents = {file: json for file, json in checkpoint.documents.items() if file not in stale}
    documents[filenames.INDEX] = _index(checkpoint, listed)
    return replace(checkpoint, documents=documents, shards=listed | unlisted)


def with_tensors(checkpoint: Checkpoint, changes: Mapping[str, TensorInfo | None]) -> Checkpoint:
    """Replace weights where they lie; None removes one. The index is renewed with the scales."""
    shards = {
        file: tuple(filter(None, (changes.get(tensor.name, tensor) for tensor in tensors)))
        for file, tensors in checkpoint.shards.items()
    }
    return replace(checkpoint, shards=shards)


def with_documents(checkpoint: Checkpoint, documents: Mapping[str, Json | None]) -> Checkpoint:
    """Add or replace JSON documents; None removes one."""
    merged = {**checkpoint.documents, **documents}
    return replace(
        checkpoint, documents={f: json for f, json in merged.items() if json is not None}
    )


def with_fitted_context(checkpoint: Checkpoint, tokens: int) -> Checkpoint:
    """Declare how far a fit holds. An earlier fit stays in the weights, so the shorter counts."""
    shortest = min(tokens, checkpoint.decoder.fitted_context or tokens)
    config = checkpoint.config | {FITTED_CONTEXT: shortest}
    return with_documents(checkpoint, {filenames.CONFIG: config})


def without_other_weights(checkpoint: Checkpoint) -> Checkpoint:
    """Leave out weights that the index does not list: an engine might prefer them to ours."""
    return replace(
        checkpoint,
        shards={file: checkpoint.shards[file] for file in checkpoint.listed},
        other_files=tuple(file for file in checkpoint.other_files if not is_mistral_native(file)),
    )


def for_new_folder(checkpoint: Checkpoint, data: Collection[Path] = ()) -> Checkpoint:
    """It may be published, so keep only files known to be the model's, and none of the `data`."""
    files, present = checkpoint.files, {filenames.CONFIG, *checkpoint.other_files}
    if files.caveat and present.isdisjoint(filenames.VOCABULARIES):
        raise CheckpointError(
            f"{checkpoint.name}'s tokenizer is missing, so no engine could serve an output. "
            f"{files.caveat}",
            f"Get the whole model, with `hf download {checkpoint.name}`, or give a folder.",
        )
    code = remote_code(files, present.intersection(filenames.AUTO_MAPS), present.__contains__)
    known, folder = {*filenames.COMPANIONS, *code}, files.fetch(()).resolve()
    own = (
        f for f in checkpoint.other_files if f in known or filenames.OTHER_COMPANIONS.fullmatch(f)
    )
    kept = tuple(file for file in own if folder / file not in data)
    return replace(without_other_weights(checkpoint), other_files=kept)


def _free_name(file: str, taken: set[str]) -> str:
    while file in taken:
        file = file.replace(".safetensors", "-new.safetensors")
    return file


def _index(checkpoint: Checkpoint, shards: Mapping[str, tuple[TensorInfo, ...]]) -> Json:
    weight_map: dict[str, str] = {}
    for file, tensors in shards.items():
        for tensor in tensors:
            if weight_map.setdefault(tensor.name, file) != file:
                raise CheckpointError(
                    f"{checkpoint.name} holds {tensor.name} twice, once in {tensor.origin}.",
                    "Move backups and stale shards out of the folder.",
                )
    old = checkpoint.documents.get(filenames.INDEX, {})
    metadata = old["metadata"] if isinstance(old.get("metadata"), dict) else {}
    size = sum(tensor.end - tensor.start for tensors in shards.values() for tensor in tensors)
    return old | {
        "metadata": metadata | {"total_size": size},
        "weight_map": dict(sorted(weight_map.items())),
    }
