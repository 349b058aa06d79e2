"""What a launch line's flags mean for this model: where vLLM stops, and what is left open."""

import math
import os
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase

from kvcalib.checkpoint.contents import Checkpoint
from kvcalib.checkpoint.formats import compressed_tensors, quant_method
from kvcalib.engines.guesses import unmodelled_flag
from kvcalib.engines.length import vllm_limit
from kvcalib.engines.startup import LoadFailure
from kvcalib.findings import Finding
from kvcalib.serve_command import ServeCommand

from .parser import size_of
from .release import NAME, Release

_CORRECT = "Correct the launch line."
_ONLINE_FP8 = {"linear": "fp8_per_tensor"}
# The first flag of each pair needs the second.
_NEEDS = {
    "--enable-auto-tool-choice": "--tool-call-parser",
    "--enable-log-outputs": "--enable-log-requests",
    "--collect-detailed-traces": "--otlp-traces-endpoint",
    "--data-parallel-hybrid-lb": "--data-parallel-size-local",
}
_BLOCK_SIZES = (["16"], ["32"], ["64"])  # FLASH_ATTN, FLASHINFER and TRITON_ATTN take them all
_MISTRAL_TOKENIZERS = ("tekken.json", "tokenizer.model.v*")
_FEWEST_BATCHED = 2048  # the least default of --max-num-batched-tokens, on any GPU
_LONG = "VLLM_ALLOW_LONG_MAX_MODEL_LEN"


def line_failures(
    release: Release, checkpoint: Checkpoint, command: ServeCommand
) -> Iterator[LoadFailure]:
    """Only the first counts, and each step relies on those before it."""
    for flag in command.flags:
        if fault := release.parser.fault(flag):
            yield LoadFailure(fault, _CORRECT)
    for name, needed in _NEEDS.items():
        if command.is_on(name) and not command.is_on(needed):
            yield LoadFailure(f"{name} needs {needed}", _CORRECT)
    yield from _of_formats(checkpoint, command)
    yield from _of_ranks(checkpoint, command)
    yield from _of_nodes(command)
    yield from _of_lengths(release, checkpoint, command)


def _of_formats(checkpoint: Checkpoint, command: ServeCommand) -> Iterator[LoadFailure]:
    """config/model.py: _verify_quantization; model_loader/default_loader.py."""
    method = _texts(command, "--quantization")
    is_ours = quant_method(checkpoint) == "compressed-tensors"
    if is_ours and method not in ([], [""], ["None"], ["compressed-tensors"]):
        fix = "Take --quantization off the line."
        if method == ["fp8"] and compressed_tensors.is_kv_only(checkpoint):
            fix += (
                """ `--quantization-config '{"linear": "fp8_per_tensor"}'` makes the same fp8 """
                "weights, and keeps the scales."
            )
        yield LoadFailure("--quantization differs from the config's compressed-tensors", fix)
    for flag, files in (("--config-format", "params.json"), ("--load-format", "consolidated*")):
        has_files = any(fnmatchcase(file, files) for file in checkpoint.other_files)
        if _texts(command, flag) == ["mistral"] and not has_files:
            fix = "Mistral's format holds no scales. Give `--load-format hf --config-format hf`."
            yield LoadFailure(f"{flag} mistral needs {files}, which this checkpoint lacks", fix)


def _of_ranks(checkpoint: Checkpoint, command: ServeCommand) -> Iterator[LoadFailure]:
    """config/model.py: verify_with_parallel_config; config/parallel.py."""
    decoder = checkpoint.decoder
    has_experts = any("expert" in name or "moe." in name for name in checkpoint.weights)
    if command.is_on("--enable-expert-parallel") and not has_experts:
        yield LoadFailure("--enable-expert-parallel needs a model with experts", _CORRECT)
    tp = _number(command, "--tensor-parallel-size") or 1
    dcp = _number(command, "--decode-context-parallel-size") or 1
    if dcp > 1 and not command.is_on("--prefill-context-parallel-size"):
        most = tp if decoder.is_mla else tp // decoder.num_kv_heads
        if dcp > most or tp % dcp:
            reason = f"{tp} ranks cannot split each of {decoder.num_kv_heads} KV heads {dcp} ways"
            yield LoadFailure(reason, "Lower --decode-context-parallel-size.")


def _of_nodes(command: ServeCommand) -> Iterator[LoadFailure]:
    """engine/arg_utils.py: create_engine_config; config/parallel.py."""
    kinds = ("tensor", "pipeline", "data", "prefill-context")
    ranks = math.prod(_number(command, f"--{kind}-parallel-size") or 1 for kind in kinds)
    nodes, replicas = (_number(command, name) or 1 for name in ("--nnodes", "--data-parallel-size"))
    if ranks % nodes:
        yield LoadFailure(f"{ranks} ranks do not split over {nodes} nodes", _CORRECT)
    if _number(command, "--node-rank") >= nodes > 1:
        yield LoadFailure("--node-rank must be less than --nnodes", _CORRECT)
    if _number(command, "--data-parallel-size-local") > replicas:
        yield LoadFailure("--data-parallel-size-local is more than --data-parallel-size", _CORRECT)
    if _number(command, "--data-parallel-rank") >= replicas:
        yield LoadFailure("--data-parallel-rank must be less than --data-parallel-size", _CORRECT)


