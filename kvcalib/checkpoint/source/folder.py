"""A checkpoint in a local folder."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from kvcalib.checkpoint import filenames
from kvcalib.checkpoint.files import RESTORE, reading
from kvcalib.errors import CheckpointError

_NEEDED = (*filenames.DOCUMENTS, *filenames.COMPANIONS, filenames.LONE_SHARD)


@dataclass(frozen=True)
class Folder:
    """`when_opened` holds the name, size and modification time of each shard and config."""

    name: str
    when_opened: frozenset[tuple[str, int, int]] = frozenset()
    revision: str | None = None
    caveat: str | None = None

    def listing(self) -> tuple[str, ...]:
        paths = sorted(Path(self.name).iterdir())
        for path in paths:
            if path.name in _NEEDED and not path.exists():
                raise self._missing(path.name)
        return tuple(path.name for path in paths if path.is_file())

    def chat_templates(self) -> tuple[str, ...]:
        paths = Path(self.name, filenames.CHAT_TEMPLATES).glob("*.jinja")
        return tuple(sorted(f"{filenames.CHAT_TEMPLATES}/{path.name}" for path in paths))

    def changed(self) -> list[str]:
        return sorted(file for file, *_ in self.when_opened ^ _file_states(Path(self.name)))

    def size(self, file: str) -> int:
        with reading(self.name):
            if not Path(self.name, file).is_file():
                raise self._missing(file)
            return Path(self.name, file).stat().st_size

    def read(self, file: str, start: int, length: int) -> bytes:
        with reading(self.name), Path(self.name, file).open("rb", buffering=0) as stream:
            stream.seek(start)
            data = b""
            while len(data) < length and (more := stream.read(length - len(data))):
                data += more
        if len(data) < length:
            raise CheckpointError(f"{self.name}/{file} shrank while it was read.", RESTORE)
        return data

    def fetch(self, files: Iterable[str]) -> Path:
        return Path(self.name)

    def _missing(self, file: str) -> CheckpointError:
        path = Path(self.name, file)
        if path.is_symlink():
            fix = "Copy a folder out of the hub cache with `cp -L`, which follows its links."
            return CheckpointError(f"{path} is a broken link to {path.readlink()}.", fix)
        return CheckpointError(f"{path} is missing.", RESTORE)


def open_folder(name: str) -> Folder:
    return Folder(name, _file_states(Path(name)))


def _file_states(folder: Path) -> frozenset[tuple[str, int, int]]:
    paths = [*folder.glob("*.safetensors"), *(folder / file for file in filenames.DOCUMENTS)]
    states = {path.name: path.stat() for path in paths if path.is_file()}
    return frozenset((file, state.st_size, state.st_mtime_ns) for file, state in states.items())
