"""Flags that are modelled at some values only, which depend on the model or the release."""

from collections.abc import Iterator
from fnmatch import fnmatchcase

from kvcalib.checkpoint.contents import Checkpoint
from kvcalib.checkpoint.formats import compressed_tensors, quant_method
from kvcalib.engines.guesses import unmodelled_flag
from kvcalib.findings import Finding
from kvcalib.serve_command import ServeCommand

from .parser import number_of
from .release import NAME
from .start import Start

_ONLINE_FP8 = {"linear": "fp8_per_tensor"}
_BLOCK_SIZES = ("16", "32", "64")  # FLASH_ATTN, FLASHINFER and TRITON_ATTN take them all
_MISTRAL_TOKENIZERS = ("tekken.json", "tokenizer.model.v*")
_OWN_TOKENIZERS = {"deepseek_v32", "deepseek_v4"}  # modes that are named after a model type
_FEWEST_BATCHED = 2048  # the least default of --max-num-batched-tokens, on any GPU


def line_doubts(start: Start, command: ServeCommand) -> Iterator[Finding]:
    for name, flag in {flag.name.partition(".")[0]: flag for flag in command.flags}.items():
        if not _is_modelled(name, start, command):
            yield unmodelled_flag(NAME, flag.shell(), "may stop vLLM or change the cache")


def _is_modelled(name: str, start: Start, command: ServeCommand) -> bool:
    checkpoint, parser = start.checkpoint, start.release.parser
    value, settings = " ".join(command.texts_of(name)), command.settings_of(name)
    match name:
        case "--quantization":
            return value in (quant_method(checkpoint), "None")
        case "--quantization-config":
            is_kv_only = compressed_tensors.is_kv_only(checkpoint)
            return start.release.is_read and is_kv_only and settings == _ONLINE_FP8
        case "--block-size":  # an MLA backend is chosen by the size that it takes
            return value in _BLOCK_SIZES and not checkpoint.decoder.is_mla
        case "--limit-mm-per-prompt":  # without images, vLLM may choose another backend
            return "images" not in start.choice.needs.features or all(settings.values())
        case "--tool-call-parser" if command.is_on("--enable-auto-tool-choice"):
            return value in parser.tool_parsers or command.is_on("--tool-parser-plugin")
        case "--reasoning-parser":
            known = (*parser.reasoning_parsers, "", "none")
            return value in known or command.is_on("--reasoning-parser-plugin")
        case "--tokenizer-mode":
            own = {checkpoint.decoder.model_type} & _OWN_TOKENIZERS
            return value in ("auto", "hf", *own) or (
                value == "mistral" and _has_mistral_tokenizer(checkpoint)
            )
        case "--speculative-config":
            return _can_speculate(checkpoint, command)
        case "--max-num-seqs" if not command.is_on("--max-num-batched-tokens"):
            return number_of(command, name) <= _FEWEST_BATCHED
        case "--enable-eplb":
            return any(number_of(command, f"--{by}-parallel-size") > 1 for by in ("tensor", "data"))
        case "--eplb-config":
            return command.is_on("--enable-eplb")
        case "--data-parallel-rank" | "--data-parallel-hybrid-lb":
            return number_of(command, "--data-parallel-size") > 1
    return True


def _has_mistral_tokenizer(checkpoint: Checkpoint) -> bool:
    files = checkpoint.other_files
    return any(fnmatchcase(file, name) for file in files for name in _MISTRAL_TOKENIZERS)


def _can_speculate(checkpoint: Checkpoint, command: ServeCommand) -> bool:
    """config/speculative.py."""
    if number_of(command, "--pipeline-parallel-size") > 1:
        return False
    match command.settings_of("--speculative-config"):
        case {"prompt_lookup_min": int(least), "prompt_lookup_max": int(most)} if least > most:
            return False
        case {"model": str(), "num_speculative_tokens": _}:
            return True
        case {"method": "draft_model" | "eagle" | "eagle3"}:
            return False
        case {"method": method, "num_speculative_tokens": _}:
            return method == "ngram" or bool(checkpoint.decoder.draft)
    return False
