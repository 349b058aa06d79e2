"""Reading every published config shape and tensor name, and declaring without losing a key."""

import pytest

from kvcalib.checkpoint.contents import open_checkpoint
from kvcalib.checkpoint.formats import (
    format_of,
    other_cache_format,
    quant_method,
    quantization_config,
)
from kvcalib.checkpoint.names import parse_scale_name
from testkit.models import checkpoints as ck
from testkit.models.tiny import edit_json

CONFIG, SIDE = "config.json", "hf_quant_config.json"


def opened(tmp_path, form):
    return open_checkpoint(ck.make_checkpoint(tmp_path / "model", form=form))


@pytest.mark.parametrize(
    ("form", "method", "declarations"),
    [
        ("modelopt-side", "modelopt", {SIDE: True}),
        ("modelopt-side-unsigned", "modelopt", {SIDE: True}),
        ("modelopt", "modelopt", {CONFIG: True, SIDE: True}),
        ("modelopt-unnamed", "modelopt", {CONFIG: True}),
        ("mixed-side-key", "modelopt", {CONFIG: False, SIDE: True}),
        ("modelopt-kv-only", "modelopt", {CONFIG: True, SIDE: True}),
        ("modelopt-undeclared", "modelopt", {CONFIG: False}),
        ("fp8", "fp8", {CONFIG: True}),
        ("ct", "compressed-tensors", {CONFIG: True}),
        ("ct-head", "compressed-tensors", {CONFIG: True}),
        ("ct-schemeless", "compressed-tensors", {CONFIG: False}),
        ("quark", "quark", {CONFIG: True}),
        ("quark-undeclared", "quark", {CONFIG: False}),
    ],
)
def test_published_shapes(tmp_path, form, method, declarations):
    checkpoint = opened(tmp_path, form)
    assert quant_method(checkpoint) == method
    assert format_of(checkpoint).declarations(checkpoint) == declarations
    assert other_cache_format(checkpoint) is None


@pytest.mark.parametrize(
    ("form", "other"),
    [
        ((ck.KV_ONLY | {"kv_cache_scheme": ck.SCHEME | {"type": "int"}}, None), "8-bit int"),
        ((ck.KV_ONLY | {"kv_cache_scheme": ck.SCHEME | {"num_bits": 4}}, None), "4-bit float"),
        ((None, {"quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "INT8"}}), "INT8"),
    ],
)
def test_another_cache_format_is_named_and_then_replaced(tmp_path, form, other):
    checkpoint = opened(tmp_path, form)
    own = format_of(checkpoint)
    assert other_cache_format(checkpoint) == other
    assert not any(own.declarations(checkpoint).values())
    assert other_cache_format(own.declare(checkpoint, False)) is None


@pytest.mark.parametrize("form", ["ct-schemeless", "fp8", "modelopt-conflict", "mixed-side-key"])
def test_declaring_touches_only_kv_keys(tmp_path, form):
    before = opened(tmp_path, form)
    after = format_of(before).declare(before, False)
    assert all(format_of(after).declarations(after).values())

    def other_keys(node):
        if not isinstance(node, dict):
            return node
        return {k: other_keys(v) for k, v in node.items() if not k.startswith("kv_cache")}

    assert other_keys(dict(after.documents)) == other_keys(dict(before.documents))


@pytest.mark.parametrize("place", ["compression_config", "text_config"])
def test_the_block_is_edited_where_it_stands(tmp_path, place):
    folder = ck.make_checkpoint(tmp_path / "model", "gemma3_mm", "none")
    block = ck.KV_ONLY | {"kv_cache_scheme": None}
    if place == "text_config":
        edit_json(folder / CONFIG, lambda c: c[place].update(quantization_config=block))
    else:
        edit_json(folder / CONFIG, lambda c: c.update({place: block}))
    checkpoint = open_checkpoint(folder)
    config = format_of(checkpoint).declare(checkpoint, False).config
    assert "quantization_config" not in config and quantization_config(config) == ck.KV_ONLY


@pytest.mark.parametrize("module", ["language_model.model.layers.12.self_attn", "h.12.attn"])
@pytest.mark.parametrize("name", ck.NAMES)
def test_scale_names(module, name):
    for kind, suffix in ck.NAMES[name].items():
        parsed = parse_scale_name(f"{module}.{suffix}")
        assert (parsed.module, parsed.layer, parsed.suffix) == (module, 12, suffix)
        assert parsed.role == ("kv" if name == "legacy" else kind)


@pytest.mark.parametrize(
    "suffix",
    ["k_proj.weight_scale", "k_proj.input_scale", "k_proj.weight_zero_point", "k_norm.scale"],
)
def test_the_weights_own_scales_are_not_kv_scales(suffix):
    assert parse_scale_name(f"model.layers.0.self_attn.{suffix}") is None
