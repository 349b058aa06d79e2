"""The cache formats on the real vLLM: their error and size against kvcalib's, and their speed.

    python -m benchmarks.formats check SCRATCH --setup '. DIR/env.sh'
    python -m benchmarks.formats speed SCRATCH --setup '. DIR/env.sh'

`check` exits 1 if a simulated KL is over 20% from the observed one, or a predicted size is not the
allocated one. `speed` needs the GPU to itself, and prints engines/vllm/speed.py's figures.
The cases run side by side, and each one's logs are kept in $OUT, or else in SCRATCH/logs.
"""

import argparse
import json
import os
import re
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from kvcalib.engines.vllm.speed import TIMINGS
from kvcalib.evaluation.process.ask import LENGTH, NEW_TOKENS, SEQUENCES
from kvcalib.evaluation.process.running import local_environment
from kvcalib.evaluation.process.vllm import VLLM
from testkit.models.tiny import save_model
from testkit.texts import save_rows

from .live import EAGER, MODEL
from .observed import CACHE_BYTES, SHARING, interpreter
from .table import write_csv

CACHES = ("fp8", "fp8_per_token_head", "int8_per_token_head", "int4_per_token_head")
_TOLERANCE = 0.2
_LONG = {"max_position_embeddings": 16384, "head_dim": 128, "hidden_size": 512}
_MLA = {"hidden_size": 256, "num_attention_heads": 16, "num_key_value_heads": 16, "head_dim": 64}
_MLA |= {"q_lora_rank": 128, "first_k_dense_replace": 2, "num_nextn_predict_layers": 0}
_WINDOWED = {"sliding_window": 1024, "layer_types": ["sliding_attention", "full_attention"]}
_HYBRID = {"layer_types": ["conv", "full_attention"], "conv_dim": 512, "block_dim": 512}
TINY: dict[str, tuple[str, dict[str, Any]]] = {
    "windowed": ("gemma3_text", _LONG | _WINDOWED),
    "mla": ("deepseek_v3", _MLA),
    "hybrid": ("lfm2", _LONG | _HYBRID),
}
# Eight of Llama 8B's layers.
_TIMED_MODEL = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "dtype": "bfloat16"}
_TIMED_MODEL |= {"num_hidden_layers": 8, "hidden_size": 4096, "intermediate_size": 14336}
_TIMED_MODEL |= {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256}
_TIMED_MODEL |= {"max_position_embeddings": 16384}

Outcome = tuple[bool, str]


@dataclass(frozen=True)
class Bench:
    scratch: Path
    logs: Path
    setup: str
    seconds: int

    def kvcalib(self, name: str, command: str, *arguments: object) -> dict[str, Any]:
        words = [sys.executable, "-m", "kvcalib", command, "--json", *map(str, arguments)]
        document, log = self.logs / f"{name}.json", self.logs / f"{name}.err"
        with document.open("w") as out, log.open("w") as err:
            subprocess.run(words, stdout=out, stderr=err, timeout=self.seconds, check=False)
        result = json.loads(document.read_text())
        if not result["engines"] or not result["engines"]["vllm"]["loads"]:
            raise RuntimeError(" ".join(finding["message"] for finding in result["findings"]))
        return result

    def on_engine(self, name: str, command: str, *arguments: object) -> dict[str, Any]:
        (log := self.logs / f"{name}.vllm.log").write_text("")
        python = interpreter(self.scratch / f"{name}.sh", f"{self.setup}\nexec >>'{log}' 2>&1")
        run = ["--run", "--engine-python", python, "--", *f"{SHARING} {EAGER}".split()]
        return self.kvcalib(name, command, *arguments, *run)

    def size(self, name: str, model: object, cache: str, *flags: object) -> tuple[Outcome, Any]:
        """The pool's figure is vLLM's own, and includes its blocks' rounding and its padding."""
        launch = ("verify", model, "--kv-cache-dtype", cache)
        predicted = self.kvcalib(f"{name}-static", *launch, "--static")["capacity"]
        result = self.on_engine(name, *launch, *flags)
        ours, theirs = (
            (each["bytes_per_token"], each["bytes_per_token_16bit"])
            for each in (predicted, result["capacity"])
        )
        log = (self.logs / f"{name}.vllm.log").read_text()
        tokens = re.findall(r"KV cache size: ([\d,]+) tokens", log)
        pool = [round(CACHE_BYTES / int(count.replace(",", ""))) for count in tokens]
        words = f"bytes a token (and in 16 bits) {ours}, allocated {theirs}, whole pool {pool}"
        return (ours == theirs and result["capacity"]["observed"], words), result

    def error(self, model: str, cache: str) -> Outcome:
        (right, words), result = self.size(cache, model, cache)
        ours, theirs = result["quality"]["kl"], result["observation"]["kl"]
        off = ours / theirs - 1
        figures = f"KL {ours:.5f} simulated, {theirs:.5f} observed ({off:+.0%})"
        return right and abs(off) <= _TOLERANCE, f"{figures}; {words}"

    def compare(self, model: str) -> Outcome:
        """For the GPU that serves every format."""
        rows = self.kvcalib("compare", "compare", model, "--gpu", "b200")["candidates"]
        figures = ", ".join(f"{row['name']} {row['kl']:.5f}" for row in rows)
        return len(rows) == 6 and all(0 <= row["kl"] < 1 for row in rows), figures

    def compare_on_engine(self, model: str) -> Outcome:
        flags = ("--cache", "fp8", "--samples", 3, "--max-length", 256)
        (row,) = self.on_engine("compare-run", "compare", model, *flags)["candidates"]
        return row["recommended"] and bool(row["speed"]), f"KL {row['kl']:.5f}, {row['speed']}"


