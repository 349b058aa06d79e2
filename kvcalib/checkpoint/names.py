"""The names that checkpoints give to attention's projections, its norms and its KV scales."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from kvcalib.scales import KINDS, Kind

# One matrix for Q, K and V, by how it orders its rows: all of Q and then K and V, or head by head.
QKV = "qkv_proj"
FUSED_IN_TURN = (QKV, "c_attn")
FUSED_BY_HEAD = ("query_key_value",)
FUSED_QKV = (*FUSED_IN_TURN, *FUSED_BY_HEAD, "Wqkv")
# GPT-2's Conv1D keeps its weight as [in, out].
TRANSPOSED = ("c_attn", "c_proj")

Q, K, V = "q_proj", "k_proj", "v_proj"
OUTPUT = ("o_proj", "c_proj", "dense", "out_proj")
QK_NORMS = (("q_norm", "k_norm"), ("q_layernorm", "k_layernorm"))

# MLA caches the output of the first, and expands it to K and V with the second.
LATENT_DOWN, LATENT_UP = "kv_a_proj_with_mqa", "kv_b_proj"

# Those that hold Q's or K's channels.
HOLD_QK = (Q, K, *FUSED_QKV)
# Those that --align and --fit may edit.
EDITED = (*HOLD_QK, *sum(QK_NORMS, ()))

# Projections that vLLM runs as one matrix (each model's packed_modules_mapping).
PACKED = {
    **dict.fromkeys((Q, K, V), QKV),
    **dict.fromkeys(("gate_proj", "up_proj", "w1", "w3"), "gate_up_proj"),
    **dict.fromkeys(("q_a_proj", LATENT_DOWN), "fused_qkv_a_proj"),
}

GATE, UP, GATE_UP, DOWN = "gate_proj", "up_proj", "gate_up_proj", "down_proj"
# Every Linear of a Llama-style decoder layer, fused or not.
LLAMA_LINEARS = (Q, K, V, "qkv_proj", "o_proj", GATE, UP, GATE_UP, DOWN)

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
    r"|[qkv]_(?P<d>global)_scale"
    r"|(?P<offset>(?:\w+\.)*[qkv]_zero_point|k_proj\.k_bias|v_proj\.v_bias))"
)
# A quick test first: a mixture of experts has tens of thousands of weight scales.
_ENDINGS = (
    *(f"{kind}{end}" for kind in KINDS for end in ("_scale", ".scale", "_zero_point")),
    "prob_scale",
    "output_scale",
    *(f".{kind}_global_scale" for kind in KINDS),
    "_cache.scale",
    ".k_bias",
    ".v_bias",
)


@dataclass(frozen=True)
class ScaleName:
    """`role` is q, k, v, kv (one tensor for both), prob, offset (zero point or bias), or
    global (AutoRound's, for an NVFP4 cache)."""

    module: str
    layer: int
    suffix: str
    role: str


def parse_scale_name(name: str) -> ScaleName | None:
    """Recognise a tensor that belongs to the cache's quantisation rather than to the weights."""
    match = _SCALE.fullmatch(name) if name.endswith(_ENDINGS) else None
    if match is None:
        return None
    role = "offset" if match["offset"] else match["a"] or match["b"] or match["c"] or match["d"]
    return ScaleName(match["module"], int(match["layer"]), match["suffix"], role)


def as_k(suffix: str) -> str:
    """The name that K has, where this is V's."""
    return re.sub(r"\bv_", "k_", suffix)


def starts_with_any(prefixes: Iterable[str]) -> Callable[[str], bool]:
    """As `str.startswith` with a tuple, but no slower for a prefix in each of many layers."""
    known = set(prefixes)
    lengths = set(map(len, known))
    return lambda name: any(name[:length] in known for length in lengths)
