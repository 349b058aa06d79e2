"""An engine in a child process that keeps to loopback, has a time limit, and ends with kvcalib."""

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

from .driver import Driver

Arrays = Mapping[str, NDArray[Any]]

_LOCAL_ONLY = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
_WORKER_ERROR = re.compile(r"\bERROR .*?\] (\w[\w.]*(?:Error|Exception)\b.*)")
_MOST_CHARACTERS = 600


class EngineFailure(Exception):
    """The engine did not start, or stopped. That is a fact about the launch, and so a finding."""

    def __init__(self, message: str, log: str, version: str | None, is_nan: bool) -> None:
        super().__init__(message)
        self.log, self.version, self.is_nan = log, version, is_nan

    @property
    def where(self) -> str:
        return f"Its log is {self.log}."


@dataclass(frozen=True)
class Child:
    driver: Driver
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
            python = self.process.args[0]  # type: ignore[index]
            return EngineError(
                f"{python!s} cannot import {self.driver.title}: {_short(cause)}", fix
            )
        if stage == "read":
            return unreadable(self.driver, version, cause)
        # With several ranks, the error that is raised only says that a worker failed.
        if "worker" in cause.lower() and (own := _WORKER_ERROR.search(self._log)):
            cause = own[1]
        with tempfile.NamedTemporaryFile(
            "w", prefix=f"{self.driver.name}-", suffix=".log", delete=False
        ) as kept:
            kept.write(self._log)
        message = f"does not {doing}: {_short(cause)}"
        return EngineFailure(message, kept.name, version, is_nan=stage == "numbers")

    @property
    def _log(self) -> str:
        return self.command.redact((self.folder / "log").read_text(errors="replace"))


def unreadable(driver: Driver, version: str | None, cause: str) -> EngineError:
    return EngineError(
        f"kvcalib cannot read {driver.title} {version}: {_short(cause)}",
        f"Serve the model. {CHECK_LIVE}",
    )


def _short(cause: str) -> str:
    return " ".join(cause.split())[:_MOST_CHARACTERS]


def local_environment(driver: Driver) -> dict[str, str]:
    return {**os.environ, **_LOCAL_ONLY, **driver.environment}


@contextmanager
def running(
    driver: Driver,
    options: CheckOptions,
    command: ServeCommand,
    job: dict[str, Any],
    arrays: Arrays,
) -> Iterator[Child]:
    """Only the user can read the folder: a launch line may hold a key."""
    folder = Path(tempfile.mkdtemp(prefix="kvcalib-run-"))
    try:
        for script in Path(__file__).with_name("child").glob("kvcalib_*.py"):
            shutil.copy(script, folder)
        job = job | {"engine": driver.name, "flags": command.arguments()}
        (folder / "job.json").write_text(json.dumps(job))
        np.savez(folder / "job.npz", **arrays)  # type: ignore[arg-type]
        with _process(driver, str(options.engine_python or sys.executable), folder) as process:
            try:
                yield Child(driver, process, folder, options.engine_timeout, command)
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _process(driver: Driver, python: str, folder: Path) -> subprocess.Popen[bytes]:
    """Its input is a pipe that closes when kvcalib ends, even by a kill."""
    with (folder / "log").open("w") as log:
        try:
            return subprocess.Popen(
                [python, folder / "kvcalib_driver.py"],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=local_environment(driver) | {"PYTHONUNBUFFERED": "1"},
                start_new_session=True,
            )
        except OSError as error:
            message = f"--engine-python {python} cannot be run: {error.strerror}."
            raise EngineError(
                message, f"Give the path of an interpreter that has {driver.title}."
            ) from None
