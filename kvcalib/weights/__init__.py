"""Quantised weights: how each format stores them, and how it rounds their input activations.

Each format has one file, which reads its config into a WeightScheme for every Linear. The rest is
shared: matrix.py decodes a weight, rounding.py rounds an input, and activations.py hooks that in.
On a GPU, kernel.py does the rounding, and the product is in fp8: torch's own, or product.py's.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from kvcalib.checkpoint import shards
from kvcalib.checkpoint.contents import Checkpoint
from kvcalib.checkpoint.formats import quant_method
from kvcalib.checkpoint.formats.rotations import rotates_at_inference
from kvcalib.checkpoint.names import DOWN, GATE_UP, LATENT_UP, LLAMA_LINEARS, PACKED
from kvcalib.errors import CheckpointError

from . import compressed_tensors, fp8, modelopt, mxfp4, mxfp8, quark, qweight
from .matrix import FLOATS, Matrix, Stored
from .rounding import Fp8Weight, Rounding
from .scheme import Inputs, SchemeLookup, unsupported

_FORMATS: dict[str | None, Callable[[Checkpoint], SchemeLookup]] = {
    None: lambda checkpoint: lambda module: None,
    "compressed-tensors": compressed_tensors.schemes,
    "fp8": fp8.schemes,
    "modelopt": modelopt.schemes,
    "quark": quark.schemes,
    "awq": qweight.awq_schemes,
    "gptq": qweight.gptq_schemes,
    "mxfp4": mxfp4.schemes,
    "mxfp8": mxfp8.schemes,
}
_LAYOUTS = {"weight": Matrix, "blocks": mxfp4.Blocks}
# Tensors that are no weights themselves, whatever their dtype: scales and the like, and masks.
_COMPANION = re.compile(
    r"(_scale(s|_inv|_2)?|_zero_point|[._]g_idx|_shape|\.qzeros|\.(attn|attention)\.bias)$"
)
_STACKED_EXPERTS = tuple(f".experts.{name}" for name in (GATE_UP, DOWN))
_STACKS: dict[str | None, tuple[str, ...]] = {
    "modelopt": tuple(f".feed_forward{name}" for name in _STACKED_EXPERTS),
    "fp8": _STACKED_EXPERTS,
    "mxfp4": tuple(f"{name}_blocks" for name in _STACKED_EXPERTS),
}
_PROJECTION_WEIGHTS = tuple(f".{name}.weight" for name in LLAMA_LINEARS)
_EXPERT = re.compile(r"(?<=\.experts)\.\d+(?=\.)")


@dataclass(frozen=True)
class Weight:
    """One tensor of the unquantised model, and the stored `parts` that it is decoded from.

    Each function gets all the stored tensors of this weight's decoder layer, on the device.
    `decode` gives the tensor, in the compute dtype if it was quantised. `input_rounding`, where
    the format quantises activations, gives the function that the layer's input passes through.
    `as_fp8` is given where the fp8 matrix units can take the stored weight and that input.
    A `spare` weight is left out if the model has no parameter for it. A quantised one has its
    `matrix`.
    """

    parts: tuple[str, ...]
    decode: Callable[[Stored, torch.dtype], Tensor]
    input_rounding: Callable[[Stored], Rounding] | None = None
    spare: bool = False
    as_fp8: Callable[[Stored], Fp8Weight] | None = None
    matrix: Matrix | None = None


def stored_weights(checkpoint: Checkpoint) -> dict[str, Weight]:
    """Group the stored tensors under the names that the unquantised model would give them.

    Every tensor of `checkpoint.weights` is a part of exactly one Weight. A tensor that no scheme
    needs becomes a Weight of its own, which the loader reports as unused. Reads no tensor data.
    """
    method = quant_method(checkpoint)
    if method not in _FORMATS:
        raise unsupported(f"the {method} weights of {checkpoint.name}")
    if rotates_at_inference(checkpoint):
        raise unsupported("weights with rotations that run at inference")
    weights = {}
    for (fused, inputs), matrices in _fused(checkpoint, _FORMATS[method](checkpoint)).items():
        rounding = _input_rounding(fused, inputs, matrices)
        for matrix in matrices:
            as_fp8 = matrix.as_fp8 if rounding and matrix.suits_fp8_units else None
            parts = matrix.parts(checkpoint.weights)
            weights[matrix.name] = Weight(
                parts, matrix.decode, rounding, as_fp8=as_fp8, matrix=matrix
            )
    taken = {part for weight in weights.values() for part in weight.parts}
    for name in sorted(checkpoint.weights.keys() - taken):
        if name in weights:
            raise CheckpointError(
                f"{checkpoint.name} has {name} both packed and unpacked.",
                "Remove the shards of the other export.",
            )
        # AutoGPTQ gave every Linear a bias, of zeros if it had none.
        spare = method == "gptq" and name.endswith(".bias")
        weights[name] = _unquantised(name, spare)
    return weights


def _unquantised(name: str, spare: bool) -> Weight:
    return Weight((name,), lambda stored, dtype: stored[name], spare=spare)


def _fused(
    checkpoint: Checkpoint, schemes: SchemeLookup
) -> dict[tuple[str, Inputs | None], list[Matrix]]:
    """The quantised weights, by the matrix that vLLM fuses them into. A layer's experts are one."""
    groups = defaultdict(list)
    for module, matrix in _matrices(checkpoint, schemes):
        parent, _, leaf = _EXPERT.sub("", module).rpartition(".")
        groups[f"{parent}.{PACKED.get(leaf, leaf)}", matrix.scheme.inputs].append(matrix)
    return groups


