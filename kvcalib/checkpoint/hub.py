"""A Hugging Face repository at one commit. Files are downloaded only when they are needed."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import huggingface_hub as hub
from huggingface_hub import errors
from huggingface_hub.utils import build_hf_headers, http_stream_backoff  # type: ignore[attr-defined]

from kvcalib.errors import CheckpointError

from . import filenames
from .documents import remote_code
from .files import Folder

T = TypeVar("T")

_OFFLINE = "The hub was not reached, so kvcalib saw only the files that were cached."
_NO_LISTING = "The hub's mirror gave no listing, so kvcalib saw only files with well-known names."
# What a mirror may answer to a call that it has no route for.
_NO_SUCH_CALL = (400, 403, 404, 405, 501)
# The statuses that the hub client retries: five times, with a growing wait.
_BUSY = (408, 429, 500, 502, 503, 504)


@dataclass(frozen=True)
class Repository:
    """`snapshot` is its folder in the hub cache, and `paths` are its files.

    If the hub could not be reached, `failure` says why, and only the snapshot is read.
    """

    name: str
    revision: str
    snapshot: Path
    paths: tuple[str, ...] = ()
    caveat: str | None = None
    failure: CheckpointError | None = None

    def listing(self) -> tuple[str, ...]:
        return tuple(sorted(path for path in self.paths if "/" not in path))

    def chat_templates(self) -> tuple[str, ...]:
        pattern = f"{filenames.CHAT_TEMPLATES}/*.jinja"
        return tuple(sorted(p for p in self.paths if p.count("/") == 1 and Path(p).match(pattern)))

    def changed(self) -> list[str]:
        return []

    def exists(self, file: str) -> bool:
        if self._cached(file):
            return True
        with self._asking(file):
            try:
                _metadata(self.name, file, self.revision)
            except errors.HfHubHTTPError as error:
                # Only 404 means absent. A server's fault must not drop a file from the output.
                if error.response.status_code == 404:
                    return False
                raise
        return True

    def size(self, file: str) -> int:
        if self._cached(file):
            return Folder(str(self.snapshot)).size(file)
        with self._asking(file):
            return _metadata(self.name, file, self.revision).size or 0

    def read(self, file: str, start: int, length: int) -> bytes:
        if self._cached(file):
            return Folder(str(self.snapshot)).read(file, start, length)
        if not length:
            return b""
        url = hub.hf_hub_url(self.name, file, revision=self.revision)
        with self._asking(file), _get(url, start, length) as response:
            hub.hf_raise_for_status(response)
            if response.status_code == 206:
                return bytes(response.read())
        raise CheckpointError(
            f"The hub ignored a request for a byte range of {self.name}/{file}.",
            f"Download the model first: hf download {self.name}",
        )

    def fetch(self, files: Iterable[str]) -> Path:
        def download(file: str) -> None:
            with self._asking(file):
                _download(self.name, file, self.revision)

        with ThreadPoolExecutor(8) as pool:
            list(pool.map(download, [file for file in files if not self._cached(file)]))
        return self.snapshot

    def _cached(self, file: str) -> bool:
        return (self.snapshot / file).is_file()

    @contextmanager
    def _asking(self, file: str) -> Iterator[None]:
        if self.failure:
            raise CheckpointError(f"{self.failure} Its {file} is not cached.", self.failure.fix)
        with _explained(self.name, file):
            yield


def open_repository(name: str, revision: str | None, config: str = filenames.CONFIG) -> Repository:
    """Pin the revision to a commit, and list its files.

    Like transformers, take the cached copy when the hub does not answer for the config.
    """
    try:
        with _explained(name, config):
            snapshot = _snapshot(name, revision, config)
    except CheckpointError as failure:
        if isinstance(failure.__cause__, errors.HFValidationError | errors.RevisionNotFoundError):
            raise
        cached = hub.try_to_load_from_cache(name, config, revision=revision)
        if not isinstance(cached, str):
            raise
        return _cached_copy(name, Path(cached).parent, failure)
    repository = _listed(Repository(name, snapshot.name, snapshot))
    # transformers imports a model's own code from the snapshot, where it must lie already.
    repository.fetch(file for file in repository.listing() if file.endswith(".py"))
    return repository


def _listed(repository: Repository) -> Repository:
    with _explained(repository.name, "list of files"):
        try:
            paths = _list(repository.name, repository.revision)
            return replace(repository, paths=tuple(paths))
        except errors.HfHubHTTPError as error:
            if error.response.status_code not in _NO_SUCH_CALL:
                raise
    return replace(repository, paths=tuple(_well_known_files(repository)), caveat=_NO_LISTING)


def _well_known_files(repository: Repository) -> set[str]:
    """Ask for each name that loaders fix, then for the Python files that the configs name."""
    names, exists = sorted({*filenames.FIXED_NAMES, *filenames.COMPANIONS}), repository.exists
    with ThreadPoolExecutor(8) as pool:
        found = {name for name, there in zip(names, pool.map(exists, names), strict=True) if there}
    return found | remote_code(repository, found.intersection(filenames.AUTO_MAPS), exists)


def _cached_copy(name: str, snapshot: Path, failure: CheckpointError) -> Repository:
    folder = Folder(str(snapshot))
    paths = (*folder.listing(), *folder.chat_templates())
    repository = Repository(name, snapshot.name, snapshot, paths, _OFFLINE, failure)
    if filenames.INDEX not in paths:
        repository.size(filenames.LONE_SHARD)  # says "not cached", rather than "has no weights"
    return repository


def _snapshot(name: str, revision: str | None, config: str) -> Path:
    """The cache's folder for the commit that `revision` means now, with the config in it."""
    try:  # with no network, fail at once: retries would hold up every run from the cache
        commit = _metadata(name, config, revision, retry=False).commit_hash
    except errors.HfHubHTTPError as error:
        if error.response.status_code not in _BUSY:
            raise
        commit = _metadata(name, config, revision).commit_hash
    # The first call notes the commit for offline runs. If the hub is busy, it gives an older one.
    _download(name, config, revision)
    return _download(name, config, commit or revision).parent


