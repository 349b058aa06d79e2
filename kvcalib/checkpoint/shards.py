"""The safetensors container, at the level of byte ranges.

The safetensors library maps whole local files. Byte ranges let a check read three numbers out of
a remote 5 GB shard, and let a shard lose its old scales without its weights entering memory.
"""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO

import ml_dtypes
import numpy as np

from ..errors import CheckpointError
from .files import Files

MAX_HEADER_BYTES = 100_000_000  # the safetensors library's own limit
_CHUNK_BYTES = 64 << 20
_NUMBERS: dict[str, Any] = {
    "F64": np.float64,
    "F32": np.float32,
    "F16": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "I64": np.int64,
    "I32": np.int32,
    "I8": np.int8,
    "U8": np.uint8,
}


@dataclass(frozen=True)
class Tensor:
    """A tensor that is not loaded. `values` is filled for KV scales only.

    `origin` is the source file whose bytes `start` to `end` hold it, or None for a new scale.
    A `transform` edits those bytes on their way out, and keeps their length.
    """

    name: str
    dtype: str
    shape: tuple[int, ...]
    origin: str | None = None
    start: int = 0
    end: int = 0
    values: tuple[float, ...] = ()
    transform: Callable[[bytes], bytes] | None = None


def new_scale(name: str, values: Sequence[float]) -> Tensor:
    """A float32 scale: shape [1], or [heads, 1, 1] as compressed-tensors writes them."""
    rounded = tuple(np.array(values, np.float32).tolist())
    shape = (1,) if len(rounded) == 1 else (len(rounded), 1, 1)
    return Tensor(name, "F32", shape, None, 0, 4 * len(rounded), rounded)


def read_header(files: Files, file: str) -> tuple[Tensor, ...]:
    """List a shard's tensors in file order, having checked that the file holds them all."""

    def broken(fault: str, fix: str = "Download or copy the file again.") -> CheckpointError:
        return CheckpointError(f"{files.name}/{file} {fault}.", fix)

    size = files.size(file)
    magic = files.read(file, 0, 8)
    if magic == b"version ":
        raise broken("is a Git LFS pointer, not the weights", "Run `git lfs pull` in that folder.")
    length = int.from_bytes(magic, "little")
    if length > MAX_HEADER_BYTES:
        raise broken(f"is not a safetensors file: it claims a header of {length:,} bytes")
    if 8 + length > size:
        raise broken("is truncated inside its header")
    try:
        header = json.loads(files.read(file, 8, length))
        header.pop("__metadata__", None)
        tensors = [_entry(name, entry, file, 8 + length) for name, entry in header.items()]
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise broken(f"has a malformed header ({error})") from error
    tensors.sort(key=lambda tensor: (tensor.start, tensor.end))
    position = 8 + length
    for tensor in tensors:
        if tensor.start != position or tensor.end < tensor.start:
            raise broken(f"has a gap or an overlap at {tensor.name}")
        position = tensor.end
    if position != size:
        fault = "is truncated" if size < position else "has bytes after its last tensor"
        raise broken(f"{fault}: its header describes {position:,} bytes, and it has {size:,}")
    return tuple(tensors)


def _entry(name: str, entry: dict[str, Any], file: str, base: int) -> Tensor:
    start, end = entry["data_offsets"]
    shape = tuple(int(extent) for extent in entry["shape"])
    return Tensor(name, str(entry["dtype"]), shape, file, base + int(start), base + int(end))


def read_values(files: Files, tensor: Tensor) -> tuple[float, ...]:
    assert tensor.origin is not None
    dtype = _NUMBERS.get(tensor.dtype)
    length = tensor.end - tensor.start
    if dtype is None or length != math.prod(tensor.shape) * np.dtype(dtype).itemsize:
        raise CheckpointError(
            f"{tensor.name} in {files.name}/{tensor.origin} is no readable scale: "
            f"{tensor.dtype} {list(tensor.shape)} in {length} bytes.",
            "Export the checkpoint again.",
        )
    data = files.read(tensor.origin, tensor.start, length) if length else b""
    return tuple(np.frombuffer(data, dtype).astype(np.float64).tolist())


def write_shard(stream: BinaryIO, tensors: Sequence[Tensor], files: Files) -> None:
    """Write new scales from memory, and stream every other tensor's bytes from `files`."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    position = 0
    for tensor in tensors:
        offsets = [position, position + tensor.end - tensor.start]
        header[tensor.name] = {
            "dtype": tensor.dtype,
            "shape": tensor.shape,
            "data_offsets": offsets,
        }
        position = offsets[1]
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    stream.write(len(text).to_bytes(8, "little") + text)
    for tensor in tensors:
        if tensor.origin is None:
            stream.write(np.array(tensor.values, "<f4").tobytes())
            continue
        chunks = (
            files.read(tensor.origin, start, min(_CHUNK_BYTES, tensor.end - start))
            for start in range(tensor.start, tensor.end, _CHUNK_BYTES)
        )
        stream.writelines([tensor.transform(b"".join(chunks))] if tensor.transform else chunks)
