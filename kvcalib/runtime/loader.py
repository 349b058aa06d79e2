"""Move one part of a checkpoint's weights into the model at a time."""

import copy
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from itertools import accumulate
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.modeling_utils import LoadStateDictConfig

from kvcalib.checkpoint.contents import Checkpoint
from kvcalib.errors import MATCH_CONFIG, CheckpointError, UnsupportedError
from kvcalib.weights import stored_weights
from kvcalib.weights.activations import round_inputs
from kvcalib.weights.rounding import Rounding
from kvcalib.weights.scheme import BLOCK

from .compute import Compute, says_out_of_memory
from .experts import Stack, group, grouped_stacks
from .intercept import check_interceptable
from .mask import STATIC_ONLY
from .meta_model import output_head
from .shard_reader import ShardReader
from .weight_map import Slot, check_complete, place_weights

_LAYER = re.compile(r"(?P<layers>.*?)\.\d+\.")


class WeightLoader:
    """Knows which stored tensors make each parameter. A part is a list of Weight names."""

    def __init__(self, checkpoint: Checkpoint, model: Any, compute: Compute) -> None:
        self.checkpoint, self.model, self.compute = checkpoint, model, compute
        self.encoded = stored_weights(checkpoint)
        self._shards = ShardReader(checkpoint, compute.device)
        self._upload_stream = torch.cuda.Stream(compute.device) if compute.on_gpu else None
        self._rules = get_model_conversion_mapping(model)
        self._expected = model.state_dict()
        self._buffers = {name for name, _ in model.named_buffers()}
        places = place_weights(list(self.encoded), model, self._rules, self._expected)
        self._places = {
            name: place
            for name, place in places.items()
            if place.target in self._expected or not self.encoded[name].spare
        }
        self.attention_paths = self._attention_paths()
        self.layers_path = _LAYER.split(next(iter(self.attention_paths.values())))[1]
        self.decoder_path = self.layers_path.rpartition(".")[0]
        head = output_head(model)
        self._head_path = next(path for path, module in model.named_modules() if module is head)
        self._ties = dict(model.all_tied_weights_keys)
        self._has_towers = model.config.get_text_config() is not model.config
        for path in self.attention_paths.values():
            check_interceptable(model.get_submodule(path), checkpoint.decoder.is_mla)
        needed = [target for target in self._expected if self._is_text(target)]
        check_complete(checkpoint, model, self._places, needed, self._is_text)
        self._parts: dict[int | None, list[str]] = defaultdict(list)
        for name, place in self._places.items():
            if place.target in self._expected and self._is_text(place.target):
                self._check_stored_shape(name)
                self._parts[self._layer_of(place.target)].append(name)
        self._guard_absent_weights()

    def layer(self, index: int) -> list[str]:
        return self._parts[index]

    def outer(self, with_head: bool) -> list[str]:
        """The embeddings, the final norm and, if wanted or tied to them, the output head."""
        if with_head or self._ties:
            return self._parts[None]
        head = f"{self._head_path}."
        return [
            name for name in self._parts[None] if not self._places[name].target.startswith(head)
        ]

    def read(self, part: Iterable[str]) -> dict[str, Tensor]:
        """Bring a part's stored tensors to the device. Safe beside running work, on any thread."""
        names = [stored for weight in part for stored in self.encoded[weight].parts]
        with self._upload_stream or nullcontext():
            return self._shards.read(names)

    def release_embeddings(self) -> None:
        """A pass that wants no logits has no more use for them once its rows are embedded."""
        table = self.model.get_input_embeddings().weight
        named = self.model.named_parameters(remove_duplicate=False)
        self._release({name for name, weight in named if weight is table})

    def close_shards(self) -> None:
        """At the end of a pass, so that the next one reads the files afresh."""
        self._shards.close()

    @contextmanager
    def installed(self, part: list[str], stored: dict[str, Tensor]) -> Iterator[None]:
        """Give the model these weights for the length of the block. Empties `stored`."""
        targets = {target for name in part for target in self._places[name].targets}
        with ExitStack() as undo:
            undo.callback(self._release, targets)
            scales = self._fuse_experts(part, stored)
            self._load([name for name in part if not self._places[name].slot], stored)
            roundings = {
                self._places[name].target: rounding(stored)
                for name in part
                if (rounding := self.encoded[name].input_rounding)
            }
            in_fp8 = {
                self._places[name].target: as_fp8(stored)
                for name in part
                if not self._places[name].converted and (as_fp8 := self.encoded[name].as_fp8)
            }
            self._wait_for_gpu()
            stored.clear()
            for pair in self._ties.items():
                for empty, loaded in (pair, pair[::-1]):
                    if loaded in targets and empty not in targets:
                        self._set(empty, self.model.get_parameter(loaded))
                        targets.add(empty)
            self._group_experts(targets, roundings, scales, undo)
            round_inputs(self.model, roundings, in_fp8, undo)
            yield

    def _fuse_experts(self, part: list[str], stored: dict[str, Tensor]) -> dict[str, Tensor]:
        """Fill each stack of experts that are stored apart. Gives the scales of those in fp8."""
        stacks: dict[str, dict[str, Slot]] = defaultdict(dict)
        for name in part:
            if slot := self._places[name].slot:
                stacks[self._places[name].target][name] = slot
        scales = {}
        for target, slots in stacks.items():
            in_fp8 = self._stays_in_fp8(target, slots)
            dtype = torch.float8_e4m3fn if in_fp8 else None
            fused = torch.empty_like(
                self._expected[target], dtype=dtype, device=self.compute.device
            )
            self._set(target, fused)
            # One by one, straight into its place: stacking would hold them all three times.
            for name, slot in slots.items():
                room, weight = slot.of(fused), self.encoded[name]
                matrix = stored[name] if in_fp8 else weight.decode(stored, self.compute.dtype)
                self._check_shape(name, matrix.shape, room.shape)
                room.copy_(matrix)
            if in_fp8:
                scales[target] = self._stacked_scales(slots, stored).unflatten(0, (len(fused), -1))
        return scales

    def _stays_in_fp8(self, target: str, slots: dict[str, Slot]) -> bool:
        """The stack must be its matrices' rows, end to end, with no block of scales cut short."""
        path, _, leaf = target.rpartition(".")
        experts: Any = self.model.get_submodule(path)
        if leaf not in grouped_stacks(experts, self.compute) or experts.is_transposed:
            return False
        schemes = set()
        for name, slot in slots.items():
            weight = self.encoded[name]
            if not (weight.as_fp8 and weight.matrix) or slot.dim or slot.interleaved:
                return False
            scheme = weight.matrix.scheme
            if scheme.inputs and scheme.inputs.group and weight.matrix.shape[0] % BLOCK:
                return False
            schemes.add((scheme.tile, scheme.inputs))
        return len(schemes) == 1

    def _stacked_scales(self, slots: dict[str, Slot], stored: dict[str, Tensor]) -> Tensor:
        """By block, or else by row: gate and up may each have a scale for the whole tensor."""
        scales = []
        for name in sorted(slots, key=lambda name: (slots[name].expert, slots[name].order)):
            matrix = self.encoded[name].matrix
            assert matrix
            scale = matrix.as_fp8(stored).scale
            scales.append(scale if matrix.scheme.tile[0] else scale.expand(matrix.shape[0], 1))
        return torch.cat(scales)

    def _group_experts(
        self,
        targets: set[str],
        roundings: dict[str, Rounding],
        scales: dict[str, Tensor],
        undo: ExitStack,
    ) -> None:
        """Those that our kernel runs round their own inputs, so they leave `roundings`."""
        for path in {target.rpartition(".")[0] for target in targets}:
            experts, stacks = self.model.get_submodule(path), []
            for name in grouped_stacks(experts, self.compute):
                target = f"{path}.{name}"
                rounding = roundings.pop(target, None)
                stacks.append(Stack.of(experts, name, rounding, scales.get(target)))
            if stacks:
                group(experts, stacks[0], stacks[1], undo)

    def _load(self, names: list[str], stored: dict[str, Tensor]) -> None:
        tensors = {name: self.encoded[name].decode(stored, self.compute.dtype) for name in names}
        config = LoadStateDictConfig(
            weight_mapping=self._rules,
            device_map={"": self.compute.device},
            dtype=self.compute.dtype,
            dtype_plan=self.model._get_dtype_plan(self.compute.dtype),
        )
        model = self._listing_only(names)
        report, _ = loading.convert_and_load_state_dict_in_model(model, tensors, config)
        for name, trace in report.conversion_errors.items():
            if says_out_of_memory(trace):
                raise torch.OutOfMemoryError(trace)  # transformers keeps only the text
            self._refuse_mismatch(f"the stored parts of {name} do not fit together")
        for name, got, due in sorted(report.mismatched_keys):
            self._check_shape(name, got, due)

    def _listing_only(self, names: list[str]) -> Any:
        """The model, with its modules shared, listing no tensors but those that `names` go into.

        transformers' loader starts by listing a model's tensors: those of all layers, for each one.
        """
        targets = {t: self._expected[t] for name in names for t in self._places[name].targets}
        buffers = {t: x for t, x in targets.items() if t in self._buffers}
        model = copy.copy(self.model)
        model.state_dict, model.named_buffers = targets.copy, buffers.items
        return model

    def _wait_for_gpu(self) -> None:
        """Before freeing uploaded tensors: the side stream may overwrite their memory at once."""
        if self.compute.on_gpu:
            torch.cuda.current_stream(self.compute.device).synchronize()

    def _release(self, targets: set[str]) -> None:
        self._wait_for_gpu()
        for target in targets:
            self._set(target, self._expected[target])

    def _set(self, target: str, value: Tensor) -> None:
        path, _, name = target.rpartition(".")
        module = self.model.get_submodule(path)
        is_buffer = name in module._buffers
        setattr(module, name, value if is_buffer else nn.Parameter(value, requires_grad=False))

    def _attention_paths(self) -> dict[int, str]:
        """Each attention module's name in the model, going by where its first weight belongs."""
        first_target: dict[str, str] = {}
        for name, place in self._places.items():
            if place.target in self._expected:
                for module in accumulate(name.split(".")[:-1], "{}.{}".format):
                    first_target.setdefault(module, place.target)
        return {
            layer: self._attention_path(on_disk, first_target.get(on_disk, ""))
            for layer, on_disk in self.checkpoint.decoder.attention.items()
        }

    def _attention_path(self, on_disk: str, target: str) -> str:
        """It lies as deep in its layer as it does on disk."""
        if (layer := _LAYER.match(target)) is None:
            raise UnsupportedError(
                f"{type(self.model).__name__} has no module for the weights of {on_disk}.",
                MATCH_CONFIG,
            )
        depth = len(_LAYER.sub("", f".{on_disk}", 1).split("."))
        return layer[0] + ".".join(target[layer.end() :].split(".")[:depth])

    def _layer_of(self, target: str) -> int | None:
        rest = target.removeprefix(f"{self.layers_path}.")
        return None if rest == target else int(rest.partition(".")[0])

    def _is_text(self, target: str) -> bool:
        prefixes = (f"{self.decoder_path}.", f"{self._head_path}.")
        return not self._has_towers or target.startswith(prefixes)

    def _check_stored_shape(self, name: str) -> None:
        """Where the header tells, fail now and not when the run reaches this layer."""
        place = self._places[name]
        if self.encoded[name].parts == (name,) and (place.slot or not place.converted):
            due = self._expected[place.target]
            due = place.slot.of(due) if place.slot else due
            self._check_shape(name, self.checkpoint.weights[name].shape, due.shape)

    def _check_shape(self, name: str, got: Sequence[int], due: Sequence[int]) -> None:
        if list(got) != list(due):
            self._refuse_mismatch(f"{name} is {list(got)}, not {list(due)}")

    def _refuse_mismatch(self, fault: str) -> NoReturn:
        raise CheckpointError(
            f"{self.checkpoint.name} does not match its config: {fault}.", MATCH_CONFIG
        )

    def _guard_absent_weights(self) -> None:
        """A product with a weight left on the meta device can give garbage and no error."""

        def refuse(fault: str, *_: object) -> NoReturn:
            raise UnsupportedError(f"{type(self.model).__name__} {fault}.", STATIC_ONLY)

        for tied, source in self._ties.items():
            if self._is_text(tied) and self._layer_of(tied) != self._layer_of(source):
                refuse(f"shares {source} with another layer")
        for path in {t.rpartition(".")[0] for t in self._expected if not self._is_text(t)}:
            module = self.model.get_submodule(path)
            if not self.decoder_path.startswith(path):
                fault = f"runs {path}, which is outside its text decoder, on text"
                module.register_forward_pre_hook(partial(refuse, fault))
                module._parameters.clear()  # a model takes its device from its first parameter
