"""How KV scales are spelled under an attention module, in every format."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from kvcalib.scales import KINDS, Kind

from .projections import K, Q, V

# Suffixes that kvcalib can write, by the place where they put the scale.
Spelling = dict[Kind, str]
ON_MODULE: Spelling = {"q": "q_scale", "k": "k_scale", "v": "v_scale"}
ON_PROJECTION: Spelling = {"q": "q_scale", "k": f"{K}.k_scale", "v": f"{V}.v_scale"}
ON_CHILD: Spelling = {"q": "attn.q_scale", "k": "attn.k_scale", "v": "attn.v_scale"}
AS_OUTPUT: Spelling = {"q": f"{Q}.output_scale", "k": f"{K}.output_scale", "v": f"{V}.output_scale"}

# `module` is the layer's attention module, such as model.layers.3.self_attn.
_LAYER = r"(?P<module>(?:.*?\.)??(?P<layer>\d+)\.\w+)"
_SCALE = re.compile(
    _LAYER + r"\.(?P<suffix>(?:\w+\.)*(?P<a>q|k|v|kv|prob)_(?:output_)?scale"
    r"|(?P<b>[qkv])_proj\.output_scale"
    r"|(?P<c>[qkv])(?:_cache)?\.scale"
    r"|(?:\w+\.)*(?P<d>[qkv])_(?P<zero>zero_point))"
)
# A quick test first: a mixture of experts has tens of thousands of weight scales.
_ENDINGS = (
    *(f"{kind}{end}" for kind in KINDS for end in ("_scale", ".scale", "_zero_point")),
    "prob_scale",
    "output_scale",
    "_cache.scale",
)


@dataclass(frozen=True)
class ScaleName:
    """`role` is q, k, v, kv (one tensor for both), prob, or zero_point."""

    module: str
    layer: int
    suffix: str
    role: str


def parse_scale_name(name: str) -> ScaleName | None:
    """Recognise a tensor that belongs to the cache's quantisation rather than to the weights."""
    match = _SCALE.fullmatch(name) if name.endswith(_ENDINGS) else None
    if match is None:
        return None
    role = match["zero"] or match["a"] or match["b"] or match["c"]
    return ScaleName(match["module"], int(match["layer"]), match["suffix"], role)


def starts_with_any(prefixes: Iterable[str]) -> Callable[[str], bool]:
    """As `str.startswith` with a tuple, but no slower for a prefix in each of many layers."""
    known = set(prefixes)
    lengths = set(map(len, known))
    return lambda name: any(name[:length] in known for length in lengths)
