"""An OpenAI-style server on stock transformers and an fp8 KV cache, in which to plant faults.

    model = Model(folder, "cuda", torch.bfloat16)
    scales = kvcalib.verify(folder, static=True).engines["vllm"].layers
    fault = Fault(sees_last=128)
    truth, faulty = model.logits(rows), model.logits(rows, scales, fault)
    with serving(model, scales, fault) as url:
        kvcalib.verify(folder, server=url)

It shares no code with kvcalib's runner. It suits models with plain causal attention and a plain
output head, such as Llama and GPT-2.
"""

import json
import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import groupby
from pathlib import Path
from typing import Any, Literal

import torch
import transformers
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from kvcalib.scales import LayerScales

Phase = Literal["prefill", "decode"]
Json = dict[str, Any]

_LARGEST = torch.finfo(torch.float8_e4m3fn).max
_GATHER_SECONDS = 0.02
# Not cuDNN's, which builds a plan for each new shape.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass(frozen=True)
class Fault:
    """What a server gets wrong, in each of `phases`. The default is a sound server.

    `cache(layer, k, v, positions)` changes what is read from the cache. K and V are fresh float32
    copies of all of it, [batch, kv_heads, tokens, dim], and `positions` is [tokens].
    `choose(logprobs)` picks the tokens from [batch, vocab], in the place of argmax.
    """

    cache: Callable[[int, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]] | None = None
    sees_last: int | None = None
    loses_first: int = 0
    choose: Callable[[Tensor], Tensor] | None = None
    phases: tuple[Phase, ...] = ("prefill", "decode")

    def during(self, phase: Phase) -> "Fault":
        return self if phase in self.phases else SOUND

    def visible(self, queries: Tensor, keys: Tensor) -> Tensor:
        """[batch, 1, queries, keys], from their positions. A token always sees itself."""
        distance = queries[:, None, :, None] - keys
        kept = (keys >= self.loses_first) & (distance < (self.sees_last or len(keys)))
        return (distance == 0) | ((distance > 0) & kept)


SOUND = Fault()


@dataclass
class _Cache:
    """One batch's K and V. A layer without scales keeps them in the model's dtype."""

    scales: dict[int, dict[str, Tensor]]
    capacity: int
    held: dict[tuple[int, str], Tensor] = field(default_factory=dict)

    def store(self, layer: int, kind: str, x: Tensor) -> Tensor:
        if layer not in self.scales:
            return x
        scaled = x.float() / self.scales[layer][kind]
        return scaled.clamp(-_LARGEST, _LARGEST).to(torch.float8_e4m3fn)

    def load(self, layer: int, kind: str, stored: Tensor) -> Tensor:
        x = stored.to(torch.float32, copy=True)
        return x.mul_(self.scales[layer][kind]) if layer in self.scales else x

    def append(self, layer: int, kind: str, x: Tensor, positions: Tensor) -> Tensor:
        """Write `x` at `positions`, and read the whole cache back."""
        stored = self.store(layer, kind, x).contiguous()
        raw = stored.view(torch.uint8)  # torch cannot scatter fp8
        if (layer, kind) not in self.held:
            self.held[layer, kind] = raw.new_zeros(*raw.shape[:2], self.capacity, raw.shape[3])
        held = self.held[layer, kind].scatter_(2, positions[:, None, :, None].expand_as(raw), raw)
        return self.load(layer, kind, held.view(stored.dtype))


