"""Where scales are placed, and that engines and transformers load the result."""

import json

import pytest
import torch
import transformers

from kvcalib.checkpoint.contents import open_checkpoint
from kvcalib.checkpoint.formats import quant_method
from kvcalib.commands.apply import apply
from kvcalib.engines import static_check
from kvcalib.engines.launch import Launch
from kvcalib.engines.layout import check_placeable, place_scales
from kvcalib.errors import UnsupportedError
from kvcalib.scales import LayerScales
from testkit.engines.vllm_cases import Case, build
from testkit.models import checkpoints as ck
from testkit.models.tiny import save_model
from tests.support.fixtures import FIXTURES


def place(folder, engines=("vllm",), heads=1):
    checkpoint = open_checkpoint(folder)
    k, v, q = (tuple(first * (head + 1) for head in range(heads)) for first in (0.5, 0.25, 0.125))
    scales = [LayerScales(layer, k, v, q) for layer in checkpoint.decoder.attention]
    return place_scales(checkpoint, scales, engines)


def suffixes(checkpoint):
    return {scale.suffix for scale in checkpoint.scales}


@pytest.mark.parametrize("family", ck.FAMILIES)
def test_scales_go_on_the_text_decoders_own_modules(family):
    placed, caveats = place(ck.base_model(family))
    spec = ck.FAMILIES[family]
    assert {scale.module for scale in placed.scales} == {spec.module.format(i) for i in spec.layers}
    as_modelopt = family.startswith(("llama4", "gemma4"))
    names = ck.NAMES["child" if family == "gpt2" else "projection" if as_modelopt else "module"]
    assert suffixes(placed) == {*names.values(), names.get("q", "q_scale")}
    assert quant_method(placed) == ("modelopt" if as_modelopt else "compressed-tensors")
    assert caveats == []


@pytest.mark.parametrize("form", sorted(set(ck.formats()) - {"awq", "gptq", "quark-excluded"}))
def test_every_format_ends_up_sound(tmp_path, form):
    placed, _ = place(ck.make_checkpoint(tmp_path / "old", form=form))
    judgement = static_check(placed, ["vllm"], Launch())
    assert judgement.findings == ()
    assert judgement.predictions["vllm"].layers[1] == LayerScales(1, (0.5,), (0.25,), (0.125,))
    assert len(placed.scales) == 6


@pytest.mark.parametrize("method", ["awq", "gptq", "mxfp4"])
def test_formats_that_rule_scales_out_say_what_works(tmp_path, method):
    block = {"quant_method": method, "bits": 4, "sym": True, "group_size": 32}
    block |= {"zero_point": True, "desc_act": False}
    folder = ck.make_checkpoint(tmp_path / "model", form=(block, None), scales={})
    with pytest.raises(UnsupportedError, match=f"With {method} weights vLLM takes no") as refusal:
        check_placeable(open_checkpoint(folder), ["vllm"])
    assert "compressed-tensors" in refusal.value.fix


def test_per_head_q_has_a_value_for_each_query_head():
    placed, _ = place(ck.base_model("llama"), heads=2)
    stored = {scale.suffix: scale for scale in placed.scales}
    assert stored["q_scale"].values == (0.125, 0.125, 0.25, 0.25)
    assert stored["k_scale"].tensor.shape == (2, 1, 1)
    for tp in (1, 2, 4):
        judgement = static_check(placed, ["vllm"], Launch(tp=tp))
        assert not judgement.findings
        assert judgement.predictions["vllm"].layers[0].q_scale == (0.125, 0.25)


def test_per_head_scales_need_compressed_tensors(tmp_path):
    checkpoint = open_checkpoint(ck.make_checkpoint(tmp_path / "model", form="fp8"))
    with pytest.raises(UnsupportedError, match="per-head"):
        check_placeable(checkpoint, ["vllm"], per_head=True)


def test_a_sharing_layer_gets_the_cache_owners_k_and_v_and_keeps_its_q():
    scales = [LayerScales(i, (i + 2.0,), (i + 10.0,), (i + 20.0,)) for i in range(4)]
    placed, _ = place_scales(open_checkpoint(ck.base_model("gemma3n")), scales, ["vllm"])
    layers = static_check(placed, ["vllm"], Launch()).predictions["vllm"].layers
    assert layers[2:] == (
        LayerScales(2, (2.0,), (10.0,), (22.0,)),
        LayerScales(3, (3.0,), (11.0,), (23.0,)),
    )


def test_a_draft_layer_keeps_its_scales(tmp_path):
    folder = ck.make_checkpoint(tmp_path / "model", "qwen3_next")
    draft = {"mtp.layers.0.self_attn.q_proj.weight": [0.0], "mtp.layers.0.self_attn.k_scale": [3.0]}
    ck.add_shard(folder, "mtp.safetensors", draft)
    placed, _ = place(folder)
    assert [s.values for s in placed.scales if s.module.startswith("mtp")] == [(3.0,)]


