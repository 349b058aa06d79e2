"""Serve kvcalib's outputs with the real vLLM, and see what `verify --server` makes of each.

    python -m benchmarks.live [SCRATCH] [--model MODEL] [--rounds N | --mla] [--setup SHELL_CODE]
        [--backends NAME ...] [--flags=--enforce-eager]

`--rounds` checks sound and bad servers with N seeds each, and exits 1 on a wrong verdict. Every gap
goes to live-gaps.jsonl, which lies with the servers' logs in $OUT, or else in SCRATCH. Without
`--rounds`, it serves the printed command, and the one that skips the advised layers.
"""

import argparse
import json
import multiprocessing
import os
import shutil
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path

import torch

import kvcalib
from kvcalib.evaluation.server.gaps import share_of_limit
from testkit.models.tiny import edit_tensors, save_model

from .servers import Served, serving

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EAGER = "--enforce-eager"
SOUND_CONTEXT = 2048  # beyond it, fp8 costs this model more than the limit even with sound scales
TRANSFORMERS = "--model-impl transformers"


def shrunk(folder: Path, output: Path, factor: float) -> Path:
    shutil.copytree(folder, output, dirs_exist_ok=True)
    edit_tensors(
        output / "model-kv-scales.safetensors",
        lambda scales: scales.update({name: scale / factor for name, scale in scales.items()}),
    )
    return output


def deepseek(folder: Path) -> Path:
    """A tiny MLA model whose cache reaches thousands, so that it answers well only with scales."""
    sizes = {"hidden_size": 256, "num_attention_heads": 16, "num_key_value_heads": 16}
    sizes |= {"q_lora_rank": 128, "first_k_dense_replace": 2, "head_dim": 64}
    save_model(folder, "deepseek_v3", **sizes, num_nextn_predict_layers=0)

    def rescale(weights: dict[str, torch.Tensor]) -> None:
        for layer in range(2):
            part = f"model.layers.{layer}.self_attn"
            weights[f"{part}.kv_a_layernorm.weight"] *= 2048
            weights[f"{part}.kv_b_proj.weight"] /= 2048
            weights[f"{part}.kv_a_proj_with_mqa.weight"][512:] *= 2048
            weights[f"{part}.q_b_proj.weight"].view(16, 192, -1)[:, 128:] /= 2048

    edit_tensors(folder / "model.safetensors", rescale)
    return folder


def check(name: str, server: Served, checkpoint: Path) -> None:
    try:
        server.wait()
        result = kvcalib.verify(checkpoint, server=server.url)
    except (kvcalib.KvcalibError, RuntimeError) as error:
        print(f"{name}: no verdict: {error}")
        return
    print(f"{name}: {verdict(result)}; {worst(result)}", flush=True)


def verdict(result: kvcalib.Result) -> str:
    codes = {f.code for f in result.findings if f.severity in ("error", "doubt")}
    return " ".join([result.verdict, *sorted(codes)])


def worst(result: kvcalib.Result) -> str:
    gap = max(result.server or (), key=share_of_limit)
    figures = f"{gap.gap:.4f} (ours {gap.own_gap:.4f}, limit {gap.limit:.4f})"
    return f"worst is {gap.prompts}, {gap.measure}: {figures}"


def calibrated(model: str | Path, output: Path) -> str:
    result = kvcalib.calibrate(model, output, force=True, no_verify=True, context=SOUND_CONTEXT)
    return result.engines["vllm"].serve_command


def serve_advice(model: str, scratch: Path, setup: str) -> None:
    """The printed command, and the one that skips the advised layers."""
    folder = scratch / "search"
    sound = calibrated(model, folder)
    advice = kvcalib.verify(folder, max_kl=0.009, context=SOUND_CONTEXT).advice
    assert advice is not None
    print("advised:", advice.skip_layers, f"KL {advice.kl:.4f}")
    commands = {"search": sound, "skip": advice.serve_command}
    with serving(commands, setup, scratch) as servers:
        for name, server in servers.items():
            check(name, server, folder)
        question = [{"role": "user", "content": "What is the capital of France?"}]
        reply = servers["search"].post("chat/completions", messages=question, max_tokens=24)
        print(commands["search"], "->", reply["choices"][0]["message"]["content"])