def _attend(
    module: Any, q: Tensor, k: Tensor, v: Tensor, _: object, *, step: Any, **options: Any
) -> tuple[Tensor, None]:
    cache, fault, positions, visible = step
    layer, dtype = module.layer_idx, q.dtype
    k, v = cache.append(layer, "k", k, positions), cache.append(layer, "v", v, positions)
    q = cache.load(layer, "q", cache.store(layer, "q", q))
    if fault.cache:
        k, v = fault.cache(layer, k, v, torch.arange(cache.capacity, device=k.device))
    k, v = (x.to(dtype).repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    out = torch.nn.functional.scaled_dot_product_attention(
        q.to(dtype), k, v, visible, scale=options.get("scaling")
    )
    return out.transpose(1, 2).contiguous(), None


class Model:
    """Load it once: it holds no state of a server's. Q is rounded too, as FlashAttention-3 does."""

    def __init__(
        self, folder: str | Path, device: str = "cpu", dtype: torch.dtype = torch.float32
    ) -> None:
        transformers.AttentionInterface.register("faulty-server", _attend)
        self.device = torch.device(device)
        self.network = transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype=dtype, attn_implementation="faulty-server"
        ).to(self.device)

    @torch.no_grad()
    def logits(
        self,
        rows: Sequence[Sequence[int]],
        scales: Sequence[LayerScales] = (),
        fault: Fault = SOUND,
    ) -> Tensor:
        """Teacher-forced, [rows, longest, vocab]. Without `scales`, nothing is quantised.

        The fault applies whatever its phases are.
        """
        return self.network.lm_head(self._prefill(rows, scales, fault, 0)[0])

    @torch.no_grad()
    def complete(
        self, requests: Sequence[Json], scales: Sequence[LayerScales], fault: Fault
    ) -> list[Json]:
        """One batch. Its requests all ask for the same number of tokens."""
        prompts, count = [request["prompt"] for request in requests], requests[0]["max_tokens"]
        rows, homes = _shared_rows(prompts) if count == 1 else (prompts, list(range(len(prompts))))
        now = fault.during("prefill")
        hidden, cache = self._prefill(rows, scales, now, count - 1)
        positions = torch.tensor([len(prompt) - 1 for prompt in prompts], device=self.device)
        hidden, steps = hidden[homes, positions], []
        most = max(request.get("logprobs") or 0 for request in requests)
        while True:
            logprobs = self.network.lm_head(hidden).float().log_softmax(-1)
            ids = (now.choose(logprobs) if now.choose else logprobs.argmax(-1))[:, None]
            listed = torch.cat([ids, logprobs.topk(most).indices], 1)
            steps.append((listed, logprobs.gather(1, listed)))
            if len(steps) == count:
                break
            now, positions = fault.during("decode"), positions + 1
            hidden = self._forward(ids, positions[:, None], cache, now)[:, 0]
        tokens, values = (torch.stack(part, 1).tolist() for part in zip(*steps, strict=True))
        return list(map(_reply, tokens, values))

    def _prefill(
        self, rows: Sequence[Sequence[int]], scales: Sequence[LayerScales], fault: Fault, room: int
    ) -> tuple[Tensor, _Cache]:
        ids = torch.nn.utils.rnn.pad_sequence([torch.as_tensor(row).long() for row in rows], True)
        by_layer = {own.layer: self._on_device(own) for own in scales}
        cache = _Cache(by_layer, ids.shape[1] + room)
        positions = torch.arange(ids.shape[1], device=self.device)[None]
        return self._forward(ids.to(self.device), positions, cache, fault), cache

    def _on_device(self, scales: LayerScales) -> dict[str, Tensor]:
        group = self.network.config.num_attention_heads // len(scales.q_scale)
        values = {"k": scales.k_scale, "v": scales.v_scale}
        values["q"] = tuple(scale for scale in scales.q_scale for _ in range(group))
        return {n: torch.tensor(x, device=self.device)[:, None, None] for n, x in values.items()}

    def _forward(self, ids: Tensor, positions: Tensor, cache: _Cache, fault: Fault) -> Tensor:
        visible = fault.visible(positions, torch.arange(cache.capacity, device=self.device))
        step = (cache, fault, positions, visible)
        with sdpa_kernel(_BACKENDS):
            return self.network.base_model(
                input_ids=ids, position_ids=positions, use_cache=False, step=step
            ).last_hidden_state


def _shared_rows(prompts: list[list[int]]) -> tuple[list[list[int]], list[int]]:
    """A prompt that starts a longer one is read off that one's pass, as from a prefix cache."""
    rows: list[list[int]] = []
    for prompt in sorted(prompts, key=len, reverse=True):
        if not any(row[: len(prompt)] == prompt for row in rows):
            rows.append(prompt)
    return rows, [[row[: len(prompt)] for row in rows].index(prompt) for prompt in prompts]


def _reply(tokens: list[list[int]], values: list[list[float]]) -> Json:
    """Each step lists its chosen token, then the likeliest."""
    top = [
        {f"token_id:{token}": value for token, value in zip(*step, strict=True)}
        for step in zip(tokens, values, strict=True)
    ]
    logprobs = {"token_logprobs": [step[0] for step in values], "top_logprobs": top}
    return {"choices": [{"token_ids": [step[0] for step in tokens], "logprobs": logprobs}]}


@contextmanager
def serving(
    model: Model, scales: Sequence[LayerScales], fault: Fault = SOUND, port: int = 0
) -> Iterator[str]:
    """Yield the URL of a server on the loopback. Requests that arrive together are batched."""
    waiting: queue.SimpleQueue[tuple[Json, Future[Json]]] = queue.SimpleQueue()
    stopped = threading.Event()

    def batch_of(item: tuple[Json, Future[Json]]) -> tuple[int, int]:
        """Padding costs a GPU less than another batch does, and a CPU more."""
        size = len(item[0]["prompt"]).bit_length() if model.device.type == "cpu" else 0
        return item[0]["max_tokens"], size

    def work() -> None:
        while not stopped.is_set():
            gathered = []
            with suppress(queue.Empty):
                while True:
                    gathered.append(waiting.get(timeout=_GATHER_SECONDS))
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
