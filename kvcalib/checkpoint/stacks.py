"""The stacks of layers in a checkpoint, and their attention modules, going by tensor names."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from .shards import TensorInfo

# A module is attention if it is called so, and has a projection to Q or to K and V. One such as
# model.layers.3.self_attn.1 is the second of its layer.
_ATTENTION = re.compile(
    r"(?P<module>(?P<stack>(?:.*?\.)??)(?P<layer>\d+)\."
    r"(?:\w+\.)??(?:self_attn|self_attention|attn|attention|mixer|temporal_block)(?P<nth>\.\d+)?)\."
    r"(?:(?:to_|[wW]|g)?(?:q|qkv|kv)(?:_[a-z_]+)?|query_key_value|c_attn)\."
)
# Linear attention keeps a state of fixed size and no cache, whatever its module is called.
_LINEAR_ATTENTION = re.compile(r"(.*\d+\.\w+)\.(?:\w+\.)?(?:A_log|dt_bias|slope_rate)\Z")
_LAYER = re.compile(r"(.*?\.)??(\d+)\.")
OTHER_TOWER = re.compile(
    r"^(?!.*language_model).*(vision|visual|audio|encoder|projector|resampler)"
)
DRAFT = re.compile(r"(^|\.)(mtp|nextn)")


@dataclass(frozen=True)
class Stack:
    """A list of layers. `attention` gives each module's layer, and its place within that layer.

    `sizes` holds the length of every axis of its tensors.
    """

    name: str
    depth: int
    attention: Mapping[str, tuple[int, int]]
    sizes: frozenset[int]

    @property
    def modules_per_layer(self) -> int:
        return 1 + max(nth for _, nth in self.attention.values())


def attention_stacks(weights: Mapping[str, TensorInfo]) -> list[Stack]:
    """Those with a KV cache, other than vision's and audio's."""
    names = [name for name in weights if ".experts." not in name]
    linear = {m[1] for name in names if (m := _LINEAR_ATTENTION.match(name))}
    modules: dict[str, dict[str, tuple[int, int]]] = defaultdict(dict)
    for m in filter(None, map(_ATTENTION.match, names)):
        if m["module"] not in linear and not OTHER_TOWER.search(m[0]):
            modules[m["stack"]][m["module"]] = int(m["layer"]), int((m["nth"] or ".0")[1:])
    depths: dict[str, int] = defaultdict(int)
    sizes: dict[str, set[int]] = defaultdict(set)
    for m in filter(None, map(_LAYER.match, names)):
        depths[m[1] or ""] = max(depths[m[1] or ""], int(m[2]) + 1)
        sizes[m[1] or ""].update(weights[m.string].shape)
    return [
        Stack(name.rstrip("."), depths[name], own, frozenset(sizes[name]))
        for name, own in modules.items()
    ]


def has_linear_attention(weights: Mapping[str, TensorInfo]) -> bool:
    return any(map(_LINEAR_ATTENTION.match, weights))
