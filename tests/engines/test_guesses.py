"""A prediction says what it assumes. Where it assumes no backend, vLLM's own selector agrees."""

import json
import subprocess
from itertools import product
from pathlib import Path

import pytest

from kvcalib.checkpoint import edit, filenames
from kvcalib.checkpoint.contents import open_checkpoint
from kvcalib.engines import judge
from kvcalib.engines.engine import Launch
from tests.oracles.vllm import loader_command
from tests.support import checkpoints as ck

NOVEL = {"architectures": ["NovelForCausalLM"]}


def configured(checkpoint, **keys):
    return edit.with_documents(checkpoint, {filenames.CONFIG: checkpoint.config | keys})


def predicted(checkpoint, engine, **flags):
    (prediction,) = judge(checkpoint, [engine], Launch(**flags)).predictions.values()
    return prediction


@pytest.fixture
def make(tmp_path):
    def made(family, form="ct"):
        scales = ck.sound_scales(family, "child" if family == "gpt2" else "module", form != "ct")
        scales = {name: values for name, values in scales.items() if "q_scale" not in name}
        return open_checkpoint(ck.make_checkpoint(tmp_path / form, family, form, scales))

    return made


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize(
    ("engine", "backend"),
    [("vllm", None), ("vllm==0.35.0", "TRITON_ATTN"), ("sglang", None), ("sglang", "fa3")],
)
def test_the_usual_launches_are_predicted_for_an_h100(make, family, engine, backend):
    prediction = predicted(make(family), engine, backend=backend)
    assert prediction.loads and (prediction.guesses, prediction.basis) == ((), "run")
    assert (prediction.gpu, prediction.observed) == ("h100", False)


@pytest.mark.parametrize(
    ("family", "config", "engine", "flags", "guess"),
    [
        ("llama", NOVEL, "vllm", {}, "NovelForCausalLM"),
        ("llama", NOVEL, "sglang", {}, "NovelForCausalLM"),
        ("llama", {}, "vllm==0.36.0", {}, "0.36.0"),
        ("llama", {}, "sglang==0.5.0", {}, "0.5.0"),
        ("llama", {}, "trtllm", {}, "TensorRT-LLM"),
        ("llama", {"head_dim": 64}, "vllm", {"backend": "FLASHINFER"}, "FLASHINFER"),
        ("llama", {"head_dim": 512}, "vllm", {}, "head size 512"),
        ("gemma3_mm", {}, "vllm", {}, "images"),
        ("gemma4", {}, "vllm", {}, "head size"),
        ("deepseek_v3", {}, "vllm", {"backend": "TRITON_MLA"}, "TRITON_MLA"),
        ("deepseek_v3", {"kv_lora_rank": 256}, "vllm", {}, "MLA"),
        ("deepseek_v3", {"index_topk": 2048}, "vllm", {}, "MLA"),
        ("deepseek_v3", {}, "vllm", {"skip_layers": (0,)}, "skipping"),
        ("llama", {}, "sglang", {"backend": "flashinfer"}, "flashinfer"),
        ("llama", {}, "sglang", {"kv_cache_dtype": "fp8_e5m2"}, "triton"),
        ("deepseek_v3", {}, "sglang", {}, "MLA"),
    ],
    ids=str,
)
def test_each_assumption_is_named(make, family, config, engine, flags, guess):
    prediction = predicted(configured(make(family), **config), engine, **flags)
    (named,) = prediction.guesses
    assert guess in named and prediction.basis == "source"


def test_what_was_only_read_is_no_guess_and_no_run(make):
    checkpoint = make("deepseek_v3")
    assert predicted(checkpoint, "vllm").basis == "run"
    prediction = predicted(configured(checkpoint, architectures=["DeepseekV2ForCausalLM"]), "vllm")
    assert (prediction.guesses, prediction.basis) == ((), "source")


def test_the_backend_is_the_one_that_vllms_selector_picks(make):
    python, _ = loader_command()
    checkpoints = {False: make("llama"), True: make("llama", "ct-head")}
    axes = {
        "backend": (None, "FLASH_ATTN", "FLASHINFER", "TRITON_ATTN", "FLEX_ATTENTION", "FLASHMLA"),
        "head_size": (16, 20, 32, 36, 64, 80, 96, 128, 192, 256, 384, 512),
        "kv_cache_dtype": ("fp8", "fp8_e5m2", "bfloat16"),
        "per_head": (False, True),
        "sinks": (False, True),
        "sliding_window": (False, True),
    }
    jobs = [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]
    line, text = (
        [python, Path(__file__).with_name("vllm_selector.py")],
        "\n".join(map(json.dumps, jobs)),
    )
    run = subprocess.run(line, input=text, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stderr[-3000:]
    wrong = []
    for job, real in zip(jobs, map(json.loads, run.stdout.splitlines()), strict=True):
        model = {"head_dim": job["head_size"], "model_type": "gpt_oss" if job["sinks"] else "llama"}
        checkpoint = configured(checkpoints[job["per_head"]], **model)
        flags = {key: job[key] for key in ("backend", "kv_cache_dtype")}
        if (ours := predicted(checkpoint, "vllm", **flags).backend) != (real or "none"):
            wrong.append((*job.values(), ours, real))
    assert not wrong, "\n".join(map(str, wrong))
