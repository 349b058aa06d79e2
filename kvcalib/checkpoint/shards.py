"""The safetensors container, at the level of byte ranges.

The safetensors library maps whole local files. Byte ranges let a check read three numbers out of
a remote 5 GB shard, and let a shard lose its old scales without its weights entering memory.
"""

import json
import math
import struct
from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter
from typing import Any, BinaryIO

from kvcalib.errors import CheckpointError

from .files import RESTORE, Files, check_not_pointer

MAX_HEADER_BYTES = 100_000_000  # the safetensors library's own limit
MAX_NAME_LENGTH = 1024
MAX_SCALE_VALUES = 65_536
_MAX_AXES = 64
_METADATA = "__metadata__"
_CHUNK_BYTES = 64 << 20
_CODES = {"F64": "d", "F32": "f", "F16": "e", "I64": "q", "I32": "i", "I8": "b", "U8": "B"}
FLOAT_NAMES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}  # as a config names them
_FP8 = {"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2"}
_WIDTHS = {dtype: struct.calcsize(code) for dtype, code in _CODES.items()}
_WIDTHS |= {"BF16": 2} | dict.fromkeys(_FP8, 1)


@dataclass(frozen=True, slots=True)
class TensorInfo:
    """A tensor that is not loaded. `values` is filled for KV scales only.

    `origin` is the source file whose bytes `start` to `end` hold it, or None for a new scale.
    An edited tensor's `content` makes as many bytes, which take their place on the way out.
    """

    name: str
    dtype: str
    shape: tuple[int, ...]
    origin: str | None = None
    start: int = 0
    end: int = 0
    values: tuple[float, ...] = ()
    content: Callable[[], bytes] | None = None


def new_scale(name: str, values: Sequence[float]) -> TensorInfo:
    """A float32 scale: shape [1], or [heads, 1, 1] as compressed-tensors writes them."""
    rounded = tuple(array("f", values))
    shape = (1,) if len(rounded) == 1 else (len(rounded), 1, 1)
    return TensorInfo(name, "F32", shape, None, 0, 4 * len(rounded), rounded)


def new_zeros(name: str, dtype: str, count: int, file: str) -> TensorInfo:
    """A vector that is written with the tensors of the source's `file`."""
    size = count * _WIDTHS[dtype]
    return TensorInfo(name, dtype, (count,), file, 0, size, content=partial(bytes, size))


def read_header(files: Files, file: str) -> tuple[TensorInfo, ...]:
    """List a shard's tensors in file order, having checked that the file holds them all."""
    size = files.size(file)
    header, position = _header(files, file, size)
    header.pop(_METADATA, None)
    tensors = []
    for name, entry in header.items():
        try:
            tensors.append(_entry(name, entry, file, position))
        except (ValueError, TypeError, KeyError) as error:
            raise _broken(files, file, f"has a malformed entry {name!r:.200} ({error})") from error
    tensors.sort(key=attrgetter("start", "end"))
    for tensor in tensors:
        if tensor.start != position:
            raise _broken(files, file, f"has a gap or an overlap at {tensor.name}")
        position = tensor.end
    if position != size:
        fault = "is truncated" if size < position else "has bytes after its last tensor"
        sizes = f"its header describes {position:,} bytes, and it has {size:,}"
        raise _broken(files, file, f"{fault}: {sizes}")
    return tuple(tensors)


def _header(files: Files, file: str, size: int) -> tuple[dict[str, Any], int]:
    """The header, and the position of the first byte after it."""
    magic = files.read(file, 0, min(size, 8))
    check_not_pointer(files, file, magic)
    length = int.from_bytes(magic, "little")
    if length > MAX_HEADER_BYTES:
        claim = f"it claims a header of {length:,} bytes, and the limit is {MAX_HEADER_BYTES:,}"
        raise _broken(files, file, f"is not a safetensors file: {claim}")
    if 8 + length > size:
        raise _broken(files, file, "is truncated inside its header")
    try:
        header = json.loads(files.read(file, 8, length).decode())
    except (ValueError, RecursionError) as error:
        raise _broken(files, file, f"has a malformed header ({error})") from error
    if not isinstance(header, dict):
        raise _broken(files, file, "has a malformed header (not a JSON object)")
    metadata = header.get(_METADATA) or {}
    if not isinstance(metadata, dict) or not all(type(text) is str for text in metadata.values()):
        raise _broken(files, file, "has a malformed header (its metadata is not all text)")
    return header, 8 + length


