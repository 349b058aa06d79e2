"""Read tensors from a checkpoint's shards, without opening a shard again for each small read."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from kvcalib.checkpoint.contents import Checkpoint
from kvcalib.checkpoint.files import RESTORE, reading
from kvcalib.checkpoint.shards import TensorInfo
from kvcalib.errors import CheckpointError
from kvcalib.weights.matrix import TORCH_DTYPES, as_tensor

_MOST_MAPPED_BYTES = 64 << 20
_LARGE_BYTES, _UPLOAD_BYTES = 1 << 20, 16 << 20
_UPLOAD_THREADS = 8


class ShardReader:
    """Opening a shard parses its whole header, which may list every layer. But an open shard keeps
    all that was read from it mapped, so shards stay open only until that amounts to something.
    """

    def __init__(self, checkpoint: Checkpoint, device: torch.device) -> None:
        self._checkpoint, self._device = checkpoint, device
        self._open: dict[str, Any] = {}
        self._mapped_bytes = 0

    def read(self, names: Sequence[str]) -> dict[str, Tensor]:
        headers = [self._checkpoint.weights[name] for name in names]
        folder = self._checkpoint.files.fetch({str(header.origin) for header in headers})
        large = {header.name: header for header in headers if self._is_large(header)}
        small = [header for header in headers if header.name not in large]
        shards = self._opened(folder, {str(header.origin) for header in small})
        tensors = {header.name: _tensor(header, shards).to(self._device) for header in small}
        self._mapped_bytes += sum(tensor.nbytes for tensor in tensors.values())
        if self._mapped_bytes > _MOST_MAPPED_BYTES:
            self.close()
        return tensors | self._upload(folder, list(large.values())) if large else tensors

    def close(self) -> None:
        """A shard is unmapped once its tensors, and any read on another thread, are gone too."""
        self._open, self._mapped_bytes = {}, 0

    def _is_large(self, header: TensorInfo) -> bool:
        is_stored = not header.content and header.dtype in TORCH_DTYPES
        return (
            self._device.type == "cuda" and is_stored and header.end - header.start >= _LARGE_BYTES
        )

    def _upload(self, folder: Path, headers: Sequence[TensorInfo]) -> dict[str, Tensor]:
        """In pieces, by way of pinned memory. One thread fills that far slower than a GPU takes it,
        and a plain copy holds up other threads' launches."""
        stream = torch.cuda.current_stream(self._device)

        def upload(file: Path, start: int, target: Tensor) -> None:
            with torch.cuda.stream(stream), reading(file), file.open("rb") as source:
                pinned = torch.empty(len(target), dtype=torch.uint8, pin_memory=True)
                source.seek(start)
                if source.readinto(pinned.numpy().data) < len(target):
                    raise CheckpointError(f"{file} shrank while it was read.", RESTORE)
                target.copy_(pinned)

        tensors, pieces = {}, []
        for header in headers:
            data = torch.empty(header.end - header.start, dtype=torch.uint8, device=self._device)
            tensors[header.name] = data.view(TORCH_DTYPES[header.dtype]).view(header.shape)
            for number, piece in enumerate(data.split(_UPLOAD_BYTES)):
                start = header.start + number * _UPLOAD_BYTES
                pieces.append((folder / str(header.origin), start, piece))
        with ThreadPoolExecutor(_UPLOAD_THREADS) as pool:
            list(pool.map(upload, *zip(*pieces, strict=True)))
        return tensors

    def _opened(self, folder: Path, files: set[str]) -> dict[str, Any]:
        shards = self._open
        for file in files:
            if file not in shards:
                shards[file] = safe_open(folder / file, "pt")
        return shards


def _tensor(header: TensorInfo, shards: Mapping[str, Any]) -> Tensor:
    if header.content:  # it is in no file yet
        return as_tensor(header, header.content())
    tensor: Tensor = shards[str(header.origin)].get_tensor(header.name)
    return tensor
