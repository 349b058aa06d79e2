"""The models that people serve, in their layouts on disk, each get their right outcome."""

import json

import pytest

import kvcalib
from kvcalib.errors import UnsupportedError
from testkit.models.families import ROWS, recorded_layers, save_rows
from testkit.models.served import save_served
from tests.support.runs import WAIVED, all_codes

SHORT = {"context": 128} | WAIVED
# The backend, the layers with a cache, and whether vLLM's class takes their scales.
CALIBRATED = {
    "minicpm3": ("FLASH_ATTN", [0, 1], True),
    "kimi-k2.5": ("FLASHMLA", [0, 1], True),
    "kimi-k2": ("FLASHMLA", [0, 1], False),
    "llama4-scout": ("FLASH_ATTN", [0, 1, 2], True),
    "gemma4-moe": ("TRITON_FLASH_ATTN", [0, 1], True),
    "devstral": ("FLASH_ATTN", [0, 1], True),
    "nemotron-3": ("FLASH_ATTN", [1], True),
    "mimo-v2-flash": ("FLASH_ATTN", [0, 1], True),
    "gemma4": ("FLASH_ATTN", [0, 1], True),
    "kimi-linear": ("FLASHMLA", [1], False),
    "qwen4": ("FLASH_ATTN", [1], True),
    "qwen3.5": ("FLASH_ATTN", [1], True),
    "gemma3-multimodal": ("TRITON_FLASH_ATTN", [0, 1], True),
}


@pytest.fixture
def data(tmp_path):
    return save_rows(tmp_path / "rows.jsonl", [ROWS[3], ROWS[2], ROWS[3][::-1], ROWS[2][::-1]])


@pytest.mark.slow
@pytest.mark.parametrize("name", CALIBRATED)
def test_calibrated_and_measured(name, data, device, tmp_path):
    backend, layers, takes_scales = CALIBRATED[name]
    options = {"data": data, "samples": 2, "method": "amax", "device": device} | SHORT
    result = kvcalib.calibrate(save_served(tmp_path, name), tmp_path / "out", **options)
    assert result.ok, result.findings
    is_fused = device == "cuda" and name != "qwen4"  # whose indexer needs the reference
    assert result.quality.kernel == ("triton" if is_fused else "reference")
    vllm = result.engines["vllm"]
    assert vllm.backend == backend
    assert list(recorded_layers(result.output)) == [s.layer for s in vllm.layers] == layers
    assert [s.k_scale != (1.0,) for s in vllm.layers] == [takes_scales] * len(layers)
    assert ("scales-ignored" in all_codes(result)) != takes_scales


def test_an_expanded_latent_gets_a_scale_each_for_k_and_v(data, tmp_path):
    source = save_served(tmp_path, "minicpm3")
    output = kvcalib.calibrate(source, tmp_path / "out", data=data, no_verify=True).output
    assert all(layer["k_amax"] != layer["v_amax"] for layer in recorded_layers(output).values())


def test_qwen3_5_is_confirmed(data, tmp_path):
    source = save_served(tmp_path, "qwen3.5")
    output = kvcalib.calibrate(source, tmp_path / "out", data=data, no_verify=True).output
    assert kvcalib.verify(output, static=True).engines["vllm"].guesses == ()


@pytest.mark.parametrize("name", ["lfm2-moe", "gpt-oss", "qwen3-awq", "qwen3-gptq"])
def test_a_model_that_takes_no_scales_gets_no_output_and_is_measured(name, data, device, tmp_path):
    source = save_served(tmp_path, name)
    with pytest.raises(UnsupportedError, match="No way of storing scales"):
        kvcalib.calibrate(source, tmp_path / "out", data=data)
    assert not (tmp_path / "out").exists()
    result = kvcalib.verify(source, data=data, device=device, **SHORT)
    assert result.ok and "unit-scale-safe" in all_codes(result), result.findings


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        ("glm-5", "FLASHMLA_SPARSE"),
        ("deepseek-v3.2", "FLASHMLA_SPARSE"),
        ("deepseek-v4", "FLASHMLA_SPARSE_DSV4"),
    ],
)
def test_a_cache_that_scales_itself_needs_no_calibration(name, backend, data, tmp_path):
    source = save_served(tmp_path, name)
    with pytest.raises(UnsupportedError, match="needs no calibration"):
        kvcalib.calibrate(source, tmp_path / "out", data=data)
    result = kvcalib.verify(source, data=data)
    vllm = result.engines["vllm"]
    assert (vllm.backend, vllm.kv_cache_dtype) == (backend, "fp8_ds_mla")
    guessed = {"unmodelled-architecture"} if name == "deepseek-v4" else set()
    assert all_codes(result) == {"other-cache", "not-measured"} | guessed
    assert result.verdict == "UNCONFIRMED" and not result.confirmed


@pytest.mark.parametrize(
    ("file", "contents", "is_named", "kind"),
    [
        ("config.json", {"model_type": "llama", "draft_vocab_size": 32}, False, "a draft model"),
        ("config.json", {"model_type": "t5", "is_encoder_decoder": True}, False, "encoder-decoder"),
        ("adapter_config.json", {"peft_type": "LORA"}, False, "a LoRA adapter"),
        ("model-Q4_K_M.gguf", {}, False, "holds GGUF files"),
        ("model-Q4_K_M.GGUF", {}, True, "is a GGUF file"),
    ],
)
def test_what_is_not_a_decoder_is_named(file, contents, is_named, kind, tiny_llama, tmp_path):
    (tmp_path / "model.safetensors").write_bytes((tiny_llama / "model.safetensors").read_bytes())
    (tmp_path / file).write_text(json.dumps(contents))
    with pytest.raises(UnsupportedError, match=kind) as refusal:
        kvcalib.verify(tmp_path / file if is_named else tmp_path, static=True)
    assert "Give" in refusal.value.fix
