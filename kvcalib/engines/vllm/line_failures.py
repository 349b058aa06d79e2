"""Where a launch line stops vLLM before it loads a weight."""

import math
from collections.abc import Iterator
from fnmatch import fnmatchcase

from kvcalib.checkpoint.contents import Checkpoint
from kvcalib.checkpoint.formats import compressed_tensors, quant_method
from kvcalib.engines.launch import CORRECT_LINE
from kvcalib.engines.length import check_limit, engine_limit
from kvcalib.engines.overrides import Overrides
from kvcalib.engines.startup import LoadFailure, has_experts
from kvcalib.serve_command import ServeCommand

from .parser import number_of
from .release import NAME, Release

# The first flag of each pair needs the second.
_NEEDS = {
    "--enable-auto-tool-choice": "--tool-call-parser",
    "--enable-log-outputs": "--enable-log-requests",
    "--enable-eplb": "--enable-expert-parallel",
    "--collect-detailed-traces": "--otlp-traces-endpoint",
    "--data-parallel-hybrid-lb": "--data-parallel-size-local",
}
# The first flag of each pair may not be more than the second, if both are given.
_AT_MOST = {"--max-num-seqs": "--max-num-batched-tokens", "--max-loras": "--max-cpu-loras"}


def line_failures(
    release: Release, checkpoint: Checkpoint, command: ServeCommand
) -> Iterator[LoadFailure]:
    """Only the first counts."""
    for flag in command.flags:
        if fault := release.parser.fault(flag):
            yield LoadFailure(fault, CORRECT_LINE)
    for name, needed in _NEEDS.items():
        if command.is_on(name) and not command.is_on(needed):
            yield LoadFailure(f"{name} needs {needed}", CORRECT_LINE)
    for name, most in _AT_MOST.items():
        if number_of(command, name) > number_of(command, most) > 0:
            yield LoadFailure(f"{most} is less than {name}", CORRECT_LINE)
    for key in command.settings_of("--compilation-config"):
        if "cudagraph_capture" in key and command.is_on(name := f"--{key.replace('_', '-')}"):
            yield LoadFailure(f"{name} is given in --compilation-config too", CORRECT_LINE)
    yield from _of_formats(checkpoint, command)
    yield from _of_ranks(checkpoint, command)
    yield from _of_nodes(command)
    if Overrides(checkpoint, NAME, command).is_known:
        yield from _of_lengths(release, checkpoint, command)


def _of_formats(checkpoint: Checkpoint, command: ServeCommand) -> Iterator[LoadFailure]:
    """config/model.py: _verify_quantization; model_loader/default_loader.py."""
    method = command.texts_of("--quantization")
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
        if command.texts_of(flag) == ["mistral"] and not has_files:
            fix = "Mistral's format holds no scales. Give `--load-format hf --config-format hf`."
            yield LoadFailure(f"{flag} mistral needs {files}, which this checkpoint lacks", fix)


def _of_ranks(checkpoint: Checkpoint, command: ServeCommand) -> Iterator[LoadFailure]:
    """config/model.py: verify_with_parallel_config; config/parallel.py."""
    decoder = checkpoint.decoder
    if command.is_on("--enable-expert-parallel") and not has_experts(checkpoint):
        yield LoadFailure("--enable-expert-parallel needs a model with experts", CORRECT_LINE)
    tp = number_of(command, "--tensor-parallel-size") or 1
    dcp = number_of(command, "--decode-context-parallel-size") or 1
    if dcp > 1 and not command.is_on("--prefill-context-parallel-size"):
        most = tp if decoder.is_mla else tp // decoder.num_kv_heads
        if dcp > most or tp % dcp:
            reason = f"{tp} ranks cannot split each of {decoder.num_kv_heads} KV heads {dcp} ways"
            yield LoadFailure(reason, "Lower --decode-context-parallel-size.")


def _of_nodes(command: ServeCommand) -> Iterator[LoadFailure]:
    """engine/arg_utils.py: create_engine_config; config/parallel.py."""
    kinds = ("tensor", "pipeline", "data", "prefill-context")
    ranks = math.prod(number_of(command, f"--{kind}-parallel-size") or 1 for kind in kinds)
    nodes, replicas = (
        number_of(command, name) or 1 for name in ("--nnodes", "--data-parallel-size")
    )
    if ranks % nodes:
        yield LoadFailure(f"{ranks} ranks do not split over {nodes} nodes", CORRECT_LINE)
    if number_of(command, "--node-rank") >= nodes > 1:
        yield LoadFailure("--node-rank must be less than --nnodes", CORRECT_LINE)
    if number_of(command, "--data-parallel-size-local") > replicas:
        yield LoadFailure(
            "--data-parallel-size-local is more than --data-parallel-size", CORRECT_LINE
        )
    if number_of(command, "--data-parallel-rank") >= replicas:
        yield LoadFailure(
            "--data-parallel-rank must be less than --data-parallel-size", CORRECT_LINE
        )


def _of_lengths(
    release: Release, checkpoint: Checkpoint, command: ServeCommand
) -> Iterator[LoadFailure]:
    """config/model.py: _get_and_verify_max_len; config/scheduler.py: verify_max_model_len."""
    asked, limit = number_of(command, "--max-model-len"), engine_limit(checkpoint, NAME)
    if release.is_read:
        yield from check_limit(checkpoint, NAME, asked)
    batched = number_of(command, "--max-num-batched-tokens")
    served = asked if asked > 0 else checkpoint.decoder.context or 0
    if number_of(command, "--long-prefill-token-threshold") > (asked if asked > 0 else limit):
        reason = f"--long-prefill-token-threshold is more than the {served:,} tokens served"
        yield LoadFailure(reason, CORRECT_LINE)
    if 0 < batched < served and command.is_on("--no-enable-chunked-prefill"):
        reason = f"without chunked prefill, --max-num-batched-tokens must be at least {served:,}"
        yield LoadFailure(reason, CORRECT_LINE)
