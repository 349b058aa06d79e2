"""A launch line's changes to config.json, made as the engine makes them. The usual one is YaRN.

vLLM replaces RoPE's settings whole at the top of a config, and merges them under `text_config`
(config/model.py: _apply_dict_overrides). SGLang does the opposite (hf_transformers/config.py).
No measurement shows a setting that is lost in this way, since the 16-bit run loses it too.
"""

from collections.abc import Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from kvcalib.checkpoint import edit, filenames
from kvcalib.checkpoint.contents import Checkpoint, Json
from kvcalib.checkpoint.decoder import count_in, text_config
from kvcalib.checkpoint.record import edit_ids
from kvcalib.findings import Code, Finding
from kvcalib.serve_command import HasFlags

from .launch import OVERRIDE_FLAGS, TITLES

_CONTEXT, _THETA = "max_position_embeddings", "rope_theta"
_ROPE_KEYS = ("rope_parameters", "rope_scaling")
_SCALED = ("factor", "original_max_position_embeddings")
# The kinds of RoPE that engines and transformers compute alike, and the settings that each needs.
_KINDS = {
    "default": (),
    "yarn": _SCALED,
    "llama3": (*_SCALED, "low_freq_factor", "high_freq_factor"),
}
# Some model classes put these back if they are lost, and some do not.
_LAYOUT = ("partial_rotary_factor", "mrope_section")
# Without rope_theta, a model class stops or takes the usual one. These have their own, by model
# type (vLLM's set_default_rope_theta).
_USUAL_THETA = 10_000
_OWN_THETA = {"qwen3": 1e6, "exaone4": 1e6, "exaone_moe": 1e6, "ernie4_5_moe": 5e5}
# SGLang's classes for these model types give their RoPE no scaling, whatever the config says.
_NEVER_SCALED = """
    baichuan chatglm dbrx gemma gemma2 gptj granitemoe mixtral olmo persimmon phi stablelm
    starcoder2
"""


