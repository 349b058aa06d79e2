"""The ways to store a layer's edited weights, so that the engine still loads its fused QKV.

    Store        unquantised weights keep their dtype
    Requantised  8-bit weights are rounded again, to their own format
    Unpacked     Q, K and V become 16-bit: a second rounding to 4 bits would undo the edit's gain

No edited weight stays in memory. Each is worked out again, or read back, as its shard is written.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save
from torch import Tensor, nn

from kvcalib.checkpoint import names
from kvcalib.checkpoint.contents import Checkpoint
from kvcalib.checkpoint.shards import TensorInfo
from kvcalib.checkpoint.write.destination import as_output_error
from kvcalib.runtime.attention import real_tokens
from kvcalib.runtime.batches import Batch
from kvcalib.runtime.forward import Layer
from kvcalib.weights import encode, stored_weights
from kvcalib.weights.matrix import TORCH_DTYPES, Matrix, as_tensor
from kvcalib.weights.scheme import PER_TENSOR

from .feedback import Moments, round_with_feedback
from .maps import LayerEdit
from .rounding import FP8_NOISE

# What becomes of each stored tensor that changes. None removes it.
Changes = dict[str, TensorInfo | None]

_INT8_NOISE = (5 / 127) ** 2 / 12  # in a row that reaches five sigma


def choose_stores(
    checkpoint: Checkpoint, scratch: Path, device: torch.device
) -> dict[int, "Store"]:
    """By layer. Settled weights wait in the folder `scratch` until they are written."""
    weights, stores = stored_weights(checkpoint), {}
    for layer, path in checkpoint.decoder.attention.items():
        matrices = {
            parameter: weight.matrix
            for parameter in (f"{name}.weight" for name in (*names.HOLD_QK, names.V))
            if (weight := weights.get(f"{path}.{parameter}")) and weight.matrix
        }
        kind = Store if not matrices else Requantised if _can_round(matrices) else Unpacked
        stores[layer] = kind(checkpoint, path, matrices, scratch / f"{layer}.safetensors", device)
    return stores


def _can_round(matrices: Mapping[str, Matrix]) -> bool:
    """Not integers that share a scale with V's, which a new scale would round again."""
    schemes = [matrix.scheme for matrix in matrices.values()]
    shares = len(schemes) == 1 and schemes[0].tile[0] != 1 and not encode.is_float(schemes[0])
    return all(map(encode.can_encode, schemes)) and not shares


@dataclass(frozen=True)
class Store:
    """For the attention module at `path`. `matrices` are its quantised Q, K and V, by parameter."""

    checkpoint: Checkpoint
    path: str
    matrices: Mapping[str, Matrix]
    file: Path
    device: torch.device

    @property
    def noise(self) -> float:
        """The variance that plain rounding adds to an edited Q or K weight, over its square."""
        return 0.0

    def rounded(self, edit: LayerEdit, module: nn.Module) -> LayerEdit:
        """The edit, with the values that the loaded `module` has once it is stored."""
        values = {
            name: edit.apply(name, module.get_parameter(name).float()).to(self._dtype(name))
            for name in edit.parameters
            if name not in edit.values
        }
        return replace(edit, values={**edit.values, **values})

    def settled(self, edit: LayerEdit, layer: Layer, batches: Sequence[Batch]) -> LayerEdit:
        """As `rounded`, but with the very values that `changes` will write."""
        return self.rounded(edit, layer.attention_module)

    def changes(self, edit: LayerEdit) -> Changes:
        def edited(name: str) -> Tensor:
            return edit.apply(name, self._read(f"{self.path}.{name}"))

        plain = {f"{self.path}.{p}": p for p in edit.parameters if p not in self.matrices}
        return {name: self._with(name, partial(edited, p)) for name, p in plain.items()}

    def new_forms(self) -> Changes:
        """The names, dtypes and shapes that an edit of the projections changes."""
        return {}

    @property
    def scratch_bytes(self) -> int:
        """About the most that `settled` writes to `file`."""
        return 0

    def _dtype(self, parameter: str) -> torch.dtype:
        header = self.checkpoint.weights.get(f"{self.path}.{parameter}")
        if header is None or parameter in self.matrices:
            return torch.float16 if self.checkpoint.decoder.dtype == "float16" else torch.bfloat16
        return TORCH_DTYPES[header.dtype]

    def _touched(self, edit: LayerEdit) -> list[str]:
        """An edit of the norms alone touches no quantised weight."""
        return [name for name in edit.parameters if name in self.matrices]

    def _read(self, name: str) -> Tensor:
        header, files = self.checkpoint.weights[name], self.checkpoint.files
        stored = partial(files.read, str(header.origin), header.start, header.end - header.start)
        return as_tensor(header, (header.content or stored)()).to(self.device)

    def _with(self, name: str, value: Callable[[], Tensor]) -> TensorInfo:
        def content() -> bytes:
            return value().flatten().view(torch.uint8).cpu().numpy().tobytes()

        return replace(self.checkpoint.weights[name], content=content)


