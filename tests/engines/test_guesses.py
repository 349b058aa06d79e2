"""A prediction says what it assumes, and each guess is a doubt that can be settled or waived."""

import pytest

import kvcalib
from cli import main
from kvcalib.cache_format import CacheDtype
from kvcalib.checkpoint import edit, filenames
from kvcalib.checkpoint.contents import open_checkpoint
from kvcalib.engines import static_check
from kvcalib.engines.launch import Launch
from kvcalib.evaluation.process.corrected import as_seen
from kvcalib.evaluation.process.state import EngineState, LayerState
from kvcalib.evaluation.process.vllm import VLLM
from kvcalib.options import GPUS
from testkit.models import checkpoints as ck
from testkit.models.tiny import save_model
from tests.support.runs import codes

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
        ("llama", {}, "vllm==0.37.0", {}, "0.37.0"),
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
    judged = static_check(configured(make(family), **config), [engine], Launch(**flags))
    (prediction,) = judged.predictions.values()
    (doubt,) = (finding for finding in judged.findings if finding.severity == "doubt")
    assert prediction.guesses == (doubt.message,) and prediction.basis == "source"
    assert guess in doubt.message and f"`--allow {doubt.code}`" in doubt.fix


def test_a_guess_gives_status_3_until_its_own_code_is_allowed(sound):
    def status(*allowed):
        own = ["--static", "--engine", "vllm==0.30.0", *(f"--allow={code}" for code in allowed)]
        return main.run(["verify", str(sound), *own, "--", "--worker-cls", "my_plugin.Worker"])

    assert [status(), status("unmodelled-flag"), status("unmodelled-version")] == [3, 3, 3]
    assert status("unmodelled-flag", "unmodelled-version") == 0


@pytest.mark.parametrize("engine", ["vllm", "sglang", "trtllm"])
def test_every_engine_and_gpu_has_a_way_to_status_0(tmp_path, engine):
    base = save_model(tmp_path / "base", head_dim=64)
    folder = base if engine == "trtllm" else ck.make_checkpoint(tmp_path / "out", base=base)
    for gpu in GPUS:
        target = {"static": True, "engine": engine, "gpu": gpu}
        doubts = sorted(codes(first := kvcalib.verify(folder, **target), "doubt"))
        assert first.ok == ((gpu, engine) in {("h100", "vllm"), ("h100", "sglang")})
        assert kvcalib.verify(folder, allow=doubts, **target).ok


@pytest.mark.parametrize(
    ("engine", "gpu", "seen", "doubts"),
    [
        ("vllm", "auto", {"version": "0.99.0", "gpu": "NVIDIA L4"}, []),
        ("vllm==0.35.1", "h100", {}, []),
        ("vllm==0.24.0", "auto", {}, ["unmodelled-version"]),
        ("vllm", "l40s", {}, ["unmodelled-gpu"]),
        ("vllm", "auto", {"other_flags": ("--port", "--later-flag")}, ["unmodelled-flag"]),
        ("vllm", "auto", {"shown": 1}, ["unmodelled-architecture"]),
    ],
    ids=str,
)
def test_a_run_leaves_in_doubt_only_what_it_did_not_see(make, engine, gpu, seen, doubts):
    checkpoint, launch = make("llama"), Launch(gpu=gpu, observing=True)
    asked = predicted(checkpoint, engine, gpu=gpu)
    held = predicted(checkpoint, "vllm").layers[: seen.get("shown")]
    layers = tuple(LayerState(scales, "FLASH_ATTN", CacheDtype.FP8_E4M3) for scales in held)
    version, card = seen.get("version", "0.35.0"), seen.get("gpu", "NVIDIA H200")
    state = EngineState(version, card, False, "bfloat16", 512, layers, seen.get("other_flags", ()))
    observed = as_seen(VLLM, asked, launch, checkpoint, state, state)
    judged = static_check(checkpoint, [engine], launch, observed)
    assert [finding.code for finding in judged.findings if finding.severity == "doubt"] == doubts
    assert len(observed.guesses) == len(doubts) and judged.predictions["vllm"].rollback
