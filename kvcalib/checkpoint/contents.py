"""A checkpoint as a value: its JSON documents, its shards' headers and its KV scales."""

import gc
import re
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from pathlib import Path

from kvcalib.errors import CheckpointError, UnsupportedError

from . import filenames
from .decoder import Decoder, describe_decoder
from .documents import Json as Json
from .documents import read_document
from .files import Files, escaped, open_folder, reading
from .fingerprint import Fingerprint, fingerprint
from .names import ScaleName, parse_scale_name
from .other_kinds import not_a_folder, without_config
from .shards import TensorInfo, read_header, with_values

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


@dataclass(frozen=True)
class StoredScale(ScaleName):
    """A scale tensor, and the shard that holds it."""

    file: str
    tensor: TensorInfo

    @property
    def values(self) -> tuple[float, ...]:
        return self.tensor.values


@dataclass(frozen=True)
class Checkpoint:
    """What is on disk or, after an edit, what would be: engines judge both alike.

    `shards` has every readable top-level safetensors file, whether or not the index lists it.
    `other_files` names the remaining top-level files. `files` reads the source's bytes. Where a
    launch line changes the config, `saved` is the checkpoint without that change.
    """

    name: str
    files: Files
    documents: Mapping[str, Json]
    shards: Mapping[str, tuple[TensorInfo, ...]]
    other_files: tuple[str, ...]
    saved: "Checkpoint | None" = None

    @property
    def config(self) -> Json:
        return self.documents[filenames.CONFIG]

    @property
    def side_config(self) -> Json | None:
        """ModelOpt's hf_quant_config.json."""
        return self.documents.get(filenames.SIDE_CONFIG)

    @cached_property
    def listed(self) -> tuple[str, ...]:
        """The shards that make up the model: those in the index or, without one, all."""
        index = self.documents.get(filenames.INDEX)
        return tuple(sorted(set(index["weight_map"].values()) if index else self.shards))

    @cached_property
    def scales(self) -> tuple[StoredScale, ...]:
        """Every KV scale in every shard, listed or not."""
        return tuple(
            StoredScale(**vars(self.decoder.placed(name)), file=file, tensor=tensor)
            for name, file, tensor in self._scale_tensors
        )

    @cached_property
    def _scale_tensors(self) -> list[tuple[ScaleName, str, TensorInfo]]:
        return [
            (name, file, tensor)
            for file, tensors in self.shards.items()
            for tensor in tensors
            if (name := parse_scale_name(tensor.name))
        ]

    @cached_property
    def weights(self) -> dict[str, TensorInfo]:
        """Every tensor of the listed shards that is not a KV scale."""
        scales = {tensor.name for _, _, tensor in self._scale_tensors}
        tensors = (tensor for file in self.listed for tensor in self.shards[file])
        return {tensor.name: tensor for tensor in tensors if tensor.name not in scales}

    @cached_property
    def decoder(self) -> Decoder:
        return describe_decoder(self.name, self.config, self.weights)

    @cached_property
    def fingerprint(self) -> Fingerprint:
        return fingerprint(self.files, self.weights, self.decoder)


def open_checkpoint(model: str | Path, revision: str | None = None) -> Checkpoint:
    """Read configs, headers and scale tensors. No weight is read or downloaded."""
    with reading(model), gc_paused():
        return _read(locate(model, revision))


@contextmanager
def gc_paused() -> Iterator[None]:
    """Keep the garbage collector from running.

    Reading the headers of a large mixture of experts, and importing torch, each make hundreds of
    thousands of objects that all stay alive. The cycle collector would scan them again and again,
    and free nothing. The pause holds for the whole process, so it is kept to those two steps.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def locate(model: str | Path, revision: str | None, config: str = filenames.CONFIG) -> Files:
    """Take `model` as a folder if there is one of that name, else as a hub id."""
    if (shown := escaped(str(model))) != str(model):
        raise CheckpointError(
            f"The name {shown} is not UTF-8, so safetensors and tokenizers cannot open it.",
            "Rename the folder.",
        )
    path = Path(model)
    if model != "" and path.is_dir():
        if revision is not None:
            raise CheckpointError(
                f"{model} is a folder, so it has no revision {revision!r}.",
                "Drop --revision, or give a Hugging Face model id.",
            )
        return open_folder(str(model))
    if path.is_file():
        raise not_a_folder(str(model))
    if isinstance(model, Path) or not _HUB_ID.fullmatch(model):
        raise CheckpointError(
            f"There is no folder {model}.", "Give a checkpoint folder or a Hugging Face model id."
        )
    from .hub import open_repository  # the hub client is slow to import

    return open_repository(model, revision, config)


def _read(files: Files) -> Checkpoint:
    listing = files.listing()
    if filenames.CONFIG not in listing:
        raise without_config(files.name, listing)
    documents = {
        file: read_document(files, file) for file in filenames.DOCUMENTS if file in listing
    }
    present = [f for f in listing if f.endswith(".safetensors") and not is_mistral_native(f)]
    index = documents.get(filenames.INDEX)
    listed = present if index is None else _indexed_shards(files.name, index)
    if not listed:
        raise UnsupportedError(
            f"{files.name} has no model*.safetensors weights. Pickled weights (.bin, .pt) are "
            "never opened, since they can run code.",
            "Convert the model to safetensors, for example with transformers' save_pretrained.",
        )
    if misnamed := [escaped(file) for file in listed if escaped(file) != file]:
        raise CheckpointError(
            f"The name {files.name}/{misnamed[0]} is not UTF-8, so safetensors cannot open it.",
            "Rename the file.",
        )
    with ThreadPoolExecutor(8) as pool:  # on the hub, each read is a round trip
        shards = dict(zip(listed, pool.map(lambda f: _read_shard(files, f), listed), strict=True))
    for file in set(present) - set(listed):
        with suppress(CheckpointError):  # no engine opens a shard that the index omits
            shards[file] = _read_shard(files, file)
    others = tuple(file for file in listing if file not in documents and file not in shards)
    return Checkpoint(files.name, files, documents, dict(sorted(shards.items())), others)


def is_mistral_native(file: str) -> bool:
    weights = file.removesuffix(".index.json").endswith((".safetensors", ".pth"))
    return file in filenames.MISTRAL_NATIVE or (file.startswith("consolidated") and weights)


def _read_shard(files: Files, file: str) -> tuple[TensorInfo, ...]:
    tensors: list[TensorInfo] = []
    for are_scales, group in groupby(read_header(files, file), _is_scale):
        run = list(group)
        tensors += with_values(files, run) if are_scales else run
    return tuple(tensors)


def _is_scale(tensor: TensorInfo) -> bool:
    return parse_scale_name(tensor.name) is not None


def _indexed_shards(name: str, index: Json) -> list[str]:
    weight_map = index.get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise CheckpointError(f"{name}/{filenames.INDEX} has no weight_map.", "Repair the index.")
    files = set(map(str, weight_map.values()))
    for file in sorted(files):
        if not file.endswith(".safetensors") or "/" in file or not file.isprintable():
            raise CheckpointError(
                f"{name}/{filenames.INDEX} names {file!r:.200}, which is no shard of that folder.",
                "Keep every shard beside the index, and list it by its bare name.",
            )
    return sorted(files)
