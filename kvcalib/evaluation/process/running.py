"""vLLM in a child process that keeps to loopback, has a time limit, and never outlives kvcalib."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvcalib.errors import EngineError
from kvcalib.findings import CHECK_LIVE
from kvcalib.options import CheckOptions
from kvcalib.serve_command import ServeCommand

Arrays = Mapping[str, NDArray[Any]]

# Left alone, vLLM reports its usage, and finds and listens on the host's outer address.
LOCAL_ONLY = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOOPBACK_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
# With its core in the same process, it starts sooner and raises its own errors.
_ONE_PROCESS = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "PYTHONUNBUFFERED": "1"}
_WORKER_ERROR = re.compile(r"\bERROR .*?\] (\w[\w.]*(?:Error|Exception)\b.*)")
_MOST_CHARACTERS = 600


class EngineFailure(Exception):
    """The engine did not start, or stopped. That is a fact about the launch, and so a finding."""

    def __init__(self, message: str, log: str, version: str | None = None) -> None:
        super().__init__(message)
        self.log, self.version = log, version

    @property
    def where(self) -> str:
        return f"Its log is {self.log}."


@dataclass(frozen=True)
class Child:
    process: subprocess.Popen[bytes]
    folder: Path
    seconds: int
    command: ServeCommand

    def started(self) -> dict[str, Any]:
        document: dict[str, Any] = json.loads(self._await("started.json", "start").read_text())
        return document

    def scores(self) -> Arrays:
        with np.load(self._await("scores.npz", "score the text")) as arrays:
            return dict(arrays)

    def _await(self, name: str, doing: str) -> Path:
        deadline = time.monotonic() + self.seconds
        while True:
            status, failed = self.process.poll(), self.folder / "failed.json"
            if (self.folder / name).exists():
                return self.folder / name
            if failed.exists():
                raise self._failure(doing, **json.loads(failed.read_text()))
            if status is not None:
                last = self._log.strip().rpartition("\n")[2]
                raise self._failure(doing, f"its process ended with status {status}. {last}")
            if time.monotonic() > deadline:
                raise self._failure(doing, f"--engine-timeout of {self.seconds:,} s has passed")
            time.sleep(0.05)

    def _failure(
        self, doing: str, cause: str, stage: str = "", version: str | None = None
    ) -> Exception:
        cause = self.command.redact(cause)
        if stage == "import":
            fix = "Name an interpreter that can, with --engine-python."
            return EngineError(f"{self.process.args[0]} cannot import vLLM: {_short(cause)}", fix)  # type: ignore[index, str-bytes-safe]
        if stage == "read":
            return unreadable(version, cause)
        # With several ranks, the error that is raised only says that a worker failed.
        if "worker" in cause.lower() and (own := _WORKER_ERROR.search(self._log)):
            cause = own[1]
        with tempfile.NamedTemporaryFile("w", prefix="vllm-", suffix=".log", delete=False) as kept:
            kept.write(self._log)
        return EngineFailure(f"does not {doing}: {_short(cause)}", kept.name, version)

    @property
    def _log(self) -> str:
        return self.command.redact((self.folder / "log").read_text(errors="replace"))


def unreadable(version: str | None, cause: str) -> EngineError:
    return EngineError(
        f"kvcalib cannot read vLLM {version}: {_short(cause)}",
        f"Serve the model. {CHECK_LIVE}",
    )


def _short(cause: str) -> str:
    return " ".join(cause.split())[:_MOST_CHARACTERS]


@contextmanager
def running(
    options: CheckOptions, command: ServeCommand, job: dict[str, Any], arrays: Arrays
) -> Iterator[Child]:
    """Only the user can read the folder: a launch line may hold a key."""
    folder = Path(tempfile.mkdtemp(prefix="kvcalib-run-"))
    try:
        for script in Path(__file__).with_name("child").glob("kvcalib_*.py"):
            shutil.copy(script, folder)
        (folder / "job.json").write_text(json.dumps(job | {"flags": command.arguments()}))
        np.savez(folder / "job.npz", **arrays)  # type: ignore[arg-type]
        with _process(str(options.engine_python or sys.executable), folder) as process:
            try:
                yield Child(process, folder, options.engine_timeout, command)
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _process(python: str, folder: Path) -> subprocess.Popen[bytes]:
    """Its input is a pipe that closes when kvcalib ends, even by a kill."""
    with (folder / "log").open("w") as log:
        try:
            return subprocess.Popen(
                [python, folder / "kvcalib_driver.py"],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=os.environ | LOCAL_ONLY | _ONE_PROCESS,
                start_new_session=True,
            )
        except OSError as error:
            message = f"--engine-python {python} cannot be run: {error.strerror}."
            raise EngineError(message, "Give the path of an interpreter that has vLLM.") from None