def _of_lengths(
    release: Release, checkpoint: Checkpoint, command: ServeCommand
) -> Iterator[LoadFailure]:
    """config/model.py: _get_and_verify_max_len; config/scheduler.py: verify_max_model_len."""
    asked, limit = _number(command, "--max-model-len"), vllm_limit(checkpoint)
    is_overridden = any(flag.name.startswith("--hf-overrides") for flag in command.flags)
    if asked > limit and release.is_read and not is_overridden and os.environ.get(_LONG) != "1":
        reason = f"a length of {asked:,} is beyond the {limit:,.0f} that it reads from the config"
        fix = "Serve less. With YaRN, max_position_embeddings must hold the stretched length."
        yield LoadFailure(reason, fix)
    batched = _number(command, "--max-num-batched-tokens")
    if batched and batched < _number(command, "--max-num-seqs"):
        yield LoadFailure("--max-num-batched-tokens is less than --max-num-seqs", _CORRECT)
    served = asked if asked > 0 else checkpoint.decoder.context or 0
    if _number(command, "--long-prefill-token-threshold") > (asked if asked > 0 else limit):
        reason = f"--long-prefill-token-threshold is more than the {served:,} tokens served"
        yield LoadFailure(reason, _CORRECT)
    if 0 < batched < served and command.is_on("--no-enable-chunked-prefill"):
        reason = f"without chunked prefill, --max-num-batched-tokens must be at least {served:,}"
        yield LoadFailure(reason, _CORRECT)


def line_doubts(
    release: Release, checkpoint: Checkpoint, command: ServeCommand
) -> Iterator[Finding]:
    """Flags that are modelled at some values only, which depend on the model or the release."""
    parser, is_kv_only = release.parser, compressed_tensors.is_kv_only(checkpoint)
    for flag in {flag.name: flag for flag in command.flags}.values():
        match flag.name.partition(".")[0]:
            case "--quantization":
                is_known = flag.texts in ([quant_method(checkpoint)], ["None"])
            case "--quantization-config":
                is_known = release.is_read and is_kv_only and flag.settings == _ONLINE_FP8
            case "--block-size":  # an MLA backend is chosen by the size that it takes
                is_known = flag.texts in _BLOCK_SIZES and not checkpoint.decoder.is_mla
            case "--tool-call-parser" if command.is_on("--enable-auto-tool-choice"):
                is_known = _names(flag.texts, parser.tool_parsers, command, "--tool-parser-plugin")
            case "--reasoning-parser":
                known = [*parser.reasoning_parsers, "", "none"]
                is_known = _names(flag.texts, known, command, "--reasoning-parser-plugin")
            case "--tokenizer-mode":
                has_own = any(
                    fnmatchcase(file, name)
                    for file in checkpoint.other_files
                    for name in _MISTRAL_TOKENIZERS
                )
                is_known = flag.texts in (["auto"], ["hf"], *[["mistral"]] * has_own)
            case "--speculative-config":
                is_known = _can_speculate(checkpoint, command)
            case "--max-num-seqs" if not command.is_on("--max-num-batched-tokens"):
                is_known = _number(command, flag.name) <= _FEWEST_BATCHED
            case "--data-parallel-rank" | "--data-parallel-hybrid-lb":
                is_known = _number(command, "--data-parallel-size") > 1
            case _:
                is_known = True
        if not is_known:
            yield unmodelled_flag(NAME, flag.shell(), "may stop vLLM or change the cache")


def _can_speculate(checkpoint: Checkpoint, command: ServeCommand) -> bool:
    """config/speculative.py, and VllmConfig's checks of what goes with each method."""
    flags = (flag for flag in command.flags if flag.name.startswith("--speculative-config"))
    settings = {key: value for flag in flags for key, value in (flag.settings or {}).items()}
    if "num_speculative_tokens" not in settings or _number(command, "--pipeline-parallel-size") > 1:
        return False
    if settings.get("method") == "mtp":
        return bool(checkpoint.decoder.draft)
    return "method" in settings and not command.is_on("--async-scheduling")


def _names(texts: list[str], known: Sequence[str], command: ServeCommand, plugin: str) -> bool:
    return set(texts) <= set(known) or command.is_on(plugin)


def _texts(command: ServeCommand, name: str) -> list[str]:
    return {flag.name: flag.texts for flag in command.flags}.get(name, [])


def _number(command: ServeCommand, name: str) -> int:
    """0 if the flag is not given, or holds no number."""
    try:
        return size_of(" ".join(_texts(command, name)))
    except ValueError:
        return 0
