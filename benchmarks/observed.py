"""`verify --run` on real vLLMs: sound launches must pass, and faulty ones fail.

    python -m benchmarks.observed SCRATCH --setup '. NEW/env.sh' [--older '. OLD/env.sh']

The cases share one GPU. Each result, and each engine's log, is kept in --logs. Meanwhile it watches
what the engines listen on, and it kills one check to see that no process outlives it.
"""

import argparse
import json
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch

import kvcalib
from kvcalib.findings import Code
from testkit.models.checkpoints import unlist
from testkit.models.tiny import save_model
from testkit.texts import save_rows

from .live import EAGER, MODEL, SOUND_CONTEXT, deepseek, shrunk

LARGER = "HuggingFaceTB/SmolLM2-360M-Instruct"
CACHE_BYTES = 1_500_000_000
_MEMORY = f"--gpu-memory-utilization 0.05 --kv-cache-memory-bytes {CACHE_BYTES}"
SHARING = f"{_MEMORY} --max-num-seqs 64"
_TRITON = f"{EAGER} --attention-backend TRITON_ATTN"
_NGRAM = {"method": "ngram", "num_speculative_tokens": 4, "prompt_lookup_max": 4}
_FAULTY = Path(__file__).parents[1] / "testkit/engines/faulty_engine.py"
_MOST_OFF = 0.15  # the predicted KL from the observed one
_MOST_APART = 0.05  # two observations of one launch
# The cases that `compare`'s rows must agree with.
_ROWS = {"fp8 with its scales": "config-file", "fp8 at 1.0": "dropped"}


@dataclass(frozen=True)
class Case:
    """`expected` is the code of a finding that it must have, or nothing if it must pass."""

    checkpoint: Path
    line: str = ""
    expected: str = ""
    flags: tuple[object, ...] = ("--context", SOUND_CONTEXT)
    fault: str = ""  # one of faulty_engine.py's
    command: str = "verify"


def interpreter(file: Path, setup: str, before: str = "", log: Path | None = None) -> Path:
    python = f'python3 {before} "$@"'
    last = f"{python} 2>&1 | tee -a '{log}'" if log else f"exec {python}"
    file.write_text(f"#!/bin/sh\n{setup}\n{last}\n")
    file.chmod(0o755)
    return file


@dataclass(frozen=True)
class Inputs:
    """Each is made when a case first needs it, while the earlier cases run."""

    scratch: Path
    model: str
    larger_model: str

    def calibrated(self, model: str | Path, name: str, **options: Any) -> Path:
        kvcalib.calibrate(model, self.scratch / name, no_verify=True, force=True, **options)
        return self.scratch / name

    @cached_property
    def sound(self) -> Path:
        return self.calibrated(self.model, "sound")

    @cached_property
    def larger(self) -> Path:
        return self.calibrated(self.larger_model, "larger")

    @cached_property
    def small(self) -> Path:
        return shrunk(self.sound, self.scratch / "small", 30)

    @cached_property
    def unlisted(self) -> Path:
        """The index omits the scales' shard, so vLLM runs at 1.0 and says nothing."""
        folder = shutil.copytree(self.sound, self.scratch / "unlisted", dirs_exist_ok=True)
        unlist(folder, "model-kv-scales.safetensors")
        return folder

    @cached_property
    def adapter(self) -> Path:
        """Random in both of its matrices, so that it changes K and V."""
        from peft import LoraConfig, get_peft_model
        from transformers import AutoModelForCausalLM

        torch.manual_seed(0)
        targets = ["q_proj", "k_proj", "v_proj", "o_proj"]
        config = LoraConfig(r=8, lora_alpha=4, target_modules=targets, init_lora_weights=False)
        adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(self.model), config)
        adapted.save_pretrained(self.scratch / "adapter", save_embedding_layers=False)
        return self.scratch / "adapter"

    @cached_property
    def config_file(self) -> Path:
        """Eager, on FlashAttention-3: the launch that compiles least."""
        file = self.scratch / "serve.yaml"
        file.write_text("enforce-eager: true\nattention-config:\n  flash_attn_version: 3\n")
        return file

    @cached_property
    def ids(self) -> tuple[object, ...]:
        rows = np.random.default_rng(0).integers(0, 256, (16, 500)).tolist()
        return "--data", save_rows(self.scratch / "ids.jsonl", rows)

    def mla(self) -> Path:
        return self.calibrated(deepseek(self.scratch / "deepseek"), "mla", method="amax")

    def alibi(self) -> Path:
        """kvcalib cannot run BLOOM, so it takes the scales of a model of the same shape."""
        twin = self.calibrated(save_model(self.scratch / "gpt2", "gpt2"), "twin")
        sizes = {"num_key_value_heads": 4, "initializer_range": 0.02}
        bloom = save_model(self.scratch / "bloom", "bloom", **sizes)
        kvcalib.apply(twin, bloom, self.scratch / "alibi", force=True)
        return self.scratch / "alibi"