class Requantised(Store):
    """The config, V and the inputs' scales stay as they are."""

    @property
    def noise(self) -> float:
        is_float = any(encode.is_float(matrix.scheme) for matrix in self.matrices.values())
        return FP8_NOISE if is_float else _INT8_NOISE

    @property
    def scratch_bytes(self) -> int:
        return sum(math.prod(matrix.shape) for matrix in self.matrices.values())

    def rounded(self, edit: LayerEdit, module: nn.Module) -> LayerEdit:
        if self._touched(edit) and not edit.values:
            edit, _ = self._encoded(edit, module)
        return super().rounded(edit, module)

    def settled(self, edit: LayerEdit, layer: Layer, batches: Sequence[Batch]) -> LayerEdit:
        if touched := self._touched(edit):
            moments = input_moments(layer, touched[0], batches)
            edit, tensors = self._encoded(edit, layer.attention_module, moments)
            with as_output_error(str(self.file.parent)):
                self.file.write_bytes(save(tensors))
        return super().settled(edit, layer, batches)

    def changes(self, edit: LayerEdit) -> Changes:
        def saved(name: str) -> Tensor:
            with safe_open(self.file, "pt") as tensors:
                value: Tensor = tensors.get_tensor(name)
                return value

        matrices = [self.matrices[name] for name in self._touched(edit)]
        stored = [name for m in matrices for name in (m.header.name, _scale_name(m))]
        return super().changes(edit) | {n: self._with(n, partial(saved, n)) for n in stored}

    def _encoded(
        self, edit: LayerEdit, module: nn.Module, moments: Moments | None = None
    ) -> tuple[LayerEdit, dict[str, Tensor]]:
        """The edit with its decoded values, and the tensors to store, by name."""
        stock = {name: module.get_parameter(name).float() for name in self._touched(edit)}
        weights = {name: edit.apply(name, value) for name, value in stock.items()}
        changed = {name: (weights[name] != value).any(1) for name, value in stock.items()}
        decoded, tensors = {}, {}
        for name, stored_scale in self._new_scales(weights, changed).items():
            matrix, weight, rows = self.matrices[name], weights[name], changed[name]
            scale = encode.by_element(stored_scale, matrix.scheme.tile, weight.shape)
            nearest = partial(encode.nearest, matrix.scheme)
            values = nearest(weight / scale)
            if moments:
                values[rows] = round_with_feedback(weight[rows], scale[rows], nearest, moments)
            decoded[name] = values * scale
            tensors[matrix.header.name] = encode.stored_values(matrix.scheme, values)
            tensors[_scale_name(matrix)] = stored_scale.clone()
        return replace(edit, values=decoded), tensors

    def _new_scales(
        self, weights: Mapping[str, Tensor], changed: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        old = self._old_scales
        schemes, fused = {name: self.matrices[name].scheme for name in weights}, [*old.values()]
        scales = {
            name: encode.new_scale(schemes[name], weight, changed[name], old[name], fused)
            for name, weight in weights.items()
        }
        if all(encode.is_float(each) and each.tile == PER_TENSOR for each in schemes.values()):
            # vLLM would round the one with the smaller scale again.
            largest = torch.stack([scale.amax() for scale in scales.values()]).amax()
            return {name: largest.expand_as(scale) for name, scale in scales.items()}
        return scales

    @cached_property
    def _old_scales(self) -> dict[str, Tensor]:
        return {name: self._read(_scale_name(matrix)) for name, matrix in self.matrices.items()}


class Unpacked(Store):
    """V is decoded too, since an engine's fused matrix has one format."""

    def changes(self, edit: LayerEdit) -> Changes:
        return super().changes(edit) | (self._unpacked(edit) if self._touched(edit) else {})

    def new_forms(self) -> Changes:
        return self._unpacked(LayerEdit())

    def _unpacked(self, edit: LayerEdit) -> Changes:
        changes: Changes = {}
        for name, matrix in self.matrices.items():
            changes |= dict.fromkeys(matrix.parts(self.checkpoint.weights))
            changes[matrix.header.name] = replace(
                self._with(matrix.header.name, partial(self._decoded, edit, name)),
                name=matrix.name,
                dtype="F16" if self._dtype(name) == torch.float16 else "BF16",
                shape=matrix.shape,
                end=matrix.header.start + 2 * math.prod(matrix.shape),
            )
        return changes

    def _decoded(self, edit: LayerEdit, parameter: str) -> Tensor:
        matrix = self.matrices[parameter]
        parts = {name: self._read(name) for name in matrix.parts(self.checkpoint.weights)}
        return edit.apply(parameter, matrix.decode(parts, torch.float32)).to(self._dtype(parameter))


def _scale_name(matrix: Matrix) -> str:
    return matrix.companion_name(matrix.scheme.scale)


def input_moments(layer: Layer, weight: str, batches: Sequence[Batch]) -> Moments:
    """Of what the parameter `weight` multiplies."""
    linear = layer.attention_module.get_submodule(weight.removesuffix(".weight"))
    moments = Moments(torch.zeros(2 * [linear.weight.shape[1]], device=linear.weight.device))
    inputs: list[Tensor] = []
    with linear.register_forward_pre_hook(lambda _, args: inputs.append(args[0])):
        for batch in batches:
            layer.at(batch).attention()
            moments.add(real_tokens(inputs[-1].view(*batch.ids.shape, -1), batch.lengths))
            inputs.clear()
    return moments
