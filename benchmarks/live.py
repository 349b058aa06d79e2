"""Serve kvcalib's outputs with the real vLLM, and see what `verify --server` makes of each.

    python -m benchmarks.live SCRATCH [--mla] [--setup 'shell code that puts vllm on the path']

It also compares the servers' prompt log-probabilities with those of a bfloat16 cache.
"""

import argparse
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

import kvcalib
from tests.support.models import edit_tensors, save_model

from .servers import Served, serving
from .texts import cut, outside_texts

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EAGER = "--enforce-eager"
# Skipped layers crash eager FlashAttention; these are CUDA graphs without torch.compile.
GRAPHS = """--compilation-config '{"mode": 0, "cudagraph_capture_sizes": [1, 2, 4, 8]}'"""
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


def prompt_logprobs(server: Served, rows: list[list[int]]) -> np.ndarray:
    reply = server.post("completions", prompt=rows, max_tokens=1, prompt_logprobs=0)
    choices = sorted(reply["choices"], key=lambda choice: choice["index"])
    scored = zip(rows, (choice["prompt_logprobs"] for choice in choices), strict=True)
    return np.array(
        [[p[str(t)]["logprob"] for t, p in zip(r[1:], s[1:], strict=True)] for r, s in scored]
    )


def check(name: str, server: Served, checkpoint: Path) -> None:
    try:
        server.wait()
        result = kvcalib.verify(checkpoint, server=server.url)
    except (kvcalib.KvcalibError, RuntimeError) as error:
        print(f"{name}: no verdict: {error}")
        return
    sound = any(finding.code == "server-sound" for finding in result.findings)
    gaps = [
        f"{g.prompts} {g.gap:.3f} (ours {g.own_gap:.3f}, limit {g.limit:.3f})"
        for g in result.server or ()
    ]
    print(
        f"{name}: {'sound' if sound else 'MISMATCH'}, ok={result.ok};", "; ".join(gaps), flush=True
    )


def calibrated(model: str | Path, output: Path, **recipe: Any) -> str:
    result = kvcalib.calibrate(model, output, force=True, no_verify=True, **recipe)
    return result.engines["vllm"].serve_command


def serve_smollm2(scratch: Path, setup: str) -> None:
    folder = scratch / "search"
    sound = calibrated(MODEL, folder)
    triton = kvcalib.verify(folder, static=True, backend="TRITON_ATTN").engines["vllm"]
    first = {
        "search": f"{sound} {EAGER}",
        "triton": f"{triton.serve_command} {EAGER}",
        "too-small": f"vllm serve {shrunk(folder, scratch / 'too-small', 30)} {EAGER}",
        "bfloat16": f"{sound} --kv-cache-dtype bfloat16 {EAGER}",
    }
    with ExitStack() as stack:
        servers = stack.enter_context(serving(first, setup, scratch))
        advice = kvcalib.verify(folder, max_kl=0.009).advice
        assert advice is not None
        print("advised:", advice.skip_layers, f"KL {advice.kl:.4f}")
        later = {
            "skip": f"{advice.serve_command} {GRAPHS}",
            "amax": f"{calibrated(MODEL, scratch / 'amax', method='amax', headroom=1)} {EAGER}",
            "align": f"{calibrated(MODEL, scratch / 'align', align=True)} {EAGER}",
        }
        servers |= stack.enter_context(serving(later, setup, scratch))
        for name in ("search", "triton", "too-small"):
            check(name, servers[name], folder)
        question = [{"role": "user", "content": "What is the capital of France?"}]
        reply = servers["search"].post("chat/completions", messages=question, max_tokens=24)
        print(first["search"], "->", reply["choices"][0]["message"]["content"])

        tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
        rows = [row for text in outside_texts().values() for row in cut(tokenizer, text, 12, 1024)]
        with ThreadPoolExecutor() as pool:
            names = ("bfloat16", "amax", "search", "align", "skip")
            truth, *others = pool.map(lambda name: prompt_logprobs(servers[name], rows), names)
        for name, logprobs in zip(names[1:], others, strict=True):
            # For small differences, half the mean square estimates the KL.
            halved = ((logprobs - truth) ** 2).mean() / 2
            print(f"{name}: half the mean squared prompt difference is {halved:.5f}")
        check("skip", servers["skip"], folder)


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--setup", default="")
    parser.add_argument("--mla", action="store_true", help="serve a tiny DeepSeek instead")
    options = parser.parse_args()
    options.scratch.mkdir(parents=True, exist_ok=True)
    (serve_mla if options.mla else serve_smollm2)(options.scratch, options.setup)


if __name__ == "__main__":
    main()
