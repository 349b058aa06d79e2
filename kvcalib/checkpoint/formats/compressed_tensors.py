"""compressed-tensors: llm-compressor's format, and the only one with a KV-only form."""

from collections.abc import Sequence

from kvcalib.checkpoint import filenames, names
from kvcalib.checkpoint.contents import Checkpoint, Json
from kvcalib.checkpoint.decoder import text_config

from .base import Format, is_fp8_scheme, quantization_config, with_quantization_config

_KV_ONLY: Json = {
    "quant_method": "compressed-tensors",
    "format": "dense",
    "quantization_status": "frozen",
    "config_groups": {},
    "ignore": [],
}

# transformers 5.27 takes the first group as the scheme of a model's experts, and fails if there is
# none. This one matches no module; `re:^$` would match the embedding that vLLM leaves unnamed
# in Llama 4.
_NO_MODULE: Json = {
    "targets": ["re:^no_such_module$"],
    "weights": {
        "type": "float",
        "num_bits": 8,
        "strategy": "tensor",
        "symmetric": True,
        "dynamic": False,
    },
}
# compressed_tensors 0.21 gives KV scales to a module that has one of these
# (quantization/lifecycle/initialize.py: is_cached_attention_module).
_PROJECTIONS = (names.K, names.V, names.QKV, names.LATENT_UP)
_WEIGHT_NAMES = ("weight", "weight_packed")


def is_kv_only(checkpoint: Checkpoint) -> bool:
    """Whether the config, if there is one, says nothing of the weights."""
    block = quantization_config(checkpoint.config) or {}
    groups = block.get("config_groups") or {}
    if block.get("transform_config") or block.get("sparsity_config") or type(groups) is not dict:
        return False
    return not any(map(_quantises_model, groups.values()))


def architecture_fault(checkpoint: Checkpoint) -> str | None:
    """Why transformers cannot load this model with a compressed-tensors cache, under any names."""
    # transformers 5.27, quantizers/base.py: MODULES_TO_PATCH_FOR_QUANTIZATION.
    layers = (module.rpartition(".")[0] for module in checkpoint.decoder.attention.values())
    if any(f"{layer}.feed_forward.experts.gate_up_proj" in checkpoint.weights for layer in layers):
        return "under any compressed-tensors config, it leaves Llama 4's fused experts unloaded"
    if _varies_head_dim(checkpoint.config):
        releases = "5.17" if is_kv_only(checkpoint) else "it"
        return f"{releases} raises on a compressed-tensors cache whose head size varies by layer"
    return None


def _declarations(checkpoint: Checkpoint) -> dict[str, bool]:
    block = quantization_config(checkpoint.config) or {}
    return {filenames.CONFIG: is_fp8_scheme(block.get("kv_cache_scheme"))}


def _declare(checkpoint: Checkpoint, per_head: bool) -> Checkpoint:
    # vLLM reads this object raw, so no key may be left to a default.
    scheme = {
        "type": "float",
        "num_bits": 8,
        "strategy": "attn_head" if per_head else "tensor",
        "symmetric": True,
        "dynamic": False,
    }
    block = (quantization_config(checkpoint.config) or _KV_ONLY) | {"kv_cache_scheme": scheme}
    groups = block.get("config_groups") or {}
    if isinstance(groups, dict):
        groups = {name: group for name, group in groups.items() if _quantises_model(group)}
        if not groups and _varies_head_dim(checkpoint.config):
            # compressed_tensors 0.21 raises on Gemma 4's head sizes. This key makes transformers
            # 5.27 load the plain weights without it; engines do not read the key.
            block["dequantize"] = True
        if not groups and any(".experts." in name for name in checkpoint.weights):
            # SGLang raises for a layer that is neither targeted nor ignored.
            groups, block["ignore"] = {"no_weights": _NO_MODULE}, ["re:.*"]
    block["config_groups"] = groups
    if block.get("ignore", []) is None:  # vLLM iterates over it
        block["ignore"] = []
    return with_quantization_config(checkpoint, block)


def _quantises_model(group: object) -> bool:
    """Neither a placeholder, ours or another tool's, nor a description of the old scales."""
    targets = group.get("targets") if isinstance(group, dict) else None
    return targets not in (_NO_MODULE["targets"], ["re:^$"]) and not _is_for_old_scales(group)


def _is_for_old_scales(group: object) -> bool:
    """A group that quantises no weight, only attention's inputs or the outputs of K and V."""
    if not isinstance(group, dict) or group.get("weights") is not None:
        return False
    targets = group.get("targets")
    ends: tuple[str, ...] = ("Attention", "self_attn", "self_attn$")
    if not group.get("input_activations"):
        ends += tuple(name + end for name in (names.K, names.V) for end in ("", "$"))
    return isinstance(targets, list) and all(str(target).endswith(ends) for target in targets)


def _varies_head_dim(config: Json) -> bool:
    text = text_config(config)
    return bool(text.get("per_layer_config") or text.get("global_head_dim"))


def _transformers_fault(checkpoint: Checkpoint, spellings: Sequence[names.Spelling]) -> str | None:
    if fault := architecture_fault(checkpoint):
        return fault
    weights, modules = checkpoint.weights, checkpoint.decoder.attention.values()
    keys = (f"{m}.{p}.{w}" for m in modules for p in _PROJECTIONS for w in _WEIGHT_NAMES)
    if names.ON_MODULE not in spellings and any(key in weights for key in keys):
        return "it needs scale names that a chosen engine refuses, and leaves them uninitialised"
    return None


FORMAT = Format(
    "compressed-tensors",
    (names.ON_MODULE, names.ON_CHILD, names.ON_PROJECTION),
    _declarations,
    _declare,
    _transformers_fault,
)