def serve_mla(scratch: Path, setup: str) -> None:
    command = f"{calibrated(deepseek(scratch / 'deepseek'), scratch / 'mla')} {EAGER}"
    commands = {
        "own-class": command,
        "transformers": f"{command} {TRANSFORMERS}",
        "transformers-bfloat16": f"{command} {TRANSFORMERS} --kv-cache-dtype bfloat16",
    }
    with serving(commands, setup, scratch) as servers:
        for name, server in servers.items():
            check(name, server, scratch / "mla")


@dataclass(frozen=True)
class Case:
    name: str
    backend: str
    command: str
    sound: bool


def cases_of(checkpoint: Path, too_small: Path, backends: list[str], flags: str) -> list[Case]:
    cases = []
    for backend in backends:
        for name, folder in (("sound", checkpoint), ("too-small", too_small)):
            result = kvcalib.verify(folder, static=True, backend=backend, context=SOUND_CONTEXT)
            command = f"{result.engines['vllm'].serve_command} {flags}"
            cases.append(Case(f"{name}-{backend}", backend, command, folder == checkpoint))
    return cases


def check_rounds(case: Case, server: Served, checkpoint: Path, rounds: int, gaps: Path) -> int:
    """The number of right verdicts. It warms its kernels up while the server starts."""
    kvcalib.verify(checkpoint, backend=case.backend, context=SOUND_CONTEXT)
    server.wait()
    right = 0
    for seed in range(rounds):
        start = time.monotonic()
        result = kvcalib.verify(checkpoint, server=server.url, backend=case.backend, seed=seed)
        right += verdict(result) == ("PASSED" if case.sound else "FAILED server-mismatch")
        run = {"server": case.name, "seed": seed}
        with gaps.open("ab", buffering=0) as file:  # one write, since the cases share the file
            file.write(
                "".join(f"{json.dumps(run | asdict(g))}\n" for g in result.server or ()).encode()
            )
        seconds = time.monotonic() - start
        print(
            f"{case.name} {seed}: {verdict(result)} in {seconds:.0f} s; {worst(result)}", flush=True
        )
    print(f"{case.name}: {result.server_info}", flush=True)
    return right


def serve_rounds(
    model: str, scratch: Path, setup: str, rounds: int, backends: list[str], flags: str
) -> bool:
    """Bad scales are served beside the sound checkpoint, so that only the live check can tell."""
    out, checkpoint = Path(os.environ.get("OUT", scratch)), scratch / "search"
    (gaps := out / "live-gaps.jsonl").write_text("")
    calibrated(model, checkpoint)
    cases = cases_of(checkpoint, shrunk(checkpoint, scratch / "too-small", 30), backends, flags)
    os.environ.setdefault("OMP_NUM_THREADS", "2")  # servers and checks share the cores
    with (
        ProcessPoolExecutor(len(cases), multiprocessing.get_context("spawn")) as pool,
        serving({case.name: case.command for case in cases}, setup, out) as servers,
    ):
        runs = {
            case.name: pool.submit(check_rounds, case, servers[case.name], checkpoint, rounds, gaps)
            for case in cases
        }
        for name, run in runs.items():
            print(f"{name}: {run.exception() or f'{run.result()} of {rounds} verdicts are right'}")
    return all(not run.exception() and run.result() == rounds for run in runs.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("scratch", type=Path, nargs="?")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rounds", type=int, help="check each server with this many seeds")
    parser.add_argument("--setup", default="", help="shell code that puts vllm on the path")
    parser.add_argument("--backends", nargs="+", default=["FLASH_ATTN", "TRITON_ATTN"])
    parser.add_argument("--flags", default="", help="more for each server of --rounds")
    parser.add_argument("--mla", action="store_true", help="serve a tiny DeepSeek instead")
    options = parser.parse_args()
    scratch = options.scratch or Path(tempfile.mkdtemp(prefix="kvcalib-live-"))
    scratch.mkdir(parents=True, exist_ok=True)
    if options.rounds:
        rounds = options.rounds, options.backends, options.flags
        sys.exit(not serve_rounds(options.model, scratch, options.setup, *rounds))
    elif options.mla:
        serve_mla(scratch, options.setup)
    else:
        serve_advice(options.model, scratch, options.setup)


if __name__ == "__main__":
    main()
