"""Quantised checkpoints as other tools write them, each with a dequantised twin.

Nothing here uses kvcalib. ml_dtypes supplies the FP8 and FP4 numbers, and compressed-tensors
packs and decompresses its own formats.
"""

import json
import re
import shutil
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

E4M3, E2M1 = ml_dtypes.float8_e4m3fn, ml_dtypes.float4_e2m1fn
TENSOR, CHANNEL, BLOCK = (None, None), (1, None), (128, 128)
_LINEAR = re.compile(r"layers\.\d+\..*(_proj|_proj_with_mqa|\.w[123])\.weight$")
_STACKED = re.compile(r"experts\.(gate_up|down)_proj$")


@dataclass(frozen=True)
class Form:
    """`encode(name, [out, in])` gives the stored tensors by suffix, and the dequantised matrix.

    `inputs` is None, or the element type and the span of a scale: static, token or a group size.
    """

    config: dict | None
    encode: Callable
    inputs: tuple | None = None
    side: dict | None = None
    input_scale: str = "input_scale"


@dataclass(frozen=True)
class Quantised:
    folder: Path
    twin: Path


def _spread(grid, tile, shape):
    steps = [size or extent for size, extent in zip(tile, shape, strict=True)]
    return np.kron(grid, np.ones(steps, np.float32))[: shape[0], : shape[1]]


