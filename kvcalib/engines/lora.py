"""LoRA adapters, on weights whose Q and K were edited."""

from collections.abc import Iterator

from kvcalib.checkpoint.contents import Checkpoint
from kvcalib.checkpoint.record import edit_ids
from kvcalib.findings import Code, Finding, kvcalib_command

from .launch import Launch

_ADAPTER_FLAGS = ("--lora-modules", "--lora-paths")  # vLLM's, and SGLang's


def audit_adapters(checkpoint: Checkpoint, engine: str, launch: Launch) -> Iterator[Finding]:
    """Nothing in an adapter tells which weights it was trained on, so this is only a doubt."""
    adapters = [value for flag in _ADAPTER_FLAGS for value in launch.values_of(flag) or ()]
    if not (adapters or launch.is_on("--enable-lora")):
        return
    if not (checkpoint.decoder.fitted_context or edit_ids(checkpoint)):
        return
    # An adapter is NAME=PATH. In any other form it is hidden, and shows as a variable.
    names = ", ".join(str(adapter).partition("=")[0] for adapter in adapters)
    message = (
        f"{'--fit' if checkpoint.decoder.fitted_context else '--align'} edited these Q and K "
        f"weights, and this launch serves LoRA adapters{f' ({names})' if names else ''}. One that "
        "was trained on the source model's q_proj or k_proj is wrong on them."
    )
    fix = (
        "Serve such adapters on unedited weights: run "
        f"{kvcalib_command('calibrate', on='SOURCE -o OUT')} with no edit. If yours leave Q and K "
        f"alone, or were trained on this checkpoint, add `--allow {Code.LORA_ON_EDITED_WEIGHTS}`."
    )
    yield Code.LORA_ON_EDITED_WEIGHTS.finding(message, fix, engine)
