"""Faults that only running the model can show. None may pass."""

import shutil

import pytest
import torch

from kvcalib import attention
from kvcalib.errors import DeviceError
from testkit.models.tiny import edit_tensors, save_model
from tests.support.runs import (
    calibrated,
    codes,
    gated,
    layers_with,
    rescaled,
    scale_weights,
    verified,
)


def put_fault(monkeypatch, spoil, phases=("prefill", "decode")):
    """`spoil` changes the arguments that the attention path gets."""
    real = attention.paged_attention

    def faulty(q, cache, table, starts, lengths, **options):
        arguments = options | {"cache": cache, "block_table": table, "seq_lens": lengths}
        if ("decode" if options["max_query_len"] == 1 else "prefill") in phases:
            arguments |= spoil(arguments)
        return real(q, cu_seqlens_q=starts, **arguments)

    monkeypatch.setattr(attention, "paged_attention", faulty)


def without_scales(arguments):
    return dict.fromkeys(("k_scale", "v_scale"), torch.ones_like(arguments["k_scale"]))


def test_the_sound_checkpoint_passes_with_only_info(sound, device, tmp_path):
    result = gated(sound, tmp_path, device=device, strict=True)
    assert result.ok and result.confirmed
    assert all(0 < layer.attention_error < 0.1 for layer in result.quality.layers)


def test_a_path_that_misreads_fp8_bytes_fails(sound, device, monkeypatch):
    put_fault(monkeypatch, lambda a: {"cache": a["cache"].view(torch.float8_e5m2)})
    result = verified(sound, device=device)
    assert not result.ok and {"prefill-mismatch", "decode-mismatch"} <= codes(result)
    assert result.advice is None


def test_a_path_that_takes_the_cache_for_16_bits_gives_no_verdict(sound, monkeypatch):
    put_fault(monkeypatch, lambda a: {"cache": a["cache"].view(torch.bfloat16)})
    with pytest.raises(DeviceError, match="cache must be"):
        verified(sound)


@pytest.mark.parametrize("phase", ["prefill", "decode"])
def test_reading_without_the_scales_fails_in_that_phase(sound, device, monkeypatch, phase):
    put_fault(monkeypatch, without_scales, [phase])
    result = verified(sound, device=device)
    assert not result.ok
    assert {code for code in codes(result) if "mismatch" in code} == {f"{phase}-mismatch"}
    assert ("high-decode-kl" in codes(result)) == (phase == "decode")
    assert (result.quality.kl < 0.005) == (phase == "decode")


def test_every_spelling_of_the_dtype_gives_identical_output(sound):
    results = [verified(sound, kv_cache_dtype=flag) for flag in ("auto", "fp8", "fp8_e4m3")]
    assert {result.engines["vllm"].kv_cache_dtype for result in results} == {"fp8_e4m3"}
    assert results[0].ok and results[0].quality == results[1].quality == results[2].quality


@pytest.mark.parametrize(
    "spoil",
    [
        lambda a: {"block_table": a["block_table"].flatten().sort()[0].view_as(a["block_table"])},
        lambda a: {"seq_lens": (a["seq_lens"] - 1).clamp(min=1)},
        lambda a: {"v_scale": a["v_scale"] * 1.1},
    ],
    ids=["ignores the page table", "misses the newest key", "a tenth off"],
)
def test_subtler_decode_faults_fail_whatever_the_kl(sound, monkeypatch, spoil):
    put_fault(monkeypatch, spoil, ["decode"])
    assert "decode-mismatch" in codes(verified(sound, max_kl=100))


def test_scales_100_times_too_small_fail_and_name_clipping(sound, tmp_path, device):
    result = verified(rescaled(sound, tmp_path / "small", 0.01), max_kl=100, device=device)
    assert codes(result) == {"clipping"} and layers_with(result, "clipping") == {0, 1}
    assert result.quality.layers[0].k.clipped > 0.5


def test_one_bad_scale_is_pinned_on_its_own_layer(sound, tmp_path):
    result = verified(rescaled(sound, tmp_path / "out", 0.05, "0.self_attn.v_scale"))
    assert layers_with(result, "clipping") == {0}
    layer = result.quality.layers[0]
    assert layer.v.clipped > 0.1 and layer.k.clipped == layer.q.clipped == 0


def test_scales_far_too_large_fail_and_name_underflow(sound, tmp_path):
    assert codes(verified(rescaled(sound, tmp_path / "large", 1e5), max_kl=100)) == {"underflow"}