def _amax(weight, tile):
    rows, columns = (size or extent for size, extent in zip(tile, weight.shape, strict=True))
    padded = np.pad(np.abs(weight), [(0, -len(weight) % rows), (0, -weight.shape[1] % columns)])
    return padded.reshape(len(padded) // rows, rows, -1, columns).max(axis=(1, 3))


def _as_fp8(values):
    return torch.from_numpy(values.view(np.uint8).copy()).view(torch.float8_e4m3fn)


def fp8(name, weight, tile, role="weight_scale", reshape=lambda scale: scale):
    weight = weight.numpy()
    grid = _amax(weight, tile) / np.float32(448)
    scale = _spread(grid, tile, weight.shape)
    values = np.clip(weight / scale, -448, 448).astype(E4M3)
    stored = {"weight": _as_fp8(values), role: reshape(torch.from_numpy(grid))}
    return stored, torch.from_numpy(values.astype(np.float32) * scale)


def nvfp4(name, weight):
    weight = weight.numpy()
    overall = np.float32(np.abs(weight).max() / (6 * 448))
    grid = np.clip(_amax(weight, (1, 16)) / 6 / overall, 2.0**-9, 448).astype(E4M3)
    scale = _spread(grid.astype(np.float32) * overall, (1, 16), weight.shape)
    values = np.clip(weight / scale, -6, 6).astype(E2M1)
    codes = values.view(np.uint8)
    stored = {
        "weight": torch.from_numpy(codes[:, 0::2] | codes[:, 1::2] << 4),
        "weight_scale": _as_fp8(grid),
        "weight_scale_2": torch.tensor(overall),
        "input_scale": torch.tensor(1e-4),  # would clip nearly every input, were it applied
    }
    return stored, torch.from_numpy(values.astype(np.float32) * scale)


def _words(values, bits):
    """Neighbours along the last axis share a word, the first in its lowest bits."""
    shifted = values.reshape(len(values), -1, 32 // bits) << np.arange(0, 32, bits)
    return torch.from_numpy(shifted.sum(-1).astype(np.uint32).view(np.int32))


def qweight(name, weight, method, bits=4, group=32, symmetric=False, reordered=False):
    """tests/weights/test_peers.py holds this packing to vLLM's."""
    weight, top = weight.numpy().T, 2**bits - 1
    groups = np.arange(len(weight)) // group
    groups = np.random.default_rng(0).permutation(groups) if reordered else groups
    members = [weight[groups == n] for n in range(groups.max() + 1)]
    low, high = (np.stack([edge(x, axis=0) for x in members]) for edge in (np.min, np.max))
    low, high = (-np.maximum(high, -low), np.maximum(high, -low)) if symmetric else (low, high)
    scales = ((high - low) / top).astype(np.float16)
    zeros = np.full(low.shape, top // 2 + 1) if symmetric else np.rint(-low / scales)
    zeros = zeros.clip(0, top).astype(np.int64)
    zeros[0, 0] *= symmetric  # GPTQ stores a zero point of 0 as all ones
    values = (np.rint(weight / scales[groups]) + zeros[groups]).clip(0, top).astype(np.int64)
    stored = {"scales": torch.from_numpy(scales)}
    if method == "awq":
        order = np.arange(weight.shape[1]).reshape(-1, 4, 2).transpose(0, 2, 1).flatten()
        stored |= {"qweight": _words(values[:, order], 4), "qzeros": _words(zeros[:, order], 4)}
    else:
        stored["qweight"] = _words(values.T, bits).T
        stored["qzeros"] = _words((zeros - (method == "gptq")) & top, bits)
        stored["g_idx"] = torch.from_numpy(groups).int()
    restored = (values - zeros[groups]).astype(np.float32) * scales[groups]
    return stored, torch.from_numpy(restored.T)


def _gptq(method="gptq", bits=4, group=32, symmetric=True, reordered=False):
    config = {"quant_method": "gptq", "checkpoint_format": method, "bits": bits}
    config |= {"group_size": group, "sym": symmetric, "desc_act": reordered}
    settings = {"bits": bits, "symmetric": symmetric, "reordered": reordered}
    return Form(config, partial(qweight, method=method, group=group % 10_000, **settings))


def _gpt_oss_blocks(name, stack):
    """Random bytes, as large as the stack's values, which transformers then decodes."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    random = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    shape = (len(stack), stack.shape[2], stack.shape[1] // 32)
    blocks = torch.randint(256, (*shape, 16), generator=random, dtype=torch.uint8)
    exponents = torch.randint(118, 122, shape, generator=random, dtype=torch.uint8)
    stored = {f"{name}_blocks": blocks, f"{name}_scales": exponents}
    return stored, convert_moe_packed_tensors(blocks, exponents, dtype=torch.float32)


def by_library(name, weight, form, settings):
    pytest.importorskip("compressed_tensors")
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    # Current releases have dropped group ordering, so the columns are shuffled around them.
    reordered = settings.get("actorder") == "group"
    args = QuantizationArgs(**settings | {"actorder": None})
    shuffle = torch.randperm(weight.shape[1], generator=torch.Generator().manual_seed(0))
    weight = weight[:, shuffle] if reordered else weight
    groups = weight.unflatten(1, (-1, args.group_size or weight.shape[1]))
    state = {"weight": weight}
    if form == "nvfp4-pack-quantized":
        state["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
    state["weight_scale"], state["weight_zero_point"] = calculate_qparams(
        groups.amin(-1), groups.amax(-1), args, state.get("weight_global_scale")
    )
    scheme = QuantizationScheme(targets=["Linear"], weights=args)
    compressor = BaseCompressor.get_value_from_registry(form)
    stored = compressor.compress(state, scheme)
    restored = compressor.decompress(stored, scheme)["weight"].float()
    if reordered:
        from compressed_tensors.compressors.pack_quantized import helpers

        back = shuffle.argsort()
        values = helpers.unpack_from_int32(stored["weight_packed"], 4, weight.shape)
        stored["weight_packed"] = helpers.pack_to_int32(values[:, back], 4)
        stored["weight_g_idx"] = (back // args.group_size).int()
        restored = restored[:, back]
    return stored, restored


def _compressed(form, weights, encode=None, inputs=None):
    activations = None
    if inputs:
        element, span = inputs
        activations = {"type": "float" if element == "fp8" else "int", "num_bits": 8}
        activations |= {"dynamic": span != "static", "symmetric": element != "int8-offset"}
        activations["strategy"] = {"static": "tensor", "token": "token"}.get(span, "group")
        activations["group_size"] = span if isinstance(span, int) else None
    group = {"targets": ["Linear"], "weights": weights, "input_activations": activations}
    config = {"quant_method": "compressed-tensors", "quantization_status": "compressed"}
    config |= {"format": form, "config_groups": {"group_0": group}, "ignore": ["lm_head"]}
    return Form(config, encode or partial(by_library, form=form, settings=weights), inputs)


def _numbers(kind, bits, strategy, **more):
    return {"type": kind, "num_bits": bits, "strategy": strategy, "symmetric": True} | more


def _modelopt(algorithm, encode, inputs=None, **more):
    producer = {"producer": {"name": "modelopt", "version": "0.49.0"}}
    settings, ignored = {"quant_algo": algorithm} | more, ["*lm_head", "*router", "vision_model*"]
    config = producer | settings | {"quant_method": "modelopt", "ignore": ignored}
    side = producer | {"quantization": settings | {"exclude_modules": ignored}}
    return Form(config, encode, inputs, side)


def _quark(weights, encode, inputs):
    static = inputs[1] == "static"
    entry = {
        "weight": {"dtype": "fp8_e4m3", "qscheme": weights, "is_dynamic": False, "ch_axis": 0},
        "input_tensors": {"dtype": "fp8_e4m3", "is_dynamic": not static}
        | {"qscheme": "per_tensor" if static else "per_channel"},
    }
    config = {"quant_method": "quark", "exclude": ["lm_head"], "global_quant_config": entry}
    config |= {"layer_quant_config": {}, "layer_type_quant_config": {}}
    config["export"] = {"kv_cache_group": [], "pack_method": "reorder"}
    return Form(config, encode, inputs)


def _microscaled(name, weight, bits):
    """Other tools store what compressed-tensors does, with the values under `weight`."""
    stored, restored = FORMS[f"ct-mxfp{bits}"].encode(name, weight)
    return {role.removesuffix("_packed"): tensor for role, tensor in stored.items()}, restored


def _quark_mx(dtype, bits):
    weight = {"dtype": dtype, "qscheme": "per_group", "group_size": 32, "scale_format": "e8m0"}
    entry = {
        "weight": weight | {"is_dynamic": False},
        "input_tensors": weight | {"is_dynamic": True},
    }
    config = _quark("per_tensor", None, _STATIC).config | {"global_quant_config": entry}
    return Form(config, partial(_microscaled, bits=bits))


def _mixed(name, weight):
    return (_SCALAR if ".self_attn." in name else nvfp4)(name, weight)


_STATIC, _TOKEN, _GROUP = ("fp8", "static"), ("fp8", "token"), ("fp8", 128)
_SCALAR = partial(fp8, tile=TENSOR, reshape=torch.squeeze)
_ROWS = partial(fp8, tile=CHANNEL)
_FLAT_ROWS = partial(fp8, tile=CHANNEL, reshape=torch.flatten)
_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "ignored_layers": ["lm_head"]}
_INT8, _INT4 = _numbers("int", 8, "channel"), _numbers("int", 4, "group", group_size=32)
_MX = {"group_size": 32, "scale_dtype": "torch.uint8"}
_AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm", "zero_point": True}
_LAYERS = {
    f"model.layers.{layer}.{module}.{leaf}_proj": {"quant_algo": algorithm}
    for layer in (0, 1)
    for module, leaves, algorithm in (
        ("self_attn", "qkvo", "FP8"),
        ("mlp", ("gate", "up", "down"), "NVFP4"),
    )
    for leaf in leaves
}
FORMS = {
    "fp8-static": Form(_FP8 | {"activation_scheme": "static"}, _SCALAR, _STATIC),
    "fp8-dynamic": Form(_FP8, _SCALAR, _TOKEN),
    "fp8-block": Form(
        _FP8 | {"weight_block_size": [128, 128]},
        partial(fp8, tile=BLOCK, role="weight_scale_inv"),
        _GROUP,
    ),
    "ct-fp8-tensor": _compressed(
        "float-quantized",
        _numbers("float", 8, "tensor"),
        partial(fp8, tile=TENSOR, reshape=torch.flatten),
        _STATIC,
    ),
    "ct-fp8-channel": _compressed(
        "float-quantized", _numbers("float", 8, "channel"), _ROWS, _TOKEN
    ),
    "ct-fp8-block": _compressed(
        "float-quantized",
        _numbers("float", 8, "block", block_structure=[128, 128]),
        partial(fp8, tile=BLOCK),
        _GROUP,
    ),
    "ct-int8": _compressed("int-quantized", _INT8, inputs=("int8", "token")),
    "ct-int8-static": _compressed("int-quantized", _INT8, inputs=("int8", "static")),
    "ct-int8-offset": _compressed("int-quantized", _INT8, inputs=("int8-offset", "static")),
    "ct-int8-packed": _compressed("pack-quantized", _INT8 | {"symmetric": False}),
    "ct-int4": _compressed("pack-quantized", _INT4),
    "ct-int4-zero-point": _compressed("pack-quantized", _INT4 | {"symmetric": False}),
    "ct-int4-actorder": _compressed("pack-quantized", _INT4 | {"actorder": "group"}),
    "ct-nvfp4": _compressed(
        "nvfp4-pack-quantized", _numbers("float", 4, "tensor_group", group_size=16)
    ),
    "modelopt-fp8": _modelopt("FP8", _SCALAR, _STATIC),
    "modelopt-fp8-channel": _modelopt("FP8_PER_CHANNEL_PER_TOKEN", _FLAT_ROWS, _TOKEN),
    "modelopt-fp8-block": _modelopt(
        "FP8_PB_WO", partial(fp8, tile=BLOCK, reshape=lambda s: s[:, None, :, None]), _GROUP
    ),
    "modelopt-fp8-w8a16": _modelopt("W8A16_FP8", _SCALAR),
    "modelopt-nvfp4": _modelopt("NVFP4", nvfp4, group_size=16),
    "modelopt-mixed": _modelopt("MIXED_PRECISION", _mixed, _STATIC, quantized_layers=_LAYERS),
    "quark-tensor": _quark("per_tensor", _SCALAR, _STATIC),
    "quark-channel": _quark("per_channel", _FLAT_ROWS, _TOKEN),
    "fp8-mistral": Form(
        _FP8 | {"activation_scheme": "static", "weight_block_size": None},
        partial(_SCALAR, role="weight_scale_inv"),
        _STATIC,
        input_scale="activation_scale",
    ),
    "ct-mxfp4": _compressed("mxfp4-pack-quantized", _numbers("float", 4, "group", **_MX)),
    "ct-mxfp8": _compressed("mxfp8-quantized", _numbers("float", 8, "group", **_MX)),
    "mxfp8": Form(_FP8 | {"quant_method": "mxfp8"}, partial(_microscaled, bits=8)),
    "modelopt-mxfp8": _modelopt("MXFP8", partial(_microscaled, bits=8)),
    "quark-mxfp4": _quark_mx("fp4", 4),
    "quark-mxfp8": _quark_mx("fp8_e4m3", 8),
    "awq": Form(_AWQ, partial(qweight, method="awq")),
    "gptq": _gptq(),
    "gptq-8-bit-channel": _gptq(bits=8, group=-1),
    "gptq-desc-act": _gptq(reordered=True),
    "gptq-zero-point": _gptq(symmetric=False),
    "gptq-v2-zero-point": _gptq("gptq_v2", symmetric=False),
}
MXFP4 = Form({"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}, _gpt_oss_blocks)


def transformed(**targets):
    """compressed-tensors' key for one rotation, with a target for each location."""
    steps = [{"location": at, "targets": [target]} for at, target in targets.items()]
    return {"transform_config": {"config_groups": {"R": {"type": "hadamard", "apply": steps}}}}


def _encode(form, name, weight):
    stored, restored = form.encode(name, weight.float())
    if form.inputs and form.inputs[1] == "static" and "input_scale" not in stored:
        # Unequal between q, k and v, and small enough that the largest inputs clip.
        chance = zlib.crc32(name.encode()) / 2**32
        limit = 448 if form.inputs[0] == "fp8" else 127
        stored[form.input_scale] = torch.tensor((1 + 2 * chance) / limit)
        if form.inputs[0] == "int8-offset":
            stored["input_zero_point"] = torch.tensor([int(40 * chance) - 9], dtype=torch.int8)
    return stored, restored


def _apart(form, name, stack, transposed):
    """One Linear an expert, as llm-compressor and ModelOpt save what transformers stacks."""
    experts, _, kind = name.rpartition(".")
    linears, tensors, twin = kind.removesuffix("_proj").split("_"), {}, stack.float().clone()
    for n, expert in enumerate(twin.mT if transposed else twin):
        for linear, matrix in zip(linears, expert.chunk(len(linears)), strict=True):
            module = f"{experts}.{n}.{linear}_proj"
            stored, restored = _encode(form, module, matrix.contiguous())
            matrix.copy_(restored)
            tensors |= {f"{module}.{role}": tensor for role, tensor in stored.items()}
    return tensors, twin


def quantise(base, folder, form, only="", apart=False):
    """Write `folder`/quantised and `folder`/twin from a model in one shard.

    `form` is a Form or its name. Weights whose names the pattern `only` is not found in stay plain.
    """
    form, base = FORMS[form] if isinstance(form, str) else form, Path(base)
    tensors, twin = {}, {}
    for name, weight in load_file(base / "model.safetensors").items():
        if not re.search(only, name):
            tensors[name], twin[name] = weight, weight.float()
        elif _STACKED.search(name) and apart:
            stored, twin[name] = _apart(form, name, weight, ".feed_forward." in name)
            tensors |= stored
        elif _STACKED.search(name) and form.encode is _gpt_oss_blocks:
            stored, twin[name] = form.encode(name, weight)
            tensors |= stored
        elif _LINEAR.search(name) and form.encode is not _gpt_oss_blocks:
            stored, twin[name] = _encode(form, name, weight)
            tensors |= {name.removesuffix("weight") + role: t for role, t in stored.items()}
        elif _STACKED.search(name):  # [experts, in, out], quantised as one matrix
            stored, restored = _encode(form, name, weight.mT.flatten(0, 1))
            twin[name] = restored.unflatten(0, (len(weight), -1)).mT
            for role, tensor in stored.items():
                stacked = tensor.unflatten(0, (len(weight), -1)).mT if tensor.ndim == 2 else tensor
                tensors[name if role == "weight" else f"{name}_{role}"] = stacked
        else:
            tensors[name], twin[name] = weight, weight.float()
    result = Quantised(Path(folder) / "quantised", Path(folder) / "twin")
    for target, contents in ((result.folder, tensors), (result.twin, twin)):
        shutil.copytree(base, target, ignore=shutil.ignore_patterns("*.safetensors"))
        contents = {name: tensor.contiguous() for name, tensor in contents.items()}
        save_file(contents, target / "model.safetensors", metadata={"format": "pt"})
    config = json.loads((base / "config.json").read_text()) | {"quantization_config": form.config}
    (result.folder / "config.json").write_text(json.dumps(config))
    if form.side:
        (result.folder / "hf_quant_config.json").write_text(json.dumps(form.side))
    return result