@dataclass(frozen=True)
class Overrides:
    """What a launch's flag does to the `saved` checkpoint."""

    saved: Checkpoint
    engine: str
    settings: Mapping[str, Any]

    @staticmethod
    def of(checkpoint: Checkpoint, engine: str, launch: HasFlags) -> "Overrides":
        settings = launch.settings_of(OVERRIDE_FLAGS.get(engine, ""))
        return Overrides(checkpoint.saved or checkpoint, engine, settings)

    @property
    def served(self) -> Checkpoint:
        """The model to predict and to measure."""
        context = count_in(self._changes, _CONTEXT)
        return self._with({**self._rope_changes, **({_CONTEXT: context} if context else {})})

    @property
    def stretched(self) -> Checkpoint:
        """With the new RoPE and the old context, which together say how far it can answer."""
        return self._with(self._rope_changes)

    @property
    def has_other_keys(self) -> bool:
        """Whether it changes more than RoPE and the context."""
        if self._changes and self._is_wrapped and len(self.settings) > 1:
            return True
        known = {self._rope_key, _CONTEXT if count_in(self._changes, _CONTEXT) else None}
        return bool(self._changes.keys() - known if self._changes else self.settings)

    def findings(self) -> Iterator[Finding]:
        """Those that hold even if the engine is observed."""
        flag, title = OVERRIDE_FLAGS.get(self.engine), TITLES[self.engine]
        is_misplaced = self._is_wrapped and self.settings.keys() & {*_ROPE_KEYS, _THETA}
        for key, outcome in self._lacks():
            own = f" The model's own is {self._own[key]:.0f}." if key == _THETA else ""
            yield Code.ROPE_OVERRIDE.finding(
                f"{flag} sets RoPE without {key}, so {title} {outcome}.",
                f"Add {key} to {self._rope_key} on the launch line.{own}",
                self.engine,
            )
        is_odd = (
            is_misplaced or _THETA in self._changes or (self._rope_key and not self._is_modelled)
        )
        if is_odd and not any(self._lacks()):
            where = "text_config's " * self._is_wrapped
            yield Code.UNMODELLED_FLAG.finding(
                f"kvcalib cannot tell what RoPE {title} makes of {flag}.",
                f"Give every one of the model's settings in {where}rope_parameters, or put the "
                f"change in {filenames.CONFIG}. Or add `--allow {Code.UNMODELLED_FLAG}`.",
                self.engine,
            )
        if self._undoes_edit:
            yield Code.ROPE_OVERRIDE.finding(
                f"{flag} changes RoPE, and Q and K were edited for the one in {filenames.CONFIG}.",
                f"Put the change in the source model's {filenames.CONFIG}, and calibrate that.",
                self.engine,
            )

    def _with(self, changes: Json) -> Checkpoint:
        if not changes:
            return self.saved
        config = deepcopy(self.saved.config)
        text: Any = text_config(config)
        if "rope_parameters" in changes:
            text.pop("rope_scaling", None)
        text.update(changes)
        changed = edit.with_documents(self.saved, {filenames.CONFIG: config})
        return replace(changed, saved=self.saved)

    @property
    def _is_wrapped(self) -> bool:
        return text_config(self.saved.config) is not self.saved.config

    @cached_property
    def _changes(self) -> Mapping[str, Any]:
        """Those that reach the language model."""
        if not self._is_wrapped:
            return self.settings
        inner, config = self.settings.get("text_config"), self.saved.config
        is_plain = text_config(config) is config.get("text_config")
        return inner if is_plain and isinstance(inner, dict) else {}

    @cached_property
    def _rope_key(self) -> str | None:
        return next((key for key in reversed([*self._changes]) if key in _ROPE_KEYS), None)

    @cached_property
    def _own(self) -> Json:
        """The saved RoPE in transformers 5's form, whichever form it was saved in."""
        text = text_config(self.saved.config)
        rope = text.get("rope_scaling") or text.get("rope_parameters")
        beside = {key: text[key] for key in (_THETA, *_LAYOUT) if _is_number(text.get(key))}
        own = beside | (rope if isinstance(rope, dict) else {})
        return {"rope_type": own.get("type", "default")} | own

    @cached_property
    def _given(self) -> Json:
        given = self._changes.get(self._rope_key or "")
        return given if isinstance(given, dict) else {}

    @property
    def _merges(self) -> bool:
        return bool(self._given) and self._is_wrapped == (self.engine == "vllm")

    @cached_property
    def _held(self) -> Json:
        """The RoPE that the engine's model class is given."""
        if self._merges:
            return self._own | self._given
        if self._rope_key == "rope_parameters":
            return self._given
        # transformers fills these in under the old key: with None for rope_theta.
        context = count_in(self._changes, _CONTEXT) or self.saved.decoder.context
        filled = {"rope_type": self._given.get("type", "default"), _THETA: None}
        is_yarn = self._given.get("rope_type", filled["rope_type"]) == "yarn"
        return filled | ({_SCALED[1]: context} if is_yarn else {}) | self._given

    @cached_property
    def _rope(self) -> Json:
        """What it then turns by."""
        theta = (
            self._held.get(_THETA) or self._changes.get(_THETA) or self._own_theta or _USUAL_THETA
        )
        layout = {key: self._own[key] for key in _LAYOUT if key in self._own}
        return {"rope_type": self._held.get("type")} | layout | self._held | {_THETA: theta}

    @property
    def _own_theta(self) -> float | None:
        return None if _THETA in self._held else _OWN_THETA.get(self.saved.decoder.model_type)

    @property
    def _rope_changes(self) -> Json:
        return {"rope_parameters": self._rope} if self._rope_key and self._is_plain else {}

    @property
    def _is_plain(self) -> bool:
        """One whole RoPE of a known kind, for all layers."""
        numbers = (value for key, value in self._rope.items() if key not in ("rope_type", "type"))
        needed = _KINDS.get(str(self._rope["rope_type"]))
        # In the old form, only the model's class says whether windowed layers have another RoPE.
        is_old = "rope_parameters" not in text_config(self.saved.config)
        return (
            needed is not None
            and all(_is_positive(self._rope.get(key)) for key in (*needed, _THETA))
            and all(_is_number(n) for each in numbers for n in _listed(each))
            and not any(isinstance(value, dict) for value in self._own.values())
            and not (is_old and self.saved.decoder.windowed)
        )

    @property
    def _is_modelled(self) -> bool:
        lost = {key for key in _LAYOUT if self._own.get(key, 1) != 1} - self._held.keys()
        knows_theta = self._held.get(_THETA) or (self._own_theta and _THETA in self._own)
        is_once = not self._changes.keys() >= {*_ROPE_KEYS}
        model_type = self.saved.decoder.model_type
        is_ignored = self.engine == "sglang" and model_type in _NEVER_SCALED.split()
        return bool(self._is_plain and knows_theta and is_once and not (lost or is_ignored))

    def _lacks(self) -> Iterator[tuple[str, str]]:
        """Each setting that must be given and is not, and what comes of that."""
        if not self._rope_key:
            return
        held, own = self._held, self._own.get(_THETA)
        is_kept = held.get(_THETA) or (_THETA not in held and own == self._rope[_THETA])
        if _is_number(own) and not is_kept and _THETA not in self._changes:
            yield _THETA, f"stops, or silently serves with {self._rope[_THETA]:,.0f}"
        if self._merges and self._given.get("type", held["rope_type"]) != held["rope_type"]:
            yield "rope_type", "keeps the model's own, and ignores `type`"
        is_flat = held and not any(isinstance(value, dict) for value in held.values())
        if self.engine == "vllm" and is_flat and "rope_type" not in held:
            yield "rope_type", "stops"

    @property
    def _undoes_edit(self) -> bool:
        """A fit depends on each pair's frequency, and `--align` only on which pairs turn."""
        if not self._rope_key:
            return False
        own = {_THETA: self._rope[_THETA]} | self._own
        if self.saved.decoder.fitted_context:
            return self._rope | {"type": None} != own | {"type": None}
        turning = (_THETA, "partial_rotary_factor")
        return any(self._rope.get(key) != own.get(key) for key in turning) and bool(
            edit_ids(self.saved)
        )


def _listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and abs(value) < 2**63


def _is_positive(value: Any) -> bool:
    return _is_number(value) and value is not True and value > 0
