"""A prediction says what it assumes."""

import pytest

from kvcalib.checkpoint import edit, filenames
from kvcalib.checkpoint.contents import open_checkpoint
from kvcalib.engines import static_check
from kvcalib.engines.launch import Launch
from testkit.models import checkpoints as ck

NOVEL = {"architectures": ["NovelForCausalLM"]}


def configured(checkpoint, **keys):
    if "text_config" in checkpoint.config:
        keys = {"text_config": checkpoint.config["text_config"] | keys}
    return edit.with_documents(checkpoint, {filenames.CONFIG: checkpoint.config | keys})


def predicted(checkpoint, engine, **flags):
    (prediction,) = static_check(checkpoint, [engine], Launch(**flags)).predictions.values()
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
    [
        ("vllm", None),
        ("vllm==0.35.2", "TRITON_ATTN"),
        ("vllm==0.24.0", None),
        ("sglang", None),
        ("sglang", "fa3"),
    ],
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
        ("gemma3_mm", {"head_dim": 256}, "vllm", {}, "TRITON_FLASH_ATTN"),
        (
            "llama",
            {"head_dim": 64},
            "vllm",
            {"gpu": "b200"},
            "FLASHINFER does with the scales on B200",
        ),
        ("llama", {}, "sglang", {"gpu": "a100"}, "on A100"),
        ("llama", {}, "vllm==0.35.1rc1.dev7", {}, "0.35.1rc1"),
        ("llama", {"hidden_act": "relu"}, "vllm==0.24.0", {}, "relu"),
        ("gemma4", {}, "vllm", {}, "head size"),
        ("deepseek_v3", {}, "vllm", {"backend": "TRITON_MLA"}, "TRITON_MLA"),
        ("deepseek_v3", {"kv_lora_rank": 256}, "vllm", {}, "MLA"),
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