@pytest.fixture(scope="module")
def loud_q(tmp_path_factory):
    """Q goes well beyond 448, and K shrinks to match."""
    folder = tmp_path_factory.mktemp("loud")
    model = scale_weights(save_model(folder / "model"), {"1.self_attn.q_proj.weight": 512})
    return calibrated(scale_weights(model, {"1.self_attn.k_proj.weight": 1 / 512}), folder / "out")


def test_q_beyond_448_needs_its_scale(loud_q, tmp_path):
    assert verified(loud_q).ok
    result = verified(rescaled(loud_q, tmp_path / "out", None, "q_scale"))
    assert "query-overflow" in codes(result) and layers_with(result, "query-overflow") == {1}


def test_each_backend_s_treatment_of_q_is_measured(loud_q):
    """SGLang has no q_scale: its default backend rounds Q at 1.0, and FlashInfer keeps 16 bits."""
    assert "query-overflow" in codes(verified(loud_q, engine="sglang"))
    kept = verified(loud_q, engine="sglang", backend="flashinfer")
    assert kept.ok and kept.quality.layers[1].q is None


def test_a_little_clipping_fails_only_where_sglang_may_not_clamp(tmp_path):
    sound = calibrated(save_model(tmp_path / "model"), tmp_path / "sound", engine="sglang")
    largest = max(h.k.amax for h in verified(sound, engine="sglang").quality.layers[0].heads)

    def tighten(tensors):
        for name in (n for n in tensors if ".0." in n and n.endswith("k_scale")):
            tensors[name].fill_(largest / 480)

    for shard in sound.glob("*.safetensors"):
        edit_tensors(shard, tighten)
    pinned = verified(sound, engine="sglang")
    assert pinned.ok and any(head.k.clipped for head in pinned.quality.layers[0].heads)
    older = verified(sound, engine="sglang==0.5.9")
    assert layers_with(older, "clipping") == {0} and older.verdict == "FAILED"


def test_an_engine_that_ignores_scales_is_told_whether_1_is_safe(tmp_path):
    """TensorRT-LLM takes scales only beside weights that ModelOpt quantised."""
    safe = save_model(tmp_path / "safe")
    unsafe = scale_weights(shutil.copytree(safe, tmp_path / "unsafe"), {"k_proj.weight": 1024})
    scale_weights(unsafe, {"q_proj.weight": 1 / 1024})
    safe, unsafe = (
        verified(model, engine="trtllm", kv_cache_dtype="fp8") for model in (safe, unsafe)
    )
    assert safe.ok and "unit-scale-safe" in codes(safe, "info")
    assert safe.quality.kl == safe.quality.kl_unscaled
    assert "unit-scale-unsafe" in codes(unsafe)


@pytest.mark.slow
def test_a_huge_key_bias_is_exposed_and_can_be_skipped_or_aligned(tmp_path):
    model = save_model(tmp_path / "model", "qwen2", num_hidden_layers=4, dtype=torch.float32)

    def bias(weights):
        slow = [14, 15, 30, 31, 46, 47, 62, 63]  # the channels that RoPE hardly turns
        weights["model.layers.2.self_attn.k_proj.bias"][slow] = torch.tensor([310.0, -250] * 4)

    edit_tensors(model / "model.safetensors", bias)
    out = calibrated(model, tmp_path / "out")
    result = verified(out)
    assert "clipping" not in codes(result)
    (warning,) = [finding for finding in result.findings if finding.code == "attention-error"]
    assert warning.layer == 2 and "--skip-layer" in warning.fix and "--align" in warning.fix
    assert verified(out, max_kl=result.quality.kl / 3).advice.skip_layers == (2,)
    aligned = verified(calibrated(model, tmp_path / "aligned", method="search", align=True))
    assert (
        aligned.quality.layers[2].attention_error < 0.8 * result.quality.layers[2].attention_error
    )


def test_values_far_outside_fp8_s_range_are_fully_recovered(tiny_llama, sound, tmp_path):
    factors = {"k_proj.weight": 1024, "q_proj.weight": 1 / 1024}
    factors |= {"v_proj.weight": 1 / 2048, "o_proj.weight": 2048}
    model = scale_weights(shutil.copytree(tiny_llama, tmp_path / "model"), factors)
    result = verified(calibrated(model, tmp_path / "out"))
    assert result.ok and "gain" in codes(result, "info")
    assert result.quality.kl == pytest.approx(verified(sound).quality.kl, rel=1e-3)
    assert result.quality.kl_unscaled > 20 * result.quality.kl
