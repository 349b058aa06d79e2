"""A launch line's changes to config.json, made as the engine makes them. The usual one is YaRN."""

from collections.abc import Iterator, Mapping
from copy import deepcopy
from dataclasses import replace
from typing import Any

from kvcalib.checkpoint import edit, filenames
from kvcalib.checkpoint.contents import Checkpoint, Json
from kvcalib.checkpoint.decoder import count_in, text_config
from kvcalib.findings import Code, Finding
from kvcalib.serve_command import HasFlags

from .launch import OVERRIDE_FLAGS, TITLES
from .rope_override import CONTEXT, ROPE_KEYS, THETA, RopeOverride


class Overrides:
    """`changes` are those that reach the language model, and `outer` has the keys of the rest."""

    def __init__(self, checkpoint: Checkpoint, engine: str, launch: HasFlags) -> None:
        self.saved, self.engine = checkpoint.saved or checkpoint, engine
        self.flag = OVERRIDE_FLAGS.get(engine, "")
        self.changes, self.outer = _parted(self.saved.config, launch.settings_of(self.flag))
        self.is_elsewhere = launch.is_on("--hf-config-path")
        self.context = count_in(self.changes, CONTEXT)
        key = next((key for key in reversed([*self.changes]) if key in ROPE_KEYS), None)
        self.rope = RopeOverride(self.saved, engine, self.changes, key) if key else None

    @property
    def served(self) -> Checkpoint:
        """The model to predict and to measure."""
        return self._with({CONTEXT: self.context} if self.context else {})

    @property
    def stretched(self) -> Checkpoint:
        """With the new RoPE and the old context, which together say how far it can answer."""
        return self._with({})

    @property
    def has_other_keys(self) -> bool:
        """Whether it changes more than RoPE and the context."""
        known = {*ROPE_KEYS, CONTEXT} if self.context else {*ROPE_KEYS}
        return bool(self.outer or self.changes.keys() - known)

    @property
    def is_known(self) -> bool:
        """Whether `served` has all that the line does to the config."""
        return not (self.is_elsewhere or self.has_other_keys)

    @property
    def keeps_model(self) -> bool:
        """Whether it surely changes nothing but the context."""
        return self.is_known and not (self.rope and self.rope.changed)

    def findings(self) -> Iterator[Finding]:
        """Those that hold even if the engine is observed."""
        rope, flag, title = self.rope, self.flag, TITLES[self.engine]
        omissions = dict(rope.omissions()) if rope else {}
        is_misplaced = THETA in self.changes or self.outer & {*ROPE_KEYS, THETA}
        if not omissions and (is_misplaced or (rope and not rope.is_modelled)):
            where = "text_config's " * (text_config(self.saved.config) is not self.saved.config)
            yield Code.UNMODELLED_FLAG.finding(
                f"kvcalib cannot tell what RoPE {title} makes of {flag}.",
                f"Give every one of the model's settings in {where}rope_parameters, or put the "
                f"change in {filenames.CONFIG}. Or add `--allow {Code.UNMODELLED_FLAG}`.",
                self.engine,
            )
        if not rope:
            return
        for name, outcome in omissions.items():
            own = f" The model's own is {rope.own[name]:.0f}." if name == THETA else ""
            yield Code.ROPE_OVERRIDE.finding(
                f"{flag} sets RoPE without {name}, so {title} {outcome}.",
                f"Add {name} to {rope.key} on the launch line.{own}",
                self.engine,
            )
        if rope.undoes_edit:
            yield Code.ROPE_OVERRIDE.finding(
                f"{flag} changes RoPE, and Q and K were edited for the one in {filenames.CONFIG}.",
                f"Put the change in the source model's {filenames.CONFIG}, and calibrate that.",
                self.engine,
            )

    def _with(self, changes: Json) -> Checkpoint:
        """With the new RoPE too, where it is known."""
        if self.rope and self.rope.can_run:
            changes = changes | {"rope_parameters": self.rope.served}
        if not changes:
            return self.saved
        config = deepcopy(self.saved.config)
        text: Any = text_config(config)
        if "rope_parameters" in changes:
            text.pop("rope_scaling", None)
        text.update(changes)
        changed = edit.with_documents(self.saved, {filenames.CONFIG: config})
        return replace(changed, saved=self.saved)


def _parted(config: Json, settings: Json) -> tuple[Mapping[str, Any], set[str]]:
    text, inner = text_config(config), settings.get("text_config")
    if text is config:
        return settings, set()
    if text is config.get("text_config") and isinstance(inner, dict):
        return inner, settings.keys() - {"text_config"}
    return {}, set(settings)
