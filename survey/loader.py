"""An engine's real loader in a process of its own, which answers one JSON line with another."""

import json
import os
import subprocess
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")
ROOT = Path(__file__).parents[1]
ORACLES = ROOT / "tests/oracles"  # scripts that run in an engine's environment
WORKERS = min(os.cpu_count() or 1, 8)


class Loader:
    def __init__(self, python: Path, engine: str, log: Path) -> None:
        script = ORACLES / engine / "load.py"
        with log.open("a") as errors:
            self._process = subprocess.Popen(
                [python, script], stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=errors
            )
        self._log = log

    def __call__(self, job: object) -> dict[str, Any]:
        self._process.stdin.write(f"{json.dumps(job)}\n".encode())
        self._process.stdin.flush()
        if not (line := self._process.stdout.readline()):
            raise SystemExit(f"The loader ended on {job}. See {self._log}.")
        return json.loads(line)

    def close(self) -> None:
        self._process.communicate()


def with_loaders(
    loaders: Sequence[Loader], work: Callable[[Loader, Any], T], items: Sequence[Any]
) -> list[T]:
    """`work` on each item, with whichever loader is free."""
    free: SimpleQueue[Loader] = SimpleQueue()
    for loader in loaders:
        free.put(loader)

    def one(item: Any) -> T:
        loader = free.get()
        try:
            return work(loader, item)
        finally:
            free.put(loader)

    with ThreadPoolExecutor(len(loaders)) as pool:
        return list(pool.map(one, items))


def run_module(python: Path, *arguments: object, given: str = "") -> Any:
    """The JSON that a module of this package prints in an engine's environment."""
    command = [python, "-m", *map(str, arguments)]
    return json.loads(subprocess.check_output(command, input=given, text=True, cwd=ROOT))
