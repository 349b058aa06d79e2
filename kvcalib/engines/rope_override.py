"""The RoPE that an engine makes of a launch line's settings and the config's own.

vLLM replaces the settings whole at the top of a config, and merges them under `text_config`
(config/model.py: _apply_dict_overrides). SGLang does the opposite (hf_transformers/config.py).
No measurement shows a setting that is lost in this way, since the 16-bit run loses it too.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from kvcalib.checkpoint.contents import Checkpoint, Json
from kvcalib.checkpoint.decoder import count_in, text_config
from kvcalib.checkpoint.record import edit_ids

CONTEXT, THETA = "max_position_embeddings", "rope_theta"
ROPE_KEYS = ("rope_parameters", "rope_scaling")
_ORIGINAL = "original_max_position_embeddings"
# The kinds of RoPE that engines and transformers compute alike, and the settings that each needs.
_KINDS = {
    "default": (),
    "yarn": ("factor", _ORIGINAL),
    "llama3": ("factor", _ORIGINAL, "low_freq_factor", "high_freq_factor"),
}
# Some model classes put these back if they are lost, and some do not.
_LAYOUT = ("partial_rotary_factor", "mrope_section")
# Without rope_theta, a model class stops or takes the usual one. These have their own, by model
# type (vLLM's set_default_rope_theta).
_USUAL_THETA = 10_000
_CLASS_THETA = {"qwen3": 1e6, "exaone4": 1e6, "exaone_moe": 1e6, "ernie4_5_moe": 5e5}
# SGLang's classes for these model types give their RoPE no scaling, whatever the config says.
_NEVER_SCALED = """
    baichuan chatglm dbrx gemma gemma2 gptj granitemoe mixtral olmo persimmon phi stablelm
    starcoder2
"""


class RopeOverride:
    """`changes` are those to the language model's config, and `key` is one of `ROPE_KEYS`.

    `own` is the RoPE as saved, `held` is what the engine's model class is given, and `served` is
    what it then turns by. All are in transformers 5's form.
    """

    def __init__(
        self, saved: Checkpoint, engine: str, changes: Mapping[str, Any], key: str
    ) -> None:
        self.saved, self.engine, self.changes, self.key = saved, engine, changes, key
        self.text = text_config(saved.config)
        self.own = _saved_rope(self.text)
        self.given: Json = changes[key] if isinstance(changes[key], dict) else {}
        is_wrapped = self.text is not saved.config
        self.merges = bool(self.given) and is_wrapped == (engine == "vllm")
        self.held = (self.own if self.merges else self._filled_in()) | self.given
        self.class_theta = (
            None if THETA in self.held else _CLASS_THETA.get(saved.decoder.model_type)
        )
        fallback = None if self.merges else changes.get(THETA) or self.class_theta or _USUAL_THETA
        layout = {name: self.own[name] for name in _LAYOUT if name in self.own}
        self.served = layout | self.held | {THETA: self.held.get(THETA) or fallback}

    def _filled_in(self) -> Json:
        """transformers completes what is set under the old key, but with None for rope_theta."""
        if self.key == "rope_parameters":
            return {}
        kind = self.given.get("rope_type", self.given.get("type", "default"))
        context = count_in(self.changes, CONTEXT) or self.saved.decoder.context
        return {"rope_type": kind, THETA: None} | ({_ORIGINAL: context} if kind == "yarn" else {})

    @property
    def can_run(self) -> bool:
        """Whether `served` is one whole RoPE of a known kind, for all layers."""
        needed = _KINDS.get(str(self.served.get("rope_type")))
        values = (value for name, value in self.served.items() if name not in ("rope_type", "type"))
        # In the old form, only the model's class says whether windowed layers have another RoPE.
        may_differ = "rope_parameters" not in self.text and self.saved.decoder.windowed
        return (
            needed is not None
            and all(_is_positive(self.served.get(name)) for name in (*needed, THETA))
            and all(map(_is_numeric, values))
            and not (may_differ or _is_by_layer(self.own))
        )

    @property
    def is_modelled(self) -> bool:
        """Whether the engine surely turns by `served`."""
        knows_theta = self.held.get(THETA) or (self.class_theta and THETA in self.own)
        lost = {name for name in _LAYOUT if self.own.get(name, 1) != 1} - self.held.keys()
        is_twice = self.changes.keys() >= {*ROPE_KEYS}
        model_type = self.saved.decoder.model_type
        is_ignored = self.engine == "sglang" and model_type in _NEVER_SCALED.split()
        return bool(self.can_run and knows_theta and not (lost or is_twice or is_ignored))

    def omissions(self) -> Iterator[tuple[str, str]]:
        """Each setting that must be given and is not, and what the engine then does."""
        held, own, served = self.held, self.own.get(THETA), self.served[THETA]
        is_given = held.get(THETA) or THETA in self.changes
        if _is_positive(own) and not is_given and (THETA in held or served != own):
            yield THETA, f"stops, or silently serves with {served or _USUAL_THETA:,.0f}"
        if self.merges and self.given.get("type", held["rope_type"]) != held["rope_type"]:
            yield "rope_type", "keeps the model's own, and ignores `type`"
        if self.engine == "vllm" and held and "rope_type" not in held and not _is_by_layer(held):
            yield "rope_type", "stops"

    @property
    def changed(self) -> set[str]:
        """The settings that are served otherwise than they were saved."""
        names = {*self.served, *self.own} - {"type"}
        return {name for name in names if self.served.get(name) != self.own.get(name)}

    @property
    def undoes_edit(self) -> bool:
        """A fit depends on each pair's frequency, and `--align` only on which pairs turn."""
        if self.saved.decoder.fitted_context:
            return bool(self.changed)
        return bool(self.changed & {THETA, "partial_rotary_factor"} and edit_ids(self.saved))


def _saved_rope(text: Mapping[str, Any]) -> Json:
    rope = text.get("rope_scaling") or text.get("rope_parameters")
    beside = {name: text[name] for name in (THETA, *_LAYOUT) if _is_numeric(text.get(name))}
    own = beside | (rope if isinstance(rope, dict) else {})
    return {"rope_type": own.get("type", "default")} | own


def _is_by_layer(rope: Json) -> bool:
    return any(isinstance(value, dict) for value in rope.values())


def _is_numeric(value: Any) -> bool:
    values = value if isinstance(value, list) else [value]
    return all(isinstance(each, int | float) and abs(each) < 2**63 for each in values)


def _is_positive(value: Any) -> bool:
    return type(value) in (int, float) and 0 < value < 2**63
