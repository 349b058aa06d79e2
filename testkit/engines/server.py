"""A small OpenAI-compatible server: stock transformers over a paged fp8 cache and the reference."""

import json
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch
import transformers

from kvcalib.attention import reference

PAGE = 16


class Engine:
    """`misreads(phase, prompt, cached)` says when to read the cache without its scales.

    `choose(logprobs)` picks each greedy token. Its log-probability is reported truly.
    """

    def __init__(
        self, model, layers, misreads=lambda phase, prompt, cached: False, choose=torch.argmax
    ):
        transformers.AttentionInterface.register("test-server", attend)
        self.model = transformers.AutoModelForCausalLM.from_pretrained(
            model, dtype=torch.float32, attn_implementation="test-server"
        )
        self.layers, self.misreads, self.choose = layers, misreads, choose
        self.prompts, self.prefills = [], []
        self.lock = threading.Lock()

    def __call__(self, method, path, headers, request):
        if method == "GET":
            return 200, {"data": [{"id": "tiny"}]}
        assert (path, request["model"]) == ("/v1/completions", "tiny")
        seed = request["seed"] if request["temperature"] else None
        with self.lock, torch.no_grad():
            steps = list(self.generate(request["prompt"], request["max_tokens"], seed))
        tops = (logprobs.topk(request["logprobs"]) for _, logprobs in steps)
        scores = {
            "token_logprobs": [logprobs[token].item() for token, logprobs in steps],
            "top_logprobs": [
                {f"token_id:{i}": p for p, i in zip(ps.tolist(), ids.tolist(), strict=True)}
                for ps, ids in tops
            ],
        }
        return 200, {"choices": [{"token_ids": [token for token, _ in steps], "logprobs": scores}]}

    def generate(self, prompt, count, seed):
        random = None if seed is None else torch.Generator().manual_seed(seed)
        cached = any(earlier[:128] == prompt[:128] for earlier in self.prompts if len(prompt) > 128)
        self.prompts.append(prompt)
        state = {"caches": {}, "layers": self.layers, "length": 0, "most": len(prompt) + count}
        state["misread"] = self.misreads("prefill", prompt, cached)
        logits = self.earlier_logits(prompt, state["misread"]) if count == 1 else None
        if logits is None:
            logits = self.forward(prompt, state)
            self.prefills.append((prompt, state["misread"], logits))
        for step in range(count):
            logprobs = logits[-1].log_softmax(-1)
            drawn = random and logprobs.exp().multinomial(1, generator=random)
            token = int(drawn if random else self.choose(logprobs))
            yield token, logprobs
            if step + 1 < count:
                state["misread"] = self.misreads("decode", prompt, cached)
                logits = self.forward([token], state)

    def earlier_logits(self, prompt, misread):
        """Most prompts start an earlier one, and tests would be slow without this."""
        for earlier, was_misread, logits in self.prefills:
            if was_misread == misread and earlier[: len(prompt)] == prompt:
                return logits[: len(prompt)]
        return None

    def forward(self, tokens, state):
        positions = torch.arange(state["length"], state["length"] + len(tokens))
        state["length"] += len(tokens)
        inputs = {"input_ids": torch.tensor([tokens]), "position_ids": positions[None]}
        return self.model(**inputs, use_cache=False, state=state).logits[0]


def as_sglang(length, version="1.0.1", cache="fp8_e4m3", has_generate=True):
    """An `Engine`'s front end, with SGLang's pages and limits."""
    model = {"id": "tiny", "owned_by": "sglang", "parent": None, "max_model_len": length}
    info = {"version": version, "kv_cache_dtype": cache, "max_total_num_tokens": 4096}
    pages = {"/v1/models": {"data": [model]}, "/server_info": info}

    def answer(engine, method, path, headers, request):
        if method == "GET" or (path == "/generate" and not has_generate):
            return (200, pages[path]) if path in pages else (404, {"detail": "Not Found"})
        if path == "/generate":
            options = request["sampling_params"]
            request = options | {
                "model": "tiny",
                "prompt": request["input_ids"],
                "max_tokens": options["max_new_tokens"],
                "seed": options.get("sampling_seed"),
                "logprobs": request["top_logprobs_num"],
            }
        if len(request["prompt"]) + max(request["max_tokens"], 6) > length:
            return 400, {"error": {"message": f"The maximum context length is {length} tokens."}}
        _, reply = engine(method, "/v1/completions", headers, request)
        (choice,) = reply["choices"]
        scores = choice["logprobs"]
        tops = [
            [[p, int(name.removeprefix("token_id:")), None] for name, p in top.items()]
            for top in scores["top_logprobs"]
        ]
        if path != "/generate":
            scores["top_logprobs"] = [{chr(token): p for p, token, _ in top} for top in tops]
            return 200, reply
        chosen = zip(scores["token_logprobs"], choice["token_ids"], strict=True)
        own = [[p, token, None] for p, token in chosen]
        return 200, {"meta_info": {"output_token_logprobs": own, "output_top_logprobs": tops}}

    return answer


def attend(module, q, k, v, mask, *, state, **options):
    q, k, v = (x[0].transpose(0, 1).contiguous() for x in (q, k, v))
    own, length = state["layers"][module.layer_idx], state["length"]
    scales = {f"{kind}_scale": torch.tensor(own.of(kind)) for kind in "kv"}
    pages = -(-state["most"] // PAGE)
    empty = torch.zeros(pages, k.shape[1], PAGE, 2 * k.shape[2], dtype=torch.float8_e4m3fn)
    cache = state["caches"].setdefault(module.layer_idx, empty)
    reference.write_cache(k, v, cache, torch.arange(length - len(q), length), **scales)
    if state["misread"]:
        scales = dict.fromkeys(scales, torch.ones(1))
    where = torch.arange(len(cache))[None], torch.tensor([0, len(q)]), torch.tensor([length])
    limits = {"max_query_len": len(q), "max_seq_len": length}
    out = reference.paged_attention(
        q, cache, *where, q_scale=torch.tensor(own.q_scale), **limits, **scales
    )
    return out[None], None


@contextmanager
def serve(answer):
    """Serve `answer(method, path, headers, body) -> (status, JSON[, headers])` on the loopback."""

    class Handler(BaseHTTPRequestHandler):
        def respond(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, reply, *more = answer(
                self.command, self.path, self.headers, json.loads(body or "null")
            )
            data = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
            self.send_response(status)
            for name, value in {"Content-Length": len(data), **(more[0] if more else {})}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(data)

        do_GET = do_POST = respond

        def log_message(self, *arguments):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 128

        def handle_error(self, request, client_address):
            if not isinstance(sys.exception(), ConnectionError):  # a client may give up
                super().handle_error(request, client_address)

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def canned(**choice):
    """A server with one model, and this answer to every prompt."""

    def answer(method, path, headers, request):
        return 200, {"data": [{"id": "tiny"}]} if method == "GET" else {"choices": [choice]}

    return answer