def test_a_peers_attention_group_and_zero_points_go():
    placed, _ = place(FIXTURES / "checkpoints/llmc-qkv-head")
    block = placed.config["quantization_config"]
    assert block["config_groups"] == {} and block["kv_cache_scheme"]["strategy"] == "tensor"
    assert suffixes(placed) == {"q_scale", "k_scale", "v_scale"}


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "gemma3", "gpt2"])
def test_one_layout_for_vllm_and_sglang(family):
    placed, caveats = place(ck.base_model(family), ["vllm", "sglang"])
    judgement = static_check(placed, ["vllm", "sglang"], Launch())
    assert caveats == []
    assert [f for f in judgement.findings if f.severity == "error"] == []
    for prediction in judgement.predictions.values():
        v_scale = 0.5 if prediction.scale_route == "side-file" else 0.25  # the file has one number
        assert {(s.k_scale, s.v_scale) for s in prediction.layers} == {((0.5,), (v_scale,))}


def test_sglang_takes_fused_experts_only_in_the_multimodal_llama4():
    assert place(ck.base_model("llama4_mm"), ["vllm", "sglang"])[1] == []
    with pytest.raises(UnsupportedError, match="fused experts unloaded"):
        place(ck.base_model("llama4"), ["sglang"])


def test_awq_on_sglang_takes_the_side_file_alone(tmp_path):
    folder = ck.make_checkpoint(tmp_path / "model", form="awq", scales={})
    placed, _ = place(folder, ["sglang"])
    assert placed.scales == ()
    assert placed.config == json.loads((folder / "config.json").read_text())
    assert static_check(placed, ["sglang"], Launch()).predictions["sglang"].layers[0].k_scale == (
        0.5,
    )
    with pytest.raises(UnsupportedError, match="vLLM takes no"):
        place(folder, ["vllm", "sglang"])


def _logits(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        return model(torch.arange(0, 240, 5)[None]).logits


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "form", "engines"),
    [
        *((family, "ct", "vllm") for family in ("llama", "gpt2", "phi3", "gemma3n", "gemma4")),
        *((family, "ct", "vllm") for family in ("mixtral", "qwen3_moe", "qwen3_next", "gpt_oss")),
        *((family, "ct", "vllm") for family in ("deepseek_v3", "gemma3_mm", "llama4")),
        ("llama", "ct-head", "vllm"),
        *((family, "ct", "vllm sglang") for family in ("qwen2", "mixtral", "gemma4")),
    ],
)
def test_transformers_loads_the_output_with_sound_logits(tmp_path, family, form, engines):
    pytest.importorskip("compressed_tensors")
    source = ck.make_checkpoint(tmp_path / "source", family, form)
    result = apply(source, ck.base_model(family), tmp_path / "out", engine=engines.split())
    assert result.verdict != "FAILED"
    plain, quantised = _logits(ck.base_model(family)), _logits(tmp_path / "out")
    errors = (quantised - plain).norm(dim=-1) / plain.norm(dim=-1)
    assert errors.median() < 0.1


def test_what_transformers_misloads_is_a_warning(tmp_path):
    pytest.importorskip("compressed_tensors")
    source = ck.make_checkpoint(tmp_path / "source", "llama4", "ct-head")
    result = apply(source, source, tmp_path / "out")
    assert "transformers-incompatible" in {finding.code for finding in result.findings}
    _, loading = transformers.AutoModelForCausalLM.from_pretrained(
        result.output, output_loading_info=True
    )
    assert any("experts" in key for key in loading["missing_keys"])


@pytest.mark.parametrize("family", ["llama4", "gemma4"])
def test_per_head_scales_return_to_compressed_tensors_with_a_warning(tmp_path, family):
    source = ck.make_checkpoint(tmp_path / "source", family)
    output = apply(source, source, tmp_path / "out").output
    assert quant_method(open_checkpoint(output)) == "modelopt"
    placed, caveats = place(output, heads=2)
    assert placed.config["quantization_config"]["quant_method"] == "compressed-tensors"
    assert "quant_algo" not in placed.config["quantization_config"]
    assert [caveat.code for caveat in caveats] == ["transformers-incompatible"]


def test_quantised_weights_never_move_to_modelopt(tmp_path):
    groups = {"group_0": {"targets": ["Linear"], "weights": ck.SCHEME}}
    form = (ck.KV_ONLY | {"config_groups": groups}, None)
    placed, caveats = place(ck.make_checkpoint(tmp_path / "model", "gemma4", form))
    assert placed.config["quantization_config"]["config_groups"] == groups
    assert [caveat.code for caveat in caveats] == ["transformers-incompatible"]


@pytest.mark.parametrize("family", ["llama4", "mistral"])
def test_a_placeholder_that_claims_the_embedding_is_repaired(tmp_path, family):
    build(Case(family, fault="empty-target"), tmp_path / "source")
    assert (
        not static_check(open_checkpoint(tmp_path / "source"), ["vllm"], Launch())
        .predictions["vllm"]
        .loads
    )
    assert apply(tmp_path / "source", tmp_path / "source", tmp_path / "out").ok


def test_names_that_transformers_does_not_load_are_a_last_resort(tmp_path):
    both = ["vllm", "sglang"]
    placed, caveats = place(ck.base_model("qwen2"), both)
    assert {"k_scale", "attn.k_scale"} <= suffixes(placed) and caveats == []
    placed, caveats = place(save_model(tmp_path / "granite", "granite"), both)
    assert "k_scale" not in suffixes(placed)  # SGLang raises on it
    assert [caveat.code for caveat in caveats] == ["transformers-incompatible"]
