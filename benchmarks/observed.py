"""`verify --run` on real vLLMs: sound launches must pass, and faulty ones fail.

    python -m benchmarks.observed SCRATCH --setup '. NEW/env.sh' [--older '. OLD/env.sh']

The cases share one GPU. Each result is kept in SCRATCH/logs. Meanwhile it watches what the engines
listen on, and it kills one check to see that no process outlives it.
"""

import argparse
import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil

import kvcalib
from kvcalib.findings import Code
from testkit.models.tiny import save_model
from testkit.texts import save_rows

from .live import EAGER, MODEL, SOUND_CONTEXT, deepseek, shrunk

CACHE_BYTES = 1_500_000_000
SHARING = f"--gpu-memory-utilization 0.05 --kv-cache-memory-bytes {CACHE_BYTES} --max-num-seqs 64"
_GRAPHS = '--compilation-config {"mode":0,"cudagraph_capture_sizes":[1,16]}'
_TRITON = f"{EAGER} --attention-backend TRITON_ATTN"
_FAULTY = Path(__file__).parents[1] / "testkit/engines/faulty_engine.py"


@dataclass(frozen=True)
class Case:
    """`expected` is the code of a finding that it must have, or nothing if it must pass."""

    checkpoint: Path
    python: Path
    expected: str = ""
    line: str = EAGER
    flags: tuple[object, ...] = ()


def interpreter(file: Path, setup: str, before: str = "") -> Path:
    file.write_text(f'#!/bin/sh\n{setup}\nexec python3 {before} "$@"\n')
    file.chmod(0o755)
    return file


def cases_in(scratch: Path, model: str, setup: str, older: str | None) -> dict[str, Case]:
    sound, mla, alibi = (scratch / name for name in ("sound", "mla", "alibi"))
    rows = np.random.default_rng(0).integers(0, 256, (16, 500)).tolist()
    ids = ("--data", save_rows(scratch / "ids.jsonl", rows))
    if not alibi.exists():
        quick = {"no_verify": True, "force": True}
        kvcalib.calibrate(model, sound, **quick)
        kvcalib.calibrate(deepseek(scratch / "deepseek"), mla, method="amax", **quick)
        # kvcalib cannot run BLOOM, so it takes the scales of a model of the same shape.
        twin = kvcalib.calibrate(save_model(scratch / "gpt2", "gpt2"), scratch / "twin", **quick)
        bloom = save_model(
            scratch / "bloom", "bloom", num_key_value_heads=4, initializer_range=0.02
        )
        kvcalib.apply(twin.output, bloom, alibi)
    small, new = shrunk(sound, scratch / "small", 30), interpreter(scratch / "new", setup)
    faulty = {
        when: interpreter(scratch / when, setup, f"{_FAULTY} {when}")
        for when in ("always", "in-decode", "late-in-decode")
    }
    cases = {
        "sound": Case(sound, new, line=_GRAPHS),
        "sound-triton": Case(sound, new, line=_TRITON),
        "too-small": Case(small, new, "engine-kl"),
        "read-without-scales": Case(sound, faulty["always"], "engine-kl"),
        "in-decode-only": Case(sound, faulty["in-decode"], "engine-kl"),
        "late-in-decode": Case(sound, faulty["late-in-decode"], "engine-kl"),
        "deepseek": Case(mla, new, "scales-ignored", f"{EAGER} --kv-cache-dtype fp8", ids),
        "bloom": Case(alibi, new, line=_TRITON, flags=ids),
        "turboquant": Case(sound, new, line=f"{EAGER} --kv-cache-dtype turboquant_k8v4"),
        "turboquant-3bit": Case(
            sound, new, "engine-kl", f"{EAGER} --kv-cache-dtype turboquant_3bit_nc"
        ),
        "no-start": Case(sound, new, "engine-failure", "--attention-backend FLEX_ATTENTION"),
        "killed": Case(sound, new),
    }
    if older:
        old = interpreter(scratch / "old", older)
        cases["older-sound"] = Case(sound, old, line=_GRAPHS)
        cases["older-too-small"] = Case(small, old, "engine-kl")
    return cases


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


def check(name: str, case: Case, logs: Path) -> bool:
    command = [sys.executable, "-m", "kvcalib", "verify", case.checkpoint, "--json", *case.flags]
    command += [] if case.flags else ["--context", SOUND_CONTEXT]
    command += ["--run", "--engine-python", case.python, "--", *f"{SHARING} {case.line}".split()]
    with (logs / f"{name}.json").open("w") as out, (logs / f"{name}.err").open("w") as err:
        process = subprocess.Popen(list(map(str, command)), stdout=out, stderr=err)
        addresses, alive = watch(process, kill=name == "killed")
    contained = addresses <= {"127.0.0.1", "::1"} and not alive
    print(f"{name}: listened on {sorted(addresses)}, and left {alive} processes", flush=True)
    if name == "killed":
        return contained and process.returncode < 0
    result = json.loads((logs / f"{name}.json").read_text())
    codes = {finding["code"] for finding in result["findings"]}
    status = int(bool(case.expected) and Code(case.expected).severity == "error")
    right = process.returncode == status and case.expected in {"", *codes}
    figures = [
        f"{label} {part['kl']:.4f}, in decode {part['kl_decode']:.4f}"
        for label, key in (("observed", "observation"), ("predicted", "quality"))
        if (part := result.get(key))
    ]
    if seen := result.get("observation"):
        kl = float(seen["kinds"][-1]["kl_decode"])
        figures.append(f"{seen['generated_tokens']} generated at {kl:.4f}")
    print(f"{name}: {'right' if right else 'WRONG'}", *figures, sorted(codes), sep="; ", flush=True)
    return contained and right


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--setup", default="", help="shell code that puts vLLM on python3's path")
    parser.add_argument("--older", help="the same for an older release")
    parser.add_argument("--cases", nargs="+", metavar="NAME")
    options = parser.parse_args()
    (logs := options.scratch / "logs").mkdir(parents=True, exist_ok=True)
    cases = cases_in(options.scratch, options.model, options.setup, options.older)
    with ThreadPoolExecutor(len(cases)) as pool:
        runs = [pool.submit(check, name, cases[name], logs) for name in options.cases or cases]
    sys.exit(not all(run.result() for run in runs))


if __name__ == "__main__":
    main()
