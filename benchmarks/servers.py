"""Several real vLLM servers side by side on one GPU, each started from a printed serve command."""

import os
import signal
import subprocess
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx

_SHARING = "--host 127.0.0.1 --gpu-memory-utilization 0.04 --kv-cache-memory-bytes 600000000"
_FIRST_PORT = 8300
_START_SECONDS = 200


@dataclass(frozen=True)
class Served:
    url: str
    process: subprocess.Popen[bytes]
    deadline: float

    def ready(self) -> bool:
        """Wait until it answers; False if it exits or takes too long."""
        while self.process.poll() is None and time.monotonic() < self.deadline:
            with suppress(httpx.HTTPError):
                if httpx.get(f"{self.url}/health", trust_env=False).is_success:
                    return True
            time.sleep(1)
        return False


@contextmanager
def serving(commands: Mapping[str, str], setup: str, logs: Path) -> Iterator[dict[str, Served]]:
    """`setup` is shell code that puts `vllm` on the path."""
    with ExitStack() as stack:
        servers = {}
        for port, (name, command) in enumerate(commands.items(), _FIRST_PORT):
            log = stack.enter_context((logs / f"{name}.log").open("w"))
            script = f"{setup}\nexec {command} {_SHARING} --port {port}"
            process = subprocess.Popen(
                ["sh", "-c", script], stdout=log, stderr=log, start_new_session=True
            )
            stack.callback(_stop, process)
            deadline = time.monotonic() + _START_SECONDS
            servers[name] = Served(f"http://127.0.0.1:{port}", process, deadline)
        yield servers


def _stop(process: subprocess.Popen[bytes]) -> None:
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
