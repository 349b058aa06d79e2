"""The models that people serve, in their layouts on disk, each get their right outcome."""

import json

import pytest
import torch

import kvcalib
from kvcalib.checkpoint.contents import open_checkpoint
from kvcalib.data.encode import Encoder
from kvcalib.errors import DataError, UnsupportedError
from testkit.models.families import (
    ROWS,
    load_stock,
    recorded_layers,
    runner_logits,
    save_family,
    save_rows,
    stock_logits,
)
from testkit.models.served import SERVED, save_served
from testkit.models.tiny import edit_json, save_model, save_tokenizer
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


@pytest.mark.slow
def test_an_indexer_that_works_on_the_mask_gives_the_stock_logits(tmp_path):
    """Until 5.17 at least, transformers' Qwen4 reads its mask as a tensor."""
    source = save_family(tmp_path, SERVED["qwen4"].family)
    expected = stock_logits(load_stock(source))
    torch.testing.assert_close(runner_logits(source), expected, atol=5e-5, rtol=0)


@pytest.mark.slow
def test_kimi_k2s_text_is_read_though_transformers_lacks_its_model_type(tmp_path):
    source = save_served(tmp_path, "kimi-k2")
    yarn = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
    save_tokenizer(source)

    def as_published(config):
        config.update(rope_theta=config.pop("rope_parameters")["rope_theta"], rope_scaling=yarn)

    edit_json(source / "config.json", as_published)
    options = {"samples": 2, "method": "amax", "device": "cpu"} | SHORT
    assert kvcalib.calibrate(source, tmp_path / "out", **options).quality.kl > 0
    edit_json(source / "config.json", lambda config: config.update(architectures=["New"]))
    assert Encoder(open_checkpoint(source)).tokenise("", "abc", special=False).size == 3


@pytest.mark.parametrize("broken", [True, False], ids=["broken", "absent"])
def test_rows_of_ids_are_not_advised_to_those_who_gave_them(broken, tmp_path, data):
    source = save_model(tmp_path / "model")
    (source / "tokenizer.json").unlink()
    if broken:
        (source / "tokenizer.json").write_text("{}")
    with pytest.raises(DataError, match="tokenizer") as refusal:
        kvcalib.calibrate(source, tmp_path / "out", data=data, samples=2, device="cpu")
    assert ("Restore" if broken else "--no-verify") in refusal.value.fix
    assert "input_ids" not in refusal.value.fix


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
