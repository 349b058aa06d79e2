"""How much more memory this process can take before the kernel swaps or kills."""

import mmap
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath


@dataclass(frozen=True)
class _Hierarchy:
    """What one version of cgroups calls things. `controller` is as in /proc/self/cgroup."""

    controller: str
    limits: tuple[str, ...]
    usage: str
    page_cache: tuple[str, ...]


_HIERARCHIES = (
    _Hierarchy(
        controller="",
        limits=("memory.max", "memory.high"),
        usage="memory.current",
        page_cache=("active_file", "inactive_file"),
    ),
    _Hierarchy(
        controller="memory",
        limits=("memory.limit_in_bytes",),
        usage="memory.usage_in_bytes",
        page_cache=("total_active_file", "total_inactive_file"),
    ),
)


def available_bytes(root: Path = Path("/")) -> int:
    """The least of what the machine has free, and what each cgroup around this process has."""
    machine = _counters(root / "proc/meminfo").get("MemAvailable:")
    if machine is None:  # not Linux
        return os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE // 2
    rooms = [room for folder, names in _cgroups(root) for room in _room(folder, names)]
    return max(0, min([machine * 1024, *rooms]))


def _cgroups(root: Path) -> Iterator[tuple[Path, _Hierarchy]]:
    """Ancestors too: Slurm and Kubernetes limit a parent, and a container sees its own as root."""
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        own = PurePosixPath(path.lstrip("/"))
        for names in _HIERARCHIES:
            if names.controller in controllers.split(","):
                mount = root / "sys/fs/cgroup" / names.controller
                yield from ((mount / group, names) for group in (own, *own.parents))


def _room(folder: Path, names: _Hierarchy) -> list[int]:
    """Under each limit. Reading a checkpoint fills the page cache, which the kernel gives back."""
    limits = (_text(folder / file) for file in names.limits)
    counters = _counters(folder / "memory.stat")
    reclaimable = sum(counters.get(name, 0) for name in names.page_cache)
    used = max(0, int(_text(folder / names.usage) or 0) - reclaimable)
    return [int(limit) - used for limit in limits if limit.isdigit()]


def _counters(file: Path) -> dict[str, int]:
    return {name: int(count) for name, count, *_ in map(str.split, _text(file).splitlines())}


def _text(file: Path) -> str:
    """Empty where the kernel has no such file, or hides it."""
    try:
        return file.read_text().strip()
    except OSError:
        return ""
