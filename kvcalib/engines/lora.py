"""The LoRA adapters that a launch serves. Each changes K and V, and may not fit an edit."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from kvcalib.checkpoint.adapter import AdapterFiles, open_adapter
from kvcalib.checkpoint.contents import Checkpoint
from kvcalib.checkpoint.record import edit_ids
from kvcalib.errors import KvcalibError
from kvcalib.findings import Code, Finding, Remedy, kvcalib_command
from kvcalib.prediction import Prediction
from kvcalib.serve_command import ServeCommand, Word

_ADAPTER_FLAGS = ("--lora-modules", "--lora-paths")  # vLLM's, and SGLang's
_UNEDITED = (
    "Serve such adapters on unedited weights: run "
    f"{kvcalib_command('calibrate', on='SOURCE -o OUT')} with no edit."
)


@dataclass(frozen=True)
class Adapter:
    """Its `name` can be shown. `fields` may hold a secret, and are those of vLLM's JSON form."""

    name: str
    fields: dict[str, object]


def adapters_in(command: ServeCommand) -> list[Adapter]:
    return [
        _adapter(word, text)
        for flag in _ADAPTER_FLAGS
        for word, text in zip(command.values_of(flag) or (), command.texts_of(flag), strict=True)
        if text
    ]


def _adapter(word: Word, text: str) -> Adapter:
    """Any other form than NAME=PATH is hidden, and shows as a variable."""
    shown = str(word).partition("=")[0]
    with suppress(ValueError, RecursionError):
        if isinstance(fields := json.loads(text), dict):
            return Adapter(shown, {"path": fields.get("lora_path"), **fields})
    return Adapter(shown, {"path": text.partition("=")[2] or text})


def audit_adapters(checkpoint: Checkpoint, prediction: Prediction) -> Iterator[Finding]:
    adapters, engine = adapters_in(prediction.command), prediction.engine
    if checkpoint.decoder.fitted_context or edit_ids(checkpoint):
        yield from _audit_edit(checkpoint, prediction, adapters)
    if adapters and prediction.loads and prediction.kv_cache_dtype.is_quantised:
        message = (
            f"The cache is not measured with the LoRA adapters ({_names(adapters)}), which change "
            "K and V."
        )
        allow = f"`--allow {Code.UNMEASURED_ADAPTER}`"
        fix: str = f"Test them with your own evaluation, then add {allow}."
        if engine == "vllm":
            fix = Remedy("observe", after=f"Or accept it with {allow}.")
        yield Code.UNMEASURED_ADAPTER.finding(message, fix, engine)


def _audit_edit(
    checkpoint: Checkpoint, prediction: Prediction, adapters: list[Adapter]
) -> Iterator[Finding]:
    """A run cannot settle this: the 16-bit cache that it compares with has the same adapter."""
    edit = "--fit" if checkpoint.decoder.fitted_context else "--align"
    edited, code = f"{edit} edited these Q and K weights", Code.LORA_ON_EDITED_WEIGHTS
    fits = [(adapter, _fits(adapter, checkpoint)) for adapter in adapters]
    if wrong := [adapter for adapter, fit in fits if fit is False]:
        message = f"{edited}, and LoRA adapters ({_names(wrong)}) change another model's Q or K."
        fix = (
            f"{_UNEDITED} If one was trained on this checkpoint, name it as "
            "base_model_name_or_path in adapter_config.json."
        )
        yield code.finding(message, fix, prediction.engine, severity="error")
    unsure = [adapter for adapter, fit in fits if fit is None]
    if unsure or (not adapters and prediction.command.is_on("--enable-lora")):
        message = (
            f"{edited}, and this launch serves LoRA adapters"
            f"{f' ({_names(unsure)})' if unsure else ''}. One that was trained on the source "
            "model's q_proj or k_proj is wrong on them."
        )
        fix = (
            f"{_UNEDITED} If yours leave Q and K alone, or were trained on this checkpoint, add "
            f"`--allow {code}`."
        )
        yield code.finding(message, fix, prediction.engine)


def rules_out_edits(command: ServeCommand) -> bool:
    """Whether it serves an adapter that a new edit of Q and K would make wrong."""
    return any(files and files.changes_q_or_k for files in map(_opened, adapters_in(command)))


def _opened(adapter: Adapter) -> AdapterFiles | None:
    try:
        return open_adapter(str(adapter.fields["path"]))
    except KvcalibError:
        return None


def _fits(adapter: Adapter, checkpoint: Checkpoint) -> bool | None:
    """None if it cannot be read, or names this checkpoint, whose folder may have held another."""
    if not (files := _opened(adapter)):
        return None
    if files.changes_q_or_k:
        return None if files.names_as_base(checkpoint.name) else False
    return True


def _names(adapters: list[Adapter]) -> str:
    return ", ".join(adapter.name for adapter in adapters)