def _metadata(name: str, file: str, revision: str | None, retry: bool = True) -> hub.HfFileMetadata:
    url, timeout = hub.hf_hub_url(name, file, revision=revision), hub.constants.HF_HUB_ETAG_TIMEOUT
    return hub.get_hf_file_metadata(url, timeout=timeout, retry_on_errors=retry)


def _get(url: str, start: int, length: int) -> AbstractContextManager[Any]:
    """A stream, so that a server that ignores the range does not send a whole shard."""
    wanted = {"Range": f"bytes={start}-{start + length - 1}", "Accept-Encoding": "identity"}
    return http_stream_backoff("GET", url, headers=build_hf_headers() | wanted, timeout=60)


def _download(name: str, file: str, revision: str | None) -> Path:
    download = partial(hub.hf_hub_download, name, file, revision=revision)
    return Path(_again_if_busy(download, hub.hf_hub_url(name, file, revision=revision)))


def _list(name: str, commit: str) -> list[str]:
    url = f"{hub.constants.ENDPOINT}/api/models/{name}/tree/{commit}"
    return _again_if_busy(partial(hub.list_repo_files, name, revision=commit), url)


def _again_if_busy(call: Callable[[], T], url: str) -> T:
    """Let the client's retries wait until `url` answers, and then repeat the call once.

    huggingface_hub does not itself retry a download that gets a 503 (2.8), or a listing (1.33).
    """
    try:
        return call()
    except errors.HfHubHTTPError as error:
        if error.response.status_code not in _BUSY:
            raise
    with _get(url, 0, 1):
        pass
    return call()


@contextmanager
def _explained(name: str, file: str) -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError as error:
        raise CheckpointError(
            f"{name} is gated on the Hugging Face Hub.",
            "Accept its terms on the model's page, then run `hf auth login` or set HF_TOKEN.",
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise CheckpointError(
            f"{name} is neither a folder here nor a model on the Hugging Face Hub.",
            "Check the spelling. A private model needs `hf auth login` or HF_TOKEN.",
        ) from error
    except errors.RevisionNotFoundError as error:
        raise CheckpointError(f"{name} has no such revision.", "Check --revision.") from error
    except errors.RemoteEntryNotFoundError as error:
        raise CheckpointError(
            f"{name} has no {file} on the Hugging Face Hub.",
            "Give a complete checkpoint in Hugging Face format.",
        ) from error
    except errors.OfflineModeIsEnabled as error:
        raise CheckpointError(
            f"{name} is no folder here, and HF_HUB_OFFLINE forbids asking the Hugging Face Hub.",
            f"Unset it, or fill the cache first: hf download {name}",
        ) from error
    except Exception as error:  # the hub client's transport errors share no base class
        cause = str(error.__cause__ or error).strip().partition("\n")[0].rstrip(".")
        if file != filenames.CONFIG:  # the config came first, so the name is right
            raise CheckpointError(
                f"The Hugging Face Hub has {name}, but did not give its {file}: {cause}.",
                "Check the network, HF_TOKEN and the hub cache's free space, and run it again.",
            ) from error
        raise CheckpointError(
            f"{name} is no folder here, and the Hugging Face Hub did not give its {file}: {cause}.",
            "Check the spelling, the network, HF_ENDPOINT and the hub cache's free space.",
        ) from error