def _speculating(**config: object) -> str:
    return f"--speculative-config {json.dumps(config, separators=(',', ':'))}"


def _lora(made: Inputs) -> str:
    return f"--enable-lora --lora-modules random={made.adapter}"


# Those with no line are vLLM's default launch: compiled, and with CUDA graphs.
CASES: dict[str, Callable[[Inputs], Case]] = {
    "sound": lambda made: Case(made.sound),
    "sound-eager": lambda made: Case(made.sound, EAGER),
    "sound-triton": lambda made: Case(made.sound, _TRITON),
    "config-file": lambda made: Case(made.sound, f"--config {made.config_file}"),
    "compare": lambda made: Case(
        made.sound,
        f"--config {made.config_file}",
        flags=("--context", SOUND_CONTEXT, "--cache", "fp8"),
        command="compare",
    ),
    "too-small": lambda made: Case(made.small, "", "engine-kl"),
    "too-small-eager": lambda made: Case(made.small, EAGER, "engine-kl"),
    "dropped": lambda made: Case(made.unlisted, f"--config {made.config_file}", "scale-dropped"),
    "ngram": lambda made: Case(made.sound, _speculating(**_NGRAM)),
    "ngram-eager": lambda made: Case(made.sound, f"{EAGER} {_speculating(**_NGRAM)}"),
    "lora": lambda made: Case(made.sound, _lora(made)),
    "lora-eager": lambda made: Case(made.sound, f"{EAGER} {_lora(made)}"),
    "draft": lambda made: Case(
        made.larger, f"{EAGER} {_speculating(model=str(made.sound), num_speculative_tokens=3)}"
    ),
    "read-without-scales": lambda made: Case(made.sound, EAGER, "engine-kl", fault="always"),
    "in-decode-only": lambda made: Case(made.sound, EAGER, "engine-kl", fault="in-decode"),
    "late-in-decode": lambda made: Case(made.sound, EAGER, "engine-kl", fault="late-in-decode"),
    "deepseek": lambda made: Case(
        made.mla(), f"{EAGER} --kv-cache-dtype fp8", "scales-ignored", made.ids
    ),
    "bloom": lambda made: Case(made.alibi(), _TRITON, flags=made.ids),
    "turboquant": lambda made: Case(made.sound, f"{EAGER} --kv-cache-dtype turboquant_k8v4"),
    "turboquant-3bit": lambda made: Case(
        made.sound, f"{EAGER} --kv-cache-dtype turboquant_3bit_nc", "engine-kl"
    ),
    "no-start": lambda made: Case(
        made.sound, "--attention-backend FLEX_ATTENTION", "engine-failure"
    ),
    "killed": lambda made: Case(made.sound, EAGER),
    "older-sound": lambda made: Case(made.sound),
    "older-too-small": lambda made: Case(made.small, EAGER, "engine-kl"),
}


def watch(process: subprocess.Popen[bytes], kill: bool) -> tuple[set[str], int]:
    """The addresses that its descendants listened on, and how many of those outlived it."""
    addresses, descendants = set(), set()
    while process.poll() is None:
        with suppress(psutil.Error):
            for child in psutil.Process(process.pid).children(recursive=True):
                descendants.add(child)
                addresses |= {c.laddr.ip for c in child.net_connections() if c.status == "LISTEN"}
        if kill and addresses:
            process.kill()
        time.sleep(1)
    _, alive = psutil.wait_procs(descendants, timeout=10)
    return addresses, sum(each.status() != psutil.STATUS_ZOMBIE for each in alive)


