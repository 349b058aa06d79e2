"""Read tensors from a checkpoint's shards, without opening a shard again for each small read."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from kvcalib.checkpoint.contents import Checkpoint
from kvcalib.checkpoint.shards import TensorInfo
from kvcalib.weights.matrix import as_tensor

_MOST_MAPPED_BYTES = 64 << 20
_UPLOAD_BYTES = 16 << 20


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
        shards = self._opened({str(header.origin) for header in headers})
        tensors = {header.name: self._upload(_tensor(header, shards)) for header in headers}
        self._mapped_bytes += sum(tensor.nbytes for tensor in tensors.values())
        if self._mapped_bytes > _MOST_MAPPED_BYTES:
            self.close()
        return tensors

    def close(self) -> None:
        """A shard is unmapped once its tensors, and any read on another thread, are gone too."""
        self._open, self._mapped_bytes = {}, 0

    def _upload(self, tensor: Tensor) -> Tensor:
        """Large ones go by way of pinned memory. A plain copy holds up other threads' launches."""
        if self._device.type != "cuda" or tensor.nbytes < _UPLOAD_BYTES:
            return tensor.to(self._device)
        out = torch.empty_like(tensor, device=self._device)
        pieces = (x.view(-1).view(torch.uint8).split(_UPLOAD_BYTES) for x in (tensor, out))
        for source, target in zip(*pieces, strict=True):
            target.copy_(source.pin_memory(), non_blocking=True)
        torch.cuda.current_stream(self._device).synchronize()
        return out

    def _opened(self, files: set[str]) -> dict[str, Any]:
        shards, folder = self._open, self._checkpoint.files.fetch(files)
        for file in files:
            if file not in shards:
                shards[file] = safe_open(folder / file, "pt")
        return shards


def _tensor(header: TensorInfo, shards: Mapping[str, Any]) -> Tensor:
    if header.content:  # it is in no file yet
        return as_tensor(header, header.content())
    tensor: Tensor = shards[str(header.origin)].get_tensor(header.name)
    return tensor
