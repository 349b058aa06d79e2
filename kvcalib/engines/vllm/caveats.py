"""What vLLM does silently to a checkpoint that it loads."""

from collections.abc import Iterator
from dataclasses import replace
from fnmatch import fnmatchcase

from kvcalib.cache_format import CacheDtype
from kvcalib.checkpoint.contents import Checkpoint
from kvcalib.engines.guesses import doubt
from kvcalib.engines.launch import Launch
from kvcalib.findings import MEASURE_AT_ONE, Code, Finding, Remedy, kvcalib_command
from kvcalib.prediction import ScaleRoute

from .launch import serve_command
from .quantization import Quantization
from .release import NAME, Architecture, Release


def shadowing_files(checkpoint: Checkpoint) -> list[str]:
    """model_loader/default_loader.py: `auto` picks Mistral's format if any such file exists."""
    # Of a hub repository's consolidated shards, only their index is listed.
    pattern = "consolidated*.safetensors" + ("*" if checkpoint.files.revision else "")
    return [file for file in checkpoint.other_files if fnmatchcase(file, pattern)]


def scale_route_of(quantization: Quantization, architecture: Architecture) -> ScaleRoute:
    if quantization.rules_scales_out:
        return "ruled-out"
    return "tensors" if architecture.takes_scales(quantization.method) else "ignored"


def caveats(
    release: Release,
    checkpoint: Checkpoint,
    quantization: Quantization,
    architecture: Architecture,
    launch: Launch,
    cache: CacheDtype,
) -> Iterator[Finding]:
    decoder = checkpoint.decoder
    if not architecture.modelled:
        message = (
            f"vLLM's loader for {decoder.architecture or 'a config without architectures'} is not "
            f"modelled; the prediction takes it to be like "
            f"{'the one for DeepSeek' if decoder.is_mla else 'the common one'}."
        )
        yield doubt(Code.UNMODELLED_ARCHITECTURE, NAME, message)
    elif quantization.per_head and not decoder.uniform_heads:
        message = "Per-head scales are not modelled where layers differ in their KV head count."
        yield doubt(Code.UNMODELLED_ARCHITECTURE, NAME, message)
    formats = {launch.values_of(flag) for flag in ("--load-format", "--config-format")}
    if (files := shadowing_files(checkpoint)) and formats != {("hf",)}:
        message = f"vLLM loads {files[0]} in place of the Hugging Face shards and their scales."
        more = (
            "A new folder leaves that file out. Or add the flags in "
            "`vllm serve --load-format hf --config-format hf` to the command."
        )
        yield Code.SHADOWED_WEIGHTS.finding(message, Remedy("repair", after=more), NAME)
    if cache.scales_itself:
        return
    scale_route = scale_route_of(quantization, architecture)
    if scale_route == "ruled-out":
        message = f"With {quantization.method} weights vLLM takes no KV scales, and runs at 1.0."
        fix = "Use unquantised, compressed-tensors (W4A16 too), fp8, ModelOpt or Quark weights."
        if quantization.method in ("awq", "gptq"):
            fix += " SGLang takes scales for some such models: "
            fix += f"{kvcalib_command('verify', '--engine sglang')}."
        yield Code.SCALES_RULED_OUT.finding(message, fix, NAME)
    elif scale_route == "ignored":
        message = f"vLLM's class for {decoder.architecture} takes no KV scales, and runs at 1.0."
        fix = _transformers_route(release, checkpoint, quantization, launch)
        yield Code.SCALES_IGNORED.finding(message, fix, NAME)
    elif quantization.method == "quark":
        message = (
            "An entry of Quark's `exclude` matches this attention module, so it has no scales."
        )
        fix = "Narrow that entry of `exclude` to the projections, such as `re:.*self_attn.*_proj`."
        skipped = set(launch.skip_layers)
        for layer, module in decoder.attention.items():
            if layer not in skipped and not quantization.has_parameters(module):
                yield Code.ATTENTION_EXCLUDED.finding(message, fix, NAME, layer)


def _transformers_route(
    release: Release, checkpoint: Checkpoint, quantization: Quantization, launch: Launch
) -> str:
    """vLLM's Transformers backend may load the scales: for MLA, only in some formats."""
    other = release.transformers_backend.get(checkpoint.decoder.architecture)
    if not other or not other.takes_scales(None) or launch.values_of("--model-impl"):
        return MEASURE_AT_ONE
    if checkpoint.decoder.is_mla and not quantization.mla_parameters:
        return (
            f"{MEASURE_AT_ONE} vLLM's Transformers backend uses the scales, but only "
            "beside unquantised, compressed-tensors or ModelOpt weights."
        )
    in_fp8 = replace(launch, kv_cache_dtype="fp8")
    command = serve_command(checkpoint, in_fp8, {"--model-impl": "transformers"})
    return f"Serve with `{command.shell()}`, which uses the scales. {MEASURE_AT_ONE}"
