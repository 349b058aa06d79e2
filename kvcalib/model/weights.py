"""Move one part of a checkpoint's weights into the skeleton at a time."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.modeling_utils import LoadStateDictConfig

from ..checkpoint.contents import Checkpoint
from ..errors import CheckpointError, UnsupportedError
from .activations import round_inputs
from .compute import Compute
from .encodings import plan_weights

# Constants that older exports saved, and that today's models compute.
_LEGACY_BUFFERS = (r"rotary_emb\.inv_freq$", r"\.(attn|attention)\.(masked_)?bias$")
_ATTENTION = re.compile(r"(?P<layers>.*?)\.(?P<index>\d+)\.\w+")


class Weights:
    """Knows which stored tensors make each parameter. A part is a list of Weight names.

    Names on disk and in memory can differ, and experts may be stored apart and used fused:
    transformers' own conversion rules settle both.
    """

    def __init__(self, checkpoint: Checkpoint, model: Any, compute: Compute) -> None:
        self.checkpoint, self.model, self.compute = checkpoint, model, compute
        self.plan = plan_weights(checkpoint)
        self._upload_stream = torch.cuda.Stream(compute.device) if compute.on_gpu else None
        self._rules = get_model_conversion_mapping(model)
        self._expected = model.state_dict()
        self._targets = {name: self._rename(name) for name in self.plan}
        self.attention_paths = {
            layer: self._attention_path(module)
            for layer, module in checkpoint.decoder.attention.items()
        }
        self.layers_path = next(iter(self.attention_paths.values())).rsplit(".", 2)[0]
        self.decoder_path = self.layers_path.rpartition(".")[0]
        head = model.get_output_embeddings()
        self._head_path = next(path for path, module in model.named_modules() if module is head)
        self._ties = dict(model.all_tied_weights_keys)
        self._check_complete()
        self._parts: dict[int | None, list[str]] = defaultdict(list)
        for name, targets in self._targets.items():
            if targets[0] in self._expected and self._is_text(targets[0]):
                self._parts[self._layer_of(targets[0])].append(name)

    def layer(self, index: int) -> list[str]:
        return self._parts[index]

    def outer(self, with_head: bool) -> list[str]:
        """The embeddings, the final norm and, if wanted or tied to them, the output head."""
        if with_head or self._ties:
            return self._parts[None]
        head = f"{self._head_path}."
        return [name for name in self._parts[None] if not self._targets[name][0].startswith(head)]

    def read(self, part: Iterable[str]) -> dict[str, Tensor]:
        """Bring a part's stored tensors to the device. Safe beside running work, on any thread."""
        by_file = defaultdict(list)
        for name in (stored for weight in part for stored in self.plan[weight].parts):
            by_file[str(self.checkpoint.weights[name].origin)].append(name)
        folder, device = self.checkpoint.files.fetch(by_file), self.compute.device
        stored = {}
        with self._upload_stream or nullcontext():
            for file, names in by_file.items():
                with safe_open(folder / file, "pt") as shard:
                    stored |= {name: shard.get_tensor(name).to(device) for name in names}
        return stored

    @contextmanager
    def installed(self, part: list[str], stored: dict[str, Tensor]) -> Iterator[None]:
        """Give the model these weights for the length of the block. Empties `stored`."""
        targets = {target for name in part for target in self._targets[name]}
        with ExitStack() as undo:
            undo.callback(self._release, targets)
            self._load({n: self.plan[n].decode(stored, self.compute.dtype) for n in part})
            roundings = {
                self._targets[name][0]: rounding(stored)
                for name in part
                if (rounding := self.plan[name].input_rounding)
            }
            stored.clear()
            for pair in self._ties.items():
                for empty, loaded in (pair, pair[::-1]):
                    if loaded in targets and empty not in targets:
                        self._set(empty, self.model.get_parameter(loaded))
                        targets.add(empty)
            round_inputs(self.model, roundings, undo)
            yield

    def _load(self, tensors: dict[str, Tensor]) -> None:
        config = LoadStateDictConfig(
            weight_mapping=self._rules,
            device_map={"": self.compute.device},
            dtype=self.compute.dtype,
            dtype_plan=self.model._get_dtype_plan(self.compute.dtype),
        )
        report, _ = loading.convert_and_load_state_dict_in_model(self.model, tensors, config)
        faults = [
            *(f"{n} is {list(got)}, not {list(due)}" for n, got, due in report.mismatched_keys),
            *(f"{n} cannot be assembled: {e.strip()}" for n, e in report.conversion_errors.items()),
        ]
        if any("out of memory" in fault for fault in faults):  # transformers keeps only the text
            raise torch.OutOfMemoryError(faults[0])
        if faults:
            raise CheckpointError(
                f"{self.checkpoint.name} does not match its config: {faults[0]}.",
                "Use the config.json that belongs to these weights.",
            )

    def _release(self, targets: set[str]) -> None:
        if self.compute.on_gpu:  # their memory returns to the side stream, which may reuse it
            torch.cuda.current_stream(self.compute.device).synchronize()
        for target in targets:
            self._set(target, self._expected[target])

    def _set(self, target: str, value: Tensor) -> None:
        path, _, name = target.rpartition(".")
        module = self.model.get_submodule(path)
        is_buffer = name in module._buffers
        setattr(module, name, value if is_buffer else nn.Parameter(value, requires_grad=False))

    def _rename(self, name: str) -> list[str]:
        """The parameters that a stored weight goes into: several, if it is split on loading."""
        renamings = [rule for rule in self._rules if isinstance(rule, loading.WeightRenaming)]
        converters = [rule for rule in self._rules if isinstance(rule, loading.WeightConverter)]
        context = (self.model.base_model_prefix, self._expected)
        target, pattern = loading.rename_source_key(name, renamings, converters, *context)
        if target not in self._expected and name in self._expected:
            return [name]
        for converter in converters:
            if pattern in converter.source_patterns:
                first = converter.target_patterns[0]
                return [target.replace(first, other) for other in converter.target_patterns]
        return [target]

    def _attention_path(self, on_disk: str) -> str:
        inside = (t[0] for name, t in self._targets.items() if name.startswith(f"{on_disk}."))
        match = _ATTENTION.match(next((t for t in inside if t in self._expected), ""))
        if match is None:
            raise UnsupportedError(
                f"{type(self.model).__name__} has no module for the weights of {on_disk}.",
                "Use the config.json that belongs to these weights.",
            )
        return match[0]

    def _layer_of(self, target: str) -> int | None:
        rest = target.removeprefix(f"{self.layers_path}.")
        return None if rest == target else int(rest.partition(".")[0])

    def _is_text(self, target: str) -> bool:
        return target.startswith((f"{self.decoder_path}.", f"{self._head_path}."))

    def _check_complete(self) -> None:
        """transformers would fill a missing weight at random, and skip one that it cannot place."""
        found = {target for targets in self._targets.values() for target in targets}
        found |= {key for pair in self._ties.items() if found.intersection(pair) for key in pair}
        missing = [t for t in self._expected if t not in found and self._is_text(t)]
        patterns = (
            *(self.model._keys_to_ignore_on_load_unexpected or ()),
            *_LEGACY_BUFFERS,
            *(f"^{re.escape(m.rpartition('.')[0])}\\." for m in self.checkpoint.decoder.draft),
        )
        unused = [
            name
            for name, (target, *_) in self._targets.items()
            if target not in self._expected
            and not any(re.search(pattern, key) for pattern in patterns for key in (name, target))
        ]
        for names, fault in ((missing, "lacks the weight"), (unused, "has the unused weight")):
            if names:
                more = f" and {len(names) - 1} more" if len(names) > 1 else ""
                raise CheckpointError(
                    f"{self.checkpoint.name} {fault} {names[0]}{more}, "
                    f"going by {type(self.model).__name__}.",
                    "Check that the shards are complete and that config.json belongs to them.",
                )
