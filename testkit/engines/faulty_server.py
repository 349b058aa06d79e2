"""An OpenAI-style server with a planted fault, the fault's true KL, and the live check's verdict.

model, scales = Model(checkpoint, "cuda", torch.bfloat16), scales_of(checkpoint)
fault = MAKERS["band"](model.shape(1024), 0.5, seed)
true_kl(model, scales, fault, rows), live_check_fails(checkpoint, model, fault)
"""

import json
import queue
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import groupby
from pathlib import Path
from typing import Any

import torch

import kvcalib
from kvcalib.scales import LayerScales

from .faulty_model import Json, Model
from .server_faults import SOUND, Fault

_GATHER_SECONDS = {0: 0.01, 1: 0.3}  # by temperature: the sampled ones must meet in one batch


def scales_of(checkpoint: str | Path) -> tuple[LayerScales, ...]:
    return kvcalib.verify(checkpoint, static=True).engines["vllm"].layers


def true_kl(
    model: Model,
    scales: Sequence[LayerScales],
    fault: Fault,
    rows: Sequence[Sequence[int]],
    rows_at_once: int = 8,
) -> float:
    """Mean KL(unquantised ‖ fp8 with the fault) at the positions that the fault touches."""
    touched, kls = slice(fault.touches.start, fault.touches.stop), []
    for start in range(0, len(rows), rows_at_once):
        batch = [row[: touched.stop] for row in rows[start : start + rows_at_once]]
        streams = model.logits(batch), model.logits(batch, scales, fault)
        for row, *logits in zip(batch, *streams, strict=True):
            p, q = (x[: len(row)][touched].float().log_softmax(-1) for x in logits)
            kls.append((p.exp() * (p - q)).sum(-1))
    if not any(map(len, kls)):
        raise ValueError(f"no row reaches the positions of the fault: {fault.name}")
    return torch.cat(kls).mean().item()


def live_check(
    checkpoint: str | Path, model: Model, fault: Fault = SOUND, **flags: Any
) -> kvcalib.Result:
    """Serve the model on the checkpoint's scales, and verify it with `flags`."""
    with serving(model, scales_of(checkpoint), fault) as url:
        return kvcalib.verify(checkpoint, server=url, **{"device": model.device.type} | flags)


def live_check_fails(
    checkpoint: str | Path, model: Model, fault: Fault = SOUND, **flags: Any
) -> bool:
    findings = live_check(checkpoint, model, fault, **flags).findings
    return any(finding.code == "server-mismatch" for finding in findings)


@contextmanager
def serving(
    model: Model, scales: Sequence[LayerScales], fault: Fault = SOUND, port: int = 0
) -> Iterator[str]:
    """Yield the URL of a server on the loopback. Requests that arrive together are batched."""
    waiting: queue.SimpleQueue[tuple[Json, Future[Json]]] = queue.SimpleQueue()
    stopped = threading.Event()

    def batch_of(item: tuple[Json, Future[Json]]) -> tuple[int, int, int]:
        """Padding costs a GPU less than another batch does, and a CPU more."""
        request = item[0]
        by_size = model.device.type == "cpu" and not request["temperature"]
        size = len(request["prompt"]).bit_length() if by_size else 0
        return request["max_tokens"], request["temperature"], size

    def work() -> None:
        while not stopped.is_set():
            gathered, temperature = [], 0
            with suppress(queue.Empty):
                while True:
                    gathered.append(waiting.get(timeout=_GATHER_SECONDS[temperature]))
                    temperature = gathered[-1][0]["temperature"]
            for _, batch in groupby(sorted(gathered, key=batch_of), batch_of):
                requests, futures = zip(*batch, strict=True)
                try:
                    replies = model.complete(requests, scales, fault)
                except Exception as error:  # or its clients would wait for ever
                    replies = [{"error": repr(error)}] * len(requests)
                for future, reply in zip(futures, replies, strict=True):
                    future.set_result(reply)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            known = self.path in ("/health", "/v1/models")
            self.answer(200 if known else 404, {"data": [{"id": "faulty"}]} if known else {})

        def do_POST(self) -> None:
            future: Future[Json] = Future()
            waiting.put((json.loads(self.rfile.read(int(self.headers["Content-Length"]))), future))
            self.answer(500 if "error" in future.result() else 200, future.result())

        def answer(self, status: int, reply: Json) -> None:
            body = json.dumps(reply).encode()
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *arguments: Any) -> None:
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 128

    with Server(("127.0.0.1", port), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        worker = threading.Thread(target=work, daemon=True)
        worker.start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
            stopped.set()
            worker.join()