def _matrices(checkpoint: Checkpoint, schemes: SchemeLookup) -> Iterator[tuple[str, Matrix]]:
    """The tensors and the config must agree on what is quantised: engines go by the config."""
    layers = {module.rpartition(".")[0] for module in checkpoint.decoder.attention.values()}
    in_decoder = tuple(f"{layer}." for layer in layers)
    stacks = _STACKS.get(quant_method(checkpoint), ())
    for name, header in checkpoint.weights.items():
        module, _, leaf = name.rpartition(".")
        if header.dtype in (*FLOATS, "I64", "BOOL") or _COMPANION.search(name):
            if (
                name.endswith(_PROJECTION_WEIGHTS)
                and name.startswith(in_decoder)
                and schemes(module)
            ):
                raise _disagreement(checkpoint, header, "quantises it")
            continue
        if name.endswith(stacks):
            module = name
        elif leaf not in ("weight", "weight_packed", "qweight"):
            raise unsupported(f"{header.dtype} weights such as {name}")
        if (scheme := schemes(module)) is None:
            raise _disagreement(checkpoint, header, "leaves it unquantised")
        if (leaf == "qweight") == (scheme.layout in _LAYOUTS):
            raise _disagreement(checkpoint, header, "is that of another format")
        yield module, _LAYOUTS.get(scheme.layout, qweight.QWeight)(header, scheme)


def _input_rounding(
    fused: str, inputs: Inputs | None, matrices: list[Matrix]
) -> Callable[[Stored], Rounding] | None:
    # MLA caches the input of kv_b_proj as it is, and decodes with that weight dequantised.
    if inputs is None or fused.endswith((f".{LATENT_UP}", ".embed_tokens")):
        return None
    scales = [m.companion_name(m.scheme.input_scale) for m in matrices if inputs.static]
    asymmetric = inputs.static and not inputs.symmetric
    zero_points = [matrix.companion_name("input_zero_point") for matrix in matrices if asymmetric]
    return partial(_rounding, inputs, fused, scales, zero_points)


def _rounding(
    inputs: Inputs, fused: str, scales: list[str], zero_points: list[str], stored: Stored
) -> Rounding:
    read = stored.__getitem__
    return Rounding(inputs, fused, tuple(map(read, scales)), tuple(map(read, zero_points)))


def _disagreement(checkpoint: Checkpoint, header: shards.TensorInfo, claim: str) -> CheckpointError:
    return CheckpointError(
        f"{header.name} is {header.dtype}, but the config of {checkpoint.name} {claim}.",
        "Use the config that belongs to these weights, and check its list of ignored modules.",
    )