def check(name: str, case: Case, python: Path, logs: Path) -> bool:
    command = [sys.executable, "-m", "kvcalib", case.command, case.checkpoint, "--json"]
    command += [*case.flags, "--run", "--engine-python", python, "--"]
    command += f"{_MEMORY} {case.line}".split()
    command += ["--max-model-len", SOUND_CONTEXT] if "--context" in case.flags else []
    began = time.monotonic()
    with (logs / f"{name}.json").open("w") as out, (logs / f"{name}.err").open("w") as err:
        process = subprocess.Popen(list(map(str, command)), stdout=out, stderr=err)
        addresses, alive = watch(process, kill=name == "killed")
    contained = addresses <= {"127.0.0.1", "::1"} and not alive
    took = f"took {time.monotonic() - began:.0f} s"
    print(f"{name}: {took}, listened on {sorted(addresses)}, left {alive} processes", flush=True)
    if name == "killed":
        return contained and process.returncode < 0
    result = _result(logs, name)
    codes = {finding["code"] for finding in result.get("findings", ())}
    status = int(bool(case.expected) and Code(case.expected).severity == "error")
    figures = dict(_figures(name, result))
    right = process.returncode == status and case.expected in {"", *codes} and all(figures.values())
    print(f"{name}: {'right' if right else 'WRONG'}", *figures, sorted(codes), sep="; ", flush=True)
    return contained and right


def _result(logs: Path, name: str) -> dict[str, Any]:
    return json.loads((logs / f"{name}.json").read_text() or "{}")


def _figures(name: str, result: dict[str, Any]) -> Iterator[tuple[str, bool]]:
    """Each in words, and whether it is as this case needs."""
    if not (seen := result.get("observation")):
        return
    kl = float(seen["kl"])
    yield f"observed {kl:.4f}, in decode {float(seen['kl_decode']):.4f}", True
    if own := result["quality"]:
        off = float(own["kl"]) / kl - 1
        words = f"predicted {float(own['kl']):.4f} ({off:+.0%}), {float(own['kl_decode']):.4f}"
        yield words, abs(off) <= _MOST_OFF or "sound" not in name
    yield f"generated at {float(seen['kinds'][-1]['kl_decode']):.4f}", True
    if name.startswith(("ngram", "draft")):
        rates = seen["acceptance"] or 0, seen["acceptance_16bit"] or 0
        yield "accepted {:.3f}, and {:.3f} in 16 bits".format(*rates), all(rates)
    if name.startswith("lora"):  # the same KL would mean that the adapter was not applied
        adapted = float(seen["kinds"][-2]["kl"])
        yield f"{seen['kinds'][-2]['kind']} at {adapted:.4f}", abs(adapted / kl - 1) > 1e-4


def agrees(logs: Path, names: list[str]) -> bool:
    """Whether `compare --run` gave the figures of the separate checks."""
    rows = {row["name"]: row for row in _result(logs, "compare").get("candidates") or ()}
    gaps = []
    for row, name in ((row, name) for row, name in _ROWS.items() if name in names):
        if not (row in rows and (seen := _result(logs, name).get("observation"))):
            return False
        for key in ("kl", "kl_decode"):
            print(f"compare: {row}: {key} {rows[row][key]:.5f}, and {seen[key]:.5f} in {name}")
            gaps.append(abs(rows[row][key] / seen[key] - 1))
    return all(gap <= _MOST_APART for gap in gaps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--larger", default=LARGER, help="the model that --model drafts for")
    parser.add_argument("--setup", default="", help="shell code that puts vLLM on python3's path")
    parser.add_argument("--older", help="the same for an older release")
    parser.add_argument("--cases", nargs="+", choices=CASES, metavar="NAME")
    parser.add_argument("--logs", type=Path, help="by default, SCRATCH/logs")
    options = parser.parse_args()
    scratch, logs = options.scratch, options.logs or options.scratch / "logs"
    for folder in (scratch, logs):
        folder.mkdir(parents=True, exist_ok=True)
    names = options.cases or [name for name in CASES if options.older or "older" not in name]
    made, runs = Inputs(scratch, options.model, options.larger), []
    with ThreadPoolExecutor(len(names)) as pool:
        for name in names:
            case, setup = CASES[name](made), options.older if "older" in name else options.setup
            before = f"{_FAULTY} {case.fault}" if case.fault else ""
            python = interpreter(scratch / f"{name}.sh", setup, before, logs / f"{name}.vllm.log")
            runs.append(pool.submit(check, name, case, python, logs))
    agreed = "compare" not in names or agrees(logs, names)
    sys.exit(not (all(run.result() for run in runs) and agreed))


if __name__ == "__main__":
    main()
