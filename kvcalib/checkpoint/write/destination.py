"""Where an output goes, and which folders a run must not write or replace."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from kvcalib.checkpoint import filenames
from kvcalib.checkpoint.files import Files, escaped
from kvcalib.errors import OptionError, OutputError
from kvcalib.options import OutputOptions

_ELSEWHERE = "Choose another folder."
# s3://bucket, and what pathlib makes of it: s3:/bucket.
_URL = re.compile(r"\s*[A-Za-z][\w+.:-]*:(/|$)")
_MAX_LINK_HOPS = 40  # Linux follows no longer chain of links


@dataclass(frozen=True)
class Destination:
    """`name` is the folder as the user gave it; `path` is absolute, with links resolved.

    `data` holds the paths of the run's own data, which is never removed or copied.
    """

    name: str
    path: Path
    in_place: bool
    force: bool
    link: bool
    copy: bool
    data: frozenset[Path]

    @property
    def stage(self) -> Path:
        return self.path.with_name(f".{self.path.name}.kvcalib-stage")

    @property
    def is_occupied(self) -> bool:
        return is_occupied(self.path)

    def links(self, shard: Path) -> bool:
        """In place, a link only moves the model's own file: its old name goes with the folder."""
        return self.link or (self.in_place and not self.copy and not shard.is_symlink())


def choose_destination(
    source_files: Files,
    options: OutputOptions,
    *,
    scale_source: Files | None = None,
    data: Sequence[str] = (),
) -> Destination:
    """Refuse whatever would lose data, before any work is done.

    `scale_source` is a second input, the checkpoint that `apply` takes its scales from.
    """
    output, in_place, force = options.output, options.in_place, options.force
    if options.link and options.copy_weights:
        raise OptionError("--link and --copy ask for opposite things.", "Drop one.")
    if in_place == (output is not None):
        raise OptionError("Give either an output folder or --in-place.", "Add -o DIR, or drop one.")
    name = source_files.name if in_place else str(output)
    if not name or "\0" in name:
        raise OptionError(f"The output is {name!r}.", "Give a folder's name.")
    if not in_place:
        check_local_path(name, "The output")
    _check_utf8(name)
    with as_output_error(name):
        folder = source_files.fetch(()).resolve()
        other = (scale_source or source_files).fetch(()).resolve()
        path = folder if in_place else Path(os.path.realpath(name))
        _check_utf8(str(path))
        _check_outside_hub_cache(name, path)
        if not in_place:
            for given in {folder, other}:
                _check_apart(name, path, given)
            check_replaceable(name, path, force=force)
        elif other != folder:
            _check_not_linked(name, path, other)
        _check_movable(name, path)
        named = [Path(os.path.realpath(given.parent), given.name) for given in map(Path, data)]
        data_paths = {hop for file in named for hop in (file, *_hops(file))}
        destination = Destination(
            name, path, in_place, force, options.link, options.copy_weights, frozenset(data_paths)
        )
        _check_outside_stage(destination, [folder, other, *data_paths])
    return destination


def check_local_path(path: str | os.PathLike[str], what: str) -> None:
    """Refuse a URL, which would become a local folder such as `s3:`. `what` starts the message."""
    if _URL.match(name := os.fspath(path)):
        raise OptionError(
            f"{what} {escaped(name)} is a URL, and kvcalib writes only local files.",
            "Give a local path, and upload the result afterwards.",
        )


@contextmanager
def as_output_error(output: str) -> Iterator[None]:
    """Turn the system's errors into an OutputError."""
    try:
        yield
    except OSError as error:
        where = f" ({error.filename})" if error.filename else ""
        raise OutputError(
            f"Cannot write {output}: {error.strerror or error}{where}.",
            "Check the path, its permissions and the free space.",
        ) from error


def _check_utf8(path: str) -> None:
    if escaped(path) != path:
        raise OptionError(
            f"The path {escaped(path)} is not UTF-8, so safetensors and tokenizers cannot open it.",
            "Write to a folder whose whole path is UTF-8.",
        )


def _check_outside_stage(destination: Destination, inputs: Sequence[Path]) -> None:
    for path in inputs:
        if path.is_relative_to(destination.stage):
            raise OutputError(
                f"The input {path} is in {destination.stage.name}, which this run would clear.",
                "Move it out of that folder.",
            )


def _check_outside_hub_cache(name: str, path: Path) -> None:
    """A cache is known by its layout, since HF_HOME names only one of a machine's caches."""
    for folder in (path, *path.parents):
        if folder.name.startswith(("models--", "datasets--")) and (folder / "snapshots").is_dir():
            raise OutputError(
                f"{name} is in the hub cache, which is never changed.", "Write elsewhere with -o."
            )


def _check_apart(name: str, path: Path, source: Path) -> None:
    """Replacing `path` must leave the checkpoint in `source` as it is."""
    if path == source:
        raise OutputError(f"{name} is the input.", "Choose another folder, or use --in-place.")
    if path in source.parents:
        raise OutputError(f"{name} contains the input.", _ELSEWHERE)
    _check_not_linked(name, path, source)


def _check_not_linked(name: str, path: Path, source: Path) -> None:
    for link in (*source.iterdir(), *source.glob(f"{filenames.CHAT_TEMPLATES}/*")):
        if any(path in hop.parents for hop in _hops(link)):
            raise OutputError(f"The input's {link.name} links to a file in {name}.", _ELSEWHERE)


def check_replaceable(name: str, path: Path, *, force: bool) -> None:
    if not is_occupied(path):
        return
    weights = (path / filenames.INDEX).exists() or any(path.glob("model*.safetensors"))
    if not (path / filenames.CONFIG).is_file() or not weights:
        raise OutputError(
            f"{name} already exists and is not a checkpoint, so not even --force replaces it.",
            "Choose another folder, or remove this one yourself.",
        )
    if not force:
        raise OutputError(f"{name} already exists.", "Choose another folder, or use --force.")


def _check_movable(name: str, path: Path) -> None:
    if os.path.ismount(path):
        raise OutputError(
            f"{name} is a mount point, which cannot be replaced in one step.",
            f"Write a folder inside it: -o {Path(name, 'model')}.",
        )
    for folder, _, _ in os.walk(path):
        if os.path.ismount(folder):
            raise OutputError(f"{name} holds the mount point {folder}.", "Write elsewhere with -o.")
    if path.exists() and not os.access(path, os.W_OK):
        raise OutputError(f"{name} is read-only.", "Write elsewhere with -o.")


def is_occupied(path: Path) -> bool:
    return path.exists() and (not path.is_dir() or any(path.iterdir()))


def _hops(link: Path) -> Iterator[Path]:
    """Each file in a chain of symbolic links: removing any one of them breaks the first."""
    for _ in range(_MAX_LINK_HOPS):
        if not os.path.islink(link):  # noqa: PTH114 (pathlib raises on a path that it cannot read)
            return
        target = link.parent / link.readlink()
        link = Path(os.path.realpath(target.parent), target.name)
        yield link