def _entry(name: str, entry: dict[str, Any], file: str, base: int) -> TensorInfo:
    dtype, shape, (start, end) = entry["dtype"], entry["shape"], entry["data_offsets"]
    if len(name) > MAX_NAME_LENGTH or not name.isprintable():
        raise ValueError(f"a name is at most {MAX_NAME_LENGTH:,} printable characters")
    if type(dtype) is not str or type(shape) is not list or len(shape) > _MAX_AXES:
        raise ValueError("it has no dtype or no shape")
    for count in (start, end, *shape):
        if type(count) is not int or not 0 <= count < 1 << 63:
            raise ValueError("its shape and offsets are not all counts")
    width = _WIDTHS.get(dtype)
    if end < start or (width and end - start != width * math.prod(shape)):
        raise ValueError(f"{dtype} {shape} does not take {end - start:,} bytes")
    return TensorInfo(name, dtype, tuple(shape), file, base + start, base + end)


def _broken(files: Files, file: str, fault: str) -> CheckpointError:
    return CheckpointError(f"{files.name}/{file} {fault}.", RESTORE)


def with_values(files: Files, scales: Sequence[TensorInfo]) -> list[TensorInfo]:
    """Read scales that lie side by side in one shard at once: on the hub, a read is a request."""
    file, first = scales[0].origin, scales[0].start
    assert file is not None
    for scale in scales:
        if scale.dtype not in _WIDTHS or math.prod(scale.shape) > MAX_SCALE_VALUES:
            raise CheckpointError(
                f"{scale.name} in {files.name}/{file} is {scale.dtype:.20} {list(scale.shape)}. "
                f"A scale is at most {MAX_SCALE_VALUES:,} numbers.",
                "Export the checkpoint again.",
            )
    data = files.read(file, first, scales[-1].end - first)
    return [
        replace(scale, values=_numbers(scale.dtype, data[scale.start - first : scale.end - first]))
        for scale in scales
    ]


def _numbers(dtype: str, data: bytes) -> tuple[float, ...]:
    """Importing ml_dtypes takes longer than all the rest of a static check, so only fp8 does."""
    if dtype in _FP8:
        import ml_dtypes
        import numpy as np

        return tuple(map(float, np.frombuffer(data, getattr(ml_dtypes, _FP8[dtype]))))
    if dtype == "BF16":  # the upper half of a float32
        dtype, data = "F32", b"".join(b"\0\0" + data[i : i + 2] for i in range(0, len(data), 2))
    return tuple(float(value) for (value,) in struct.iter_unpack(f"<{_CODES[dtype]}", data))


def shard_bytes(tensors: Sequence[TensorInfo], files: Files) -> Iterator[bytes]:
    """In chunks. New scales come from memory, and every other tensor's bytes from `files`."""
    origin = tensors[0].origin
    old = _header(files, origin, files.size(origin))[0] if origin else {}
    header: dict[str, Any] = {_METADATA: old.get(_METADATA) or {"format": "pt"}}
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
    yield len(text).to_bytes(8, "little") + text
    for tensor in tensors:
        if tensor.origin is None:
            yield struct.pack(f"<{len(tensor.values)}f", *tensor.values)
        elif tensor.content:
            yield tensor.content()
        else:
            for start in range(tensor.start, tensor.end, _CHUNK_BYTES):
                yield files.read(tensor.origin, start, min(_CHUNK_BYTES, tensor.end - start))


def patch_shard(stream: BinaryIO, tensors: Sequence[TensorInfo]) -> None:
    """Write the edited tensors over their old values, in a copy of their `origin`."""
    for tensor in tensors:
        if tensor.content:
            stream.seek(tensor.start)
            stream.write(tensor.content())
            assert stream.tell() == tensor.end
