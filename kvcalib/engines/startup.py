"""Why an engine would not start, and the start-up checks that every engine makes."""

from collections.abc import Mapping
from typing import Any

from kvcalib.checkpoint.contents import Checkpoint, Json
from kvcalib.checkpoint.decoder import Decoder, text_config
from kvcalib.findings import CORRECT, REPAIR, Code, Finding, Remedy

from .launch import TITLES

# Config keys, and the only values that an engine's model class accepts for each.
Settings = Mapping[str, tuple[str | bool, ...]]

SILU: Settings = {"hidden_act": ("silu",)}
GELU_TANH: Settings = {"hidden_activation": ("gelu_pytorch_tanh",)}
PLAIN_GPT2: Settings = dict.fromkeys(
    ("add_cross_attention", "reorder_and_upcast_attn", "scale_attn_by_inverse_layer_idx"), (False,)
)


class LoadFailure(Exception):
    """Raised where the engine would raise. `reason` completes "vLLM does not start: ..."."""

    def __init__(
        self,
        reason: str,
        fix: str = REPAIR,
        layer: int | None = None,
        code: Code = Code.LOAD_FAILURE,
    ) -> None:
        super().__init__(reason)
        self.fix, self.layer, self.code = fix, layer, code

    def finding(self, engine: str, proviso: str = "") -> Finding:
        message = f"{TITLES[engine]} does not start{proviso}: {self}."
        return self.code.finding(message, self.fix, engine, self.layer)


def json_object(value: Any, what: str) -> Json:
    if not isinstance(value, dict):
        raise LoadFailure(f"{what} must be a JSON object", CORRECT)
    return value


def has_experts(checkpoint: Checkpoint) -> bool:
    return any("expert" in name or "moe." in name for name in checkpoint.weights)


def splits_over(decoder: Decoder, tp: int) -> bool:
    """Ranks divide the query heads, and divide or replicate the KV heads."""
    kv_heads = decoder.num_kv_heads
    return decoder.num_heads % tp == 0 and (kv_heads % tp == 0 or tp % kv_heads == 0)


def fewer_ranks(decoder: Decoder, tp: int) -> list[int]:
    """The smaller numbers of ranks that the heads split over, largest first."""
    counts = range(min(tp - 1, decoder.num_heads), 0, -1)
    return [count for count in counts if splits_over(decoder, count)]


def check_heads(decoder: Decoder, tp: int) -> None:
    heads, kv_heads = decoder.num_heads, decoder.num_kv_heads
    if heads % kv_heads:
        reason = f"{heads} query heads cannot share {kv_heads} KV heads"
        raise LoadFailure(reason, "Export the checkpoint again.")
    if not splits_over(decoder, tp):
        reason = f"{heads} query heads and {kv_heads} KV heads do not split over {tp} ranks"
        raise LoadFailure(reason, Remedy("verify", ("--tp", fewer_ranks(decoder, tp)[0])))


def check_settings(checkpoint: Checkpoint, required: Settings) -> None:
    """An absent key has transformers' default, which every class takes."""
    config = text_config(checkpoint.config)
    for key, taken in required.items():
        found = config.get(key, taken[0])
        if (bool(found) if isinstance(taken[0], bool) else found) not in taken:
            raise LoadFailure(
                f"its class for {checkpoint.decoder.architecture} runs only with {key} = "
                f"{' or '.join(map(repr, taken))}, and the config has {found!r:.80}",
                "Scales and flags do not change that: serve this model another way.",
            )
