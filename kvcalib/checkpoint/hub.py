"""A Hugging Face repository, read by file name: some mirrors do not answer listing calls."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import errors
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from ..errors import CheckpointError
from . import filenames

_KNOWN = (
    *filenames.DOCUMENTS,
    *filenames.COMPANIONS,
    *filenames.MISTRAL_NATIVE,
    filenames.LONE_SHARD,
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


@dataclass(frozen=True)
class Repository:
    name: str
    revision: str
    snapshot: Path
    known: tuple[str, ...]

    def listing(self) -> tuple[str, ...]:
        return self.known

    def size(self, file: str) -> int:
        if (self.snapshot / file).exists():
            return (self.snapshot / file).stat().st_size
        with _explained(self.name, file):
            return hub.get_hf_file_metadata(self._url(file)).size or 0

    def read(self, file: str, start: int, length: int) -> bytes:
        if (self.snapshot / file).exists():
            with (self.snapshot / file).open("rb") as stream:
                stream.seek(start)
                return stream.read(length)
        headers = {**build_hf_headers(), "Range": f"bytes={start}-{start + length - 1}"}
        with (
            _explained(self.name, file),
            hub.get_session().stream(
                "GET", self._url(file), headers=headers, timeout=60
            ) as response,
        ):
            hub.hf_raise_for_status(response)
            if response.status_code != 206:
                raise OSError("the hub ignored a range request")
            return bytes(response.read())

    def fetch(self, files: Iterable[str]) -> Path:
        def download(file: str) -> None:
            with _explained(self.name, file):
                hub.hf_hub_download(self.name, file, revision=self.revision)

        with ThreadPoolExecutor(8) as pool:
            list(pool.map(download, files))
        return self.snapshot

    def _url(self, file: str) -> str:
        return hub.hf_hub_url(self.name, file, revision=self.revision)


def open_repository(name: str, revision: str | None) -> Repository:
    """Pin the revision to a commit, and find which of the well-known files it has."""
    with _explained(name, filenames.CONFIG):
        snapshot = Path(hub.hf_hub_download(name, filenames.CONFIG, revision=revision)).parent

    def exists(file: str) -> bool:
        if (snapshot / file).exists() or hub.constants.HF_HUB_OFFLINE:
            return (snapshot / file).exists()
        with _explained(name, file):
            try:
                hub.get_hf_file_metadata(hub.hf_hub_url(name, file, revision=snapshot.name))
            except errors.HfHubHTTPError as error:
                # Only a plain "no" means absent: a lost chat template must not pass for one.
                if error.response.status_code == 404:
                    return False
                raise
        return True

    with ThreadPoolExecutor(8) as pool:
        found = [
            file for file, there in zip(_KNOWN, pool.map(exists, _KNOWN), strict=True) if there
        ]
    return Repository(name, snapshot.name, snapshot, tuple(sorted(found)))


@contextmanager
def _explained(name: str, file: str) -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError as error:
        raise CheckpointError(
            f"{name} is gated on the Hugging Face Hub.",
            "Accept its terms on the model's page, then run `hf auth login` or set HF_TOKEN.",
        ) from error
    except errors.RevisionNotFoundError as error:
        raise CheckpointError(f"{name} has no such revision.", "Check --revision.") from error
    except Exception as error:  # the hub client's transport errors share no base class
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise CheckpointError(
            f"{name} is no folder here, and the Hugging Face Hub did not give its {file}: {cause}",
            "Check the spelling, the network and HF_HUB_OFFLINE. A private model needs HF_TOKEN.",
        ) from error
