"""Config values that an engine's class for a model insists on, though transformers takes others."""

from collections.abc import Mapping

from kvcalib.checkpoint.contents import Checkpoint
from kvcalib.checkpoint.decoder import text_config

from .refusal import LoadFailure

# The values that a class takes for each key.
Settings = Mapping[str, tuple[str | bool, ...]]

SILU: Settings = {"hidden_act": ("silu",)}
GELU_TANH: Settings = {"hidden_activation": ("gelu_pytorch_tanh",)}
PLAIN_GPT2: Settings = dict.fromkeys(
    ("add_cross_attention", "reorder_and_upcast_attn", "scale_attn_by_inverse_layer_idx"), (False,)
)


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
