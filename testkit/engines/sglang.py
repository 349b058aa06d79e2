"""A real SGLang server, on the loopback alone."""

import os
import signal
import socket
import subprocess
import time
from contextlib import contextmanager, suppress

from kvcalib.evaluation.process.running import local_environment
from kvcalib.evaluation.process.sglang import SGLANG

START_SECONDS = 300


@contextmanager
def serving(python, folder, line):
    """Its URL. `line` has the model and the flags, and its log goes to `folder`."""
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    command = [python, "-m", "sglang.launch_server", "--host", "127.0.0.1", "--port", port, *line]
    store = {"SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": (folder / f"store-{port}").as_uri()}
    options = {"env": local_environment(SGLANG) | store, "start_new_session": True}
    with (
        (log := folder / f"server-{port}.log").open("w") as out,
        subprocess.Popen(list(map(str, command)), stdout=out, stderr=out, **options) as process,
    ):
        deadline = time.monotonic() + START_SECONDS
        try:
            while "ready to roll" not in log.read_text():
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"SGLang did not start:\n{log.read_text()[-4000:]}")
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