def check(bench: Bench, model: str, only: list[str] | None) -> bool:
    rows = np.random.default_rng(0).integers(0, 256, (2, 300)).tolist()
    few = ("--data", save_rows(bench.scratch / "ids.jsonl", rows), "--device", "cpu")

    def tiny(name: str) -> Outcome:
        return bench.size(name, bench.scratch / name, "fp8", *few)[0]

    for name, (model_type, settings) in TINY.items():
        save_model(bench.scratch / name, model_type, **settings)
    cases: dict[str, Callable[[], Outcome]] = {c: partial(bench.error, model, c) for c in CACHES}
    cases |= {name: partial(tiny, name) for name in TINY}
    cases["compare"] = partial(bench.compare, model)
    cases["compare-run"] = partial(bench.compare_on_engine, model)

    def run(name: str) -> bool:
        try:
            right, words = cases[name]()
        except Exception as error:
            right, words = False, f"{type(error).__name__}: {error}"[:600]
        print(f"{name:20} {'right' if right else 'WRONG'}  {words}", flush=True)
        return right

    with ThreadPoolExecutor(len(cases)) as pool:
        return all([*pool.map(run, only or cases)])


def speed(bench: Bench) -> bool:
    """The engines start together, and are then timed one by one."""
    (bench.scratch / "config.json").write_text(json.dumps(_TIMED_MODEL))
    python = interpreter(bench.scratch / "python.sh", bench.setup)
    script, (short, long), rows = Path(__file__).with_name("timed_engine.py"), NEW_TOKENS, []
    with ExitStack() as stack:
        engines = {}
        for cache in TIMINGS:
            command = ["timeout", "-sKILL", bench.seconds, python, script, bench.scratch, cache]
            engines[cache] = stack.enter_context(
                subprocess.Popen(
                    list(map(str, [*command, SEQUENCES, LENGTH, short, long])),
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=stack.enter_context((bench.logs / f"speed-{cache}.log").open("w")),
                    env=local_environment(VLLM),
                    bufsize=0,
                )
            )
        ready = [cache for cache, engine in engines.items() if engine.stdout.readline()]
        for cache, engine in engines.items():
            if not (cache in ready and (line := engine.communicate(b"go\n")[0])):
                print(f"{cache}: no figures; see its log", flush=True)
                continue
            prefill, before, after = json.loads(line)
            row = {
                "cache": cache.value,
                "prefill_tokens_per_second": round(SEQUENCES * LENGTH / prefill),
                "decode_step_ms": round(1000 * (after - before) / (long - short), 2),
            }
            print(*(f"{key} {value}" for key, value in row.items()), sep=", ", flush=True)
            rows.append(row)
    if rows:
        write_csv(bench.logs / "speed.csv", rows)
    return len(rows) == len(TIMINGS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("mode", choices=("check", "speed"))
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--setup", default="", help="shell code that puts vLLM on python3's path")
    parser.add_argument("--seconds", type=int, default=180, help="the most for any one command")
    parser.add_argument("--cases", nargs="+", metavar="NAME")
    options = parser.parse_args()
    scratch = options.scratch.resolve()
    logs = Path(os.environ.get("OUT") or scratch / "logs")
    for folder in (scratch, logs):
        folder.mkdir(parents=True, exist_ok=True)
    bench = Bench(scratch, logs, options.setup, options.seconds)
    right = speed(bench) if options.mode == "speed" else check(bench, options.model, options.cases)
    sys.exit(not right)


if __name__ == "__main__":
    main()
