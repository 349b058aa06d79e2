"""Blank a CUDA library's kernels for GPUs other than Hopper, so that it packs to a third.

    python hopper_only.py LIBRARY

nvprune does this only for static libraries. No offset in the file changes.
"""

import mmap
import re
import struct
import subprocess
import sys
from pathlib import Path

HOPPER = 90
FATBIN = struct.Struct("<IHHQ")  # magic, version, the header's size, and that of its entries
ENTRY = struct.Struct("<4xIQ12xI")  # the header's size, the code's size, and its architecture


def entries(data, at, end):
    while at < end:
        header, size, architecture = ENTRY.unpack_from(data, at)
        yield architecture, slice(at, at + header + size)
        at += header + size


def main(library):
    sections = subprocess.check_output(["readelf", "-SW", library], text=True)
    found = re.search(r"\.nv_fatbin +PROGBITS +\w+ (\w+) (\w+)", sections)
    at, length = (int(number, 16) for number in found.groups())
    end = at + length
    with Path(library).open("r+b") as file, mmap.mmap(file.fileno(), 0) as data:
        while at < end:
            magic, version, header, size = FATBIN.unpack_from(data, at)
            body = slice(at + header, at + header + size)
            inside = entries(data, body.start, body.stop)
            kept = b"".join(data[part] for architecture, part in inside if architecture == HOPPER)
            FATBIN.pack_into(data, at, magic, version, header, len(kept))
            data[body] = kept.ljust(size, b"\0")
            at = body.stop


if __name__ == "__main__":
    main(sys.argv[1])
