"""The little of vLLM's interface that `verify --run` uses, with faults that a test can switch on.

STAND_IN holds them, as a JSON object. The scales come from the checkpoint, and the answers are
seeded noise. benchmarks/observed.py runs the real engine.
"""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace as Thing

import numpy as np

FAULTS = json.loads(os.environ["STAND_IN"])
__version__ = FAULTS.get("version", "0.36.0")
VOCABULARY = 264
# A value's bytes, and a decode step's seconds on a clock that only this module moves.
CACHES = {"bfloat16": (2, 0.004), "fp8": (1, 0.003), "int4_per_token_head": (0.5, 0.01)}
CLOCK = [0.0]
time.perf_counter = lambda: CLOCK[0]


def note(**facts):
    with Path(FAULTS["notes"]).open("a") as file:
        print(json.dumps(facts), file=file)


class SamplingParams(Thing):
    if __version__.startswith("0.24"):
        _validate_spec_decode = "It refuses logit_bias."


class EngineArgs:
    @staticmethod
    def add_cli_args(parser):
        parser.add_argument("--kv-cache-dtype", default="auto")
        parser.add_argument("--kv-cache-dtype-skip-layers", nargs="+", default=[])
        parser.add_argument("--tensor-parallel-size", "-tp", type=int, default=1)
        parser.add_argument("--max-model-len", type=int, default=FAULTS.get("length", 512))
        parser.add_argument("--max-num-seqs", type=int)
        parser.add_argument("--data-parallel-size", "-dp", type=int, default=1)
        parser.add_argument("--enable-lora", action="store_true")
        for flag in ("--speculative-config", "--kv-transfer-config"):
            parser.add_argument(flag, type=json.loads)
        for flag in ("--model", "--hf-token", "--attention-backend", "--otlp-traces-endpoint"):
            parser.add_argument(flag)
        return parser

    @staticmethod
    def from_cli_args(parsed):
        return parsed


