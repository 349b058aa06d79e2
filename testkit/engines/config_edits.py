"""Edits of config.json that both differential tests make: weight groups, and model settings."""

from testkit.models.tiny import edit_json

_FP8 = {"type": "float", "num_bits": 8, "strategy": "tensor", "symmetric": True}
_INT4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32, "symmetric": True}


def _group(weights, target="re:^no_such_module$", ignore=("re:.*",), **more):
    """By default it applies to nothing, so that engines parse it and the weights can stay plain."""
    group = {"targets": [target], "weights": weights, **more}
    return {"config_groups": {"group_0": group}, "ignore": list(ignore)}


ORDERS = ("group", "Dynamic", True, False, None, "weight", "static", "other")
SCHEMES = {
    **{f"actorder-{order}": _group(_INT4 | {"actorder": order}) for order in ORDERS},
    "actorder-by-tensor": _group(_FP8 | {"actorder": "group"}),
    "unknown-key": _group(_FP8 | {"rounding": "up"}),
    "unknown-type": _group(_FP8 | {"type": "posit"}),
    "unknown-strategy": _group(_FP8 | {"strategy": "row"}),
    "implied-strategy": _group({"type": "int", "num_bits": 4, "group_size": 32}),
    "no-group-size": _group(_INT4 | {"group_size": None}),
    "idle-group-size": _group(_FP8 | {"group_size": 32}),
    "channel-size": _group(_FP8 | {"strategy": "channel", "group_size": -1}),
    "no-blocks": _group(_FP8 | {"strategy": "block"}),
    "blocks": _group(_FP8 | {"strategy": "block", "block_structure": [128, 128]}),
    "dynamic-channel": _group(_FP8 | {"strategy": "channel", "dynamic": True}),
    "local-tensor": _group(_FP8 | {"dynamic": "local"}),
    "static-token-inputs": _group(
        _FP8, format="float-quantized", input_activations=_FP8 | {"strategy": "token"}
    ),
    "unread-inputs": _group(_FP8, input_activations=_FP8 | {"strategy": "token"}),
    "unknown-outputs": _group(_FP8, output_activations=_FP8 | {"type": "posit"}),
    "integers-without-inputs": _group(_INT4, format="int-quantized"),
}
TARGETS = {
    "placeholder": _group(_FP8),
    "nothing-ignored": _group(_FP8, ignore=()),
    "projections-ignored": _group(_FP8, ignore=("lm_head", "re:.*_proj$")),
    "mlp-ignored": _group(_FP8, ignore=("lm_head", "re:.*mlp")),
    "empty-target": _group(_FP8, "re:^$", ()),
    "empty-target-int4": _group(_INT4, "re:^$", ()),
    "empty-target-ignored": _group(_FP8, "re:^$"),
    "dequantize": {"dequantize": True},
}
ACTIVATIONS = {"relu": {"hidden_act": "relu"}, "relu-activation": {"hidden_activation": "relu"}}
ACTIVATIONS["gelu-activation"] = {"hidden_activation": "gelu"}
GPT2_KEYS = ("add_cross_attention", "reorder_and_upcast_attn", "scale_attn_by_inverse_layer_idx")
SETTINGS = ACTIVATIONS | {key: {key: True} for key in GPT2_KEYS}
SETTINGS["uncorrected-altup"] = {"altup_correct_scale": False}
EDITS = SCHEMES | TARGETS | SETTINGS


def edit_config(folder, name):
    def edit(config):
        holder = config.get("text_config", config)
        (holder if name in SETTINGS else config["quantization_config"]).update(EDITS[name])

    edit_json(folder / "config.json", edit)
