"""Several real vLLM servers side by side on one GPU, each started from a printed serve command."""

import os
import signal
import socket
import subprocess
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx

from kvcalib.evaluation.process.running import local_environment
from kvcalib.evaluation.process.vllm import VLLM

_SHARING = "--host 127.0.0.1 --gpu-memory-utilization 0.04"
_START_SECONDS = 300


@dataclass(frozen=True)
class Served:
    """It holds no process, so that it can be handed to another one."""

    url: str
    pid: int
    deadline: float

    def wait(self) -> None:
        while time.monotonic() < self.deadline and self._running():
            with suppress(httpx.HTTPError):
                if httpx.get(f"{self.url}/health", trust_env=False).is_success:
                    return
            time.sleep(1)
        raise RuntimeError(f"the server at {self.url} did not start; see its log")

    def _running(self) -> bool:
        """One that has ended stays a zombie until `serving` stops it."""
        return Path(f"/proc/{self.pid}/stat").read_text().rpartition(") ")[2][0] != "Z"

    def post(self, path: str, **request: Any) -> Any:
        self.wait()
        greedy = request | {"temperature": 0}
        reply = httpx.post(f"{self.url}/v1/{path}", json=greedy, timeout=300, trust_env=False)
        return reply.raise_for_status().json()


@contextmanager
def serving(
    commands: Mapping[str, str], setup: str, logs: Path, cache_bytes: int = 600_000_000
) -> Iterator[dict[str, Served]]:
    """`setup` is shell code that puts `vllm` on the path."""
    with ExitStack() as stack:
        servers = {}
        for name, command in commands.items():
            with socket.create_server(("127.0.0.1", 0)) as probe:
                port = probe.getsockname()[1]
            log = stack.enter_context((logs / f"{name}.log").open("w"))
            own = f"--kv-cache-memory-bytes {cache_bytes} --port {port}"
            script = f"{setup}\nexec {command} {_SHARING} {own}"
            process = subprocess.Popen(
                ["sh", "-c", script],
                stdout=log,
                stderr=log,
                env=local_environment(VLLM) | {"HF_HUB_OFFLINE": "1"},
                start_new_session=True,
            )
            stack.callback(_stop, process)
            deadline = time.monotonic() + _START_SECONDS
            servers[name] = Served(f"http://127.0.0.1:{port}", process.pid, deadline)
        yield servers


def _stop(process: subprocess.Popen[bytes]) -> None:
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