class LLM:
    @staticmethod
    def from_engine_args(args):
        llm = LLM()
        llm.args, llm.is_reference = args, args.kv_cache_dtype == "bfloat16"
        worker = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
        note(pids=[os.getpid(), worker.pid], args=vars(args), environment=dict(os.environ))
        if args.kv_cache_dtype in FAULTS.get("refuses", ()):
            raise ValueError("No valid attention backend found")
        llm.cache = args.kv_cache_dtype.replace("auto", "fp8")
        llm.size, llm.seconds = CACHES.get(llm.cache, (1, 0.006))
        llm.seconds = FAULTS.get("seconds", {}).get(llm.cache, llm.seconds)
        llm.fault("reference" if llm.is_reference else "start")
        llm.workers = [llm.worker(rank) for rank in range(args.tensor_parallel_size)]
        llm.adapter, llm.drafted, llm.forced = None, 0, 0
        return llm

    def worker(self, rank):
        from .v1.worker.gpu_worker import Worker

        module, name = self.args.worker_extension_cls.split(".")
        worker = type("Worker", (Worker, getattr(import_module(module), name)), {})()
        if FAULTS.get("meet"):
            self.meet()
        size = self.args.tensor_parallel_size
        worker.load, worker.model_runner = lambda: self.layers(rank, size), self.runner(size)
        worker.vllm_config = config = Thing(
            compilation_config=Thing(),
            model_config=Thing(dtype="torch.bfloat16", max_model_len=self.args.max_model_len),
            cache_config=Thing(block_size=16, num_gpu_blocks=100),
        )
        worker.load_model()
        self.modules = list(config.compilation_config.static_forward_context.values())
        note(scales=[float(layer.kept.max()) for layer in self.modules])
        return worker

    def get_metrics(self):
        assert not self.args.disable_log_stats
        rate = 0.75 if self.is_reference else FAULTS.get("acceptance", 0.7)
        counts = {"draft": self.drafted + self.forced, "accepted": rate * self.drafted}
        return [Thing(name=f"vllm:spec_decode_num_{n}_tokens", value=x) for n, x in counts.items()]

    def fault(self, stage):
        match FAULTS.get(stage):
            case "raise":
                raise ValueError("No valid attention backend found")
            case "twice":
                try:
                    raise MemoryError("out of memory\nSearch for it.")
                finally:
                    raise RuntimeError("illegal state")
            case "worker":
                print("(Worker_TP1 pid=7) ERROR 01-01 [executor.py:9] MemoryError: rank 1 is full")
                raise RuntimeError("WorkerProc initialization failed")
            case "crash":
                os.kill(os.getpid(), signal.SIGSEGV)
            case "hang":
                time.sleep(600)

    def collective_rpc(self, method):
        return [getattr(worker, method)() for worker in self.workers]

    def runner(self, ranks):
        page = int(16 * 128 * self.size) // ranks
        spec = Thing(page_size_bytes=page, block_size=16, tokens_per_state=1)
        specs = dict.fromkeys(self.layers(0, ranks), spec)
        group = Thing(kv_cache_specs=specs, manager_config=Thing(params=Thing()))
        return Thing(kv_cache_config=Thing(kv_cache_groups=[group]))

    def meet(self):
        """As older releases do. The port stays free only if the store is not a TCP one."""
        import torch

        with socket.create_server(("127.0.0.1", 0)) as taken:
            address = f"tcp://127.0.0.1:{taken.getsockname()[1]}"
            torch.distributed.init_process_group("gloo", init_method=address, rank=0, world_size=1)

    def layers(self, rank, size):
        layers = self.layers_of(self.args.model, FAULTS.get("drops"), rank, size)
        if draft := (self.args.speculative_config or {}).get("model"):
            own = self.layers_of(draft, FAULTS.get("drops_draft"), rank, size)
            layers |= {f"draft_model.{name}": layer for name, layer in own.items()}
        return layers

    def layers_of(self, model, drops, rank, size):
        import torch
        from safetensors.torch import load_file

        shard = Path(model, "model-kv-scales.safetensors")
        stored = load_file(shard) if shard.exists() and not drops else {}
        backend = Thing(get_name=lambda: self.args.attention_backend or "FLASH_ATTN")
        layers = {}
        for number in FAULTS.get("layers", (0, 1)):
            module = f"model.layers.{number}.self_attn"
            cache = self.args.kv_cache_dtype.replace("auto", "fp8")
            skipped = str(number) in self.args.kv_cache_dtype_skip_layers
            layer = Thing(kv_cache_dtype="auto" if skipped else cache, _k_scale=torch.ones(1))
            layer.get_attn_backend = lambda: backend
            for kind in "qkv":
                scale = stored.get(f"{module}.{kind}_scale", torch.ones(1)).flatten()
                if len(scale) > 1:
                    scale = scale.view(2, -1).amax(1).chunk(size)[rank]
                setattr(layer, f"{kind}_scale", scale)
            layers[f"{module}.attn"] = layer
        return layers

    def step(self, tokens, phase, generated=0, row=0):
        """The log-probabilities after `tokens`, of which so many were generated in this row."""
        random = np.random.default_rng([len(tokens), tokens[-1], len(self.adapter or "")])
        logits, noise = random.normal(size=(2, VOCABULARY))
        if not self.is_reference:
            faulty = phase in FAULTS.get("noisy", ()) and len(tokens) > FAULTS.get("after", 0)
            faulty &= generated >= FAULTS.get("generated", 0) and row == FAULTS.get("row", row)
            faulty &= self.adapter == FAULTS.get("adapter", self.adapter)
            faulty |= self.cache in FAULTS.get("lossy", ()) or self.is_misread
            logits += noise * (FAULTS.get("noise", 3) if faulty else 0.02)
        logits *= FAULTS.get("sharpness", 0.5)
        return logits - np.logaddexp.reduce(logits)

    def generate(self, prompts, options, use_tqdm, lora_request=None):
        self.fault("score")
        if lora_request and not self.args.enable_lora:
            raise ValueError("Got lora_request but LoRA is not enabled")
        self.adapter = lora_request
        self.is_misread = any(not layer._k_scale.equal(layer.kept) for layer in self.modules)
        if not isinstance(options, list):  # it is being timed
            longest = max(len(prompt["prompt_token_ids"]) for prompt in prompts)
            assert longest + options.max_tokens <= self.args.max_model_len
            CLOCK[0] += 1 + self.seconds * (options.max_tokens - 1)
            return []
        pairs = enumerate(zip(prompts, options, strict=True))
        return [self.reply(prompt["prompt_token_ids"], own, row) for row, (prompt, own) in pairs]

    def reply(self, prompt, options, row):
        assert len(prompt) + options.max_tokens <= self.args.max_model_len
        random = np.random.default_rng(options.seed) if options.temperature else None
        forced = [0] if FAULTS.get("ignores_bias") else list(getattr(options, "logit_bias", [0]))
        new, steps = [], []
        while len(new) < min(options.max_tokens, FAULTS.get("most_tokens", np.inf)):
            logprobs = self.step(prompt + new, "decode" if new else "prefill", len(new), row)
            new.append(int(random.choice(VOCABULARY, p=np.exp(logprobs))) if random else forced[0])
            ids = listed(logprobs, new[-1], options.logprobs)
            steps.append({n: Thing(logprob=logprobs[n]) for n in ids})
        drafts = (len(new) - 1) * FAULTS.get("drafts", 1)
        if hasattr(options, "logit_bias"):  # a draft knows nothing of it, and is rejected
            self.forced += drafts
        else:
            self.drafted += drafts
        flat = Thing(token_ids=[], logprobs=[])
        for n in range(1, len(prompt) if getattr(options, "flat_logprobs", False) else 0):
            logprobs = self.step(prompt[:n], "prefill")
            flat.token_ids += (ids := listed(logprobs, prompt[n], options.prompt_logprobs))
            flat.logprobs += logprobs[ids].tolist()
        return Thing(prompt_logprobs=flat, outputs=[Thing(logprobs=steps, token_ids=new)])


def listed(logprobs, token, count):
    return [token, *np.argsort(-logprobs)[:count].tolist()]


if FAULTS.get("interface") == "other":
    del LLM.collective_rpc
