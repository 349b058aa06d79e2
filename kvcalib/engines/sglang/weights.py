"""Quantised weights that SGLang stops on, or loads only in part, whatever the cache is."""

from collections.abc import Iterator

from kvcalib.checkpoint.contents import Checkpoint
from kvcalib.checkpoint.shards import TensorInfo
from kvcalib.engines.guesses import guess
from kvcalib.engines.startup import LoadFailure
from kvcalib.findings import Code, Finding

from .quantization import Quantization, linear_modules
from .release import NAME, Loader

_VLLM = "Serve with vLLM."
# models/llama.py: load_weights. It is meant for Mistral's files, and catches block scales too.
_RENAMED = {"weight_scale_inv": "weight_scale", "activation_scale": "input_scale"}
_SCALE_NAMES = (*_RENAMED, *_RENAMED.values())
# By the start of the architecture's name. See weight_utils.py: resolve_expert_param_name.
_LOAD_PACKED_MXFP4 = ("Deepseek", "GraniteMoe", "Qwen3_5")


def check_kernels(checkpoint: Checkpoint, quantization: Quantization, gpu: str | None) -> None:
    """Raises LoadFailure for weights that it has no kernel for."""
    method = quantization.method
    is_mxfp8 = method == "mxfp8" or (
        method in ("compressed-tensors", "quark")
        and any(_is_microscaled(checkpoint, m) for m, w in _weights(checkpoint) if _is_fp8(w))
    )
    if is_mxfp8 and gpu in ("a100", "l40s", "h100"):  # each scheme's get_min_capability
        raise LoadFailure("its MXFP8 kernels need a Blackwell GPU", _VLLM)
    if not quantization.int8_inputs:
        return
    in_int8 = [name for name, tensor in checkpoint.weights.items() if tensor.dtype == "I8"]
    if any(".experts." in name for name in in_int8):  # compressed_tensors.py: get_moe_scheme
        raise LoadFailure("on a GPU, it takes no experts with int8 inputs", _VLLM)
    # compressed_tensors_w8a8_int8.py: a fused module has room for one part's input_scale alone.
    if any(f"{name.removesuffix('.weight')}.input_scale" in checkpoint.weights for name in in_int8):
        raise LoadFailure("it cannot load the scales of static int8 inputs", _VLLM)


def misread_weights(
    checkpoint: Checkpoint, quantization: Quantization, loader: Loader
) -> Iterator[Finding]:
    """model_loader/loader.py: load_weights_only casts what it finds, and misses nothing absent."""
    yield from _unloaded_experts(checkpoint, quantization, loader)
    stored = any(map(_is_fp8, checkpoint.weights.values()))
    plain = quantization.ignores_all
    restore = "Restore the config that the weights were exported with."
    if quantization.method in ("fp8", "modelopt_fp8") and not (stored or plain):
        message = f"SGLang reads the weights as {quantization.method}, but none is stored in fp8."
        yield _mismatch(message, restore)
    elif stored and (quantization.method is None or plain):
        message = "There are fp8 tensors, but SGLang follows no config that gives their scales."
        yield _mismatch(message, restore)
    elif loader.confirmed and (unset := next(_unset(checkpoint, quantization, loader), None)):
        yield unset


def _unset(checkpoint: Checkpoint, quantization: Quantization, loader: Loader) -> Iterator[Finding]:
    """Each scale of an fp8 module that no tensor reaches, under the name that its class gives."""
    renamed = _RENAMED if "renames-scales" in loader.traits else {}
    architecture = checkpoint.decoder.architecture
    for module in (module for module, weight in _weights(checkpoint) if _is_fp8(weight)):
        stored = [name for name in _SCALE_NAMES if f"{module}.{name}" in checkpoint.weights]
        for wanted in quantization.fp8_scales:
            if wanted in (renamed.get(name, name) for name in stored):
                continue
            if wanted in stored:
                yield _mismatch(
                    f"SGLang's class for {architecture} renames {wanted}, so it leaves the scales "
                    "of block-FP8 weights unset, and serves garbage.",
                    "Serve with vLLM, or quantise with llm-compressor's FP8_BLOCK, which it loads.",
                )
            elif alike := [n for n in stored if _RENAMED.get(n, n) == _RENAMED.get(wanted, wanted)]:
                yield _mismatch(
                    f"SGLang's class for {architecture} wants {module}.{wanted}, and does not load "
                    f"{alike[0]} in its place.",
                    f"Rename every {alike[0]} to {wanted}, or serve with vLLM.",
                )
            elif ".experts." not in module or wanted != "input_scale":  # an idle one may lack it
                yield _mismatch(
                    f"{module} is fp8 with no {wanted}: SGLang leaves it unset and serves garbage.",
                    "Restore the files that were exported.",
                )


def _unloaded_experts(
    checkpoint: Checkpoint, quantization: Quantization, loader: Loader
) -> Iterator[Finding]:
    architecture, weights = checkpoint.decoder.architecture, checkpoint.weights
    fused = [weights[name] for name in weights if name.endswith(".experts.gate_up_proj")]
    # models/llama4.py has only Llama's loader; mllama4.py is the one that splits fused experts.
    if fused and architecture == "Llama4ForCausalLM":
        message = "SGLang's text-only Llama 4 class leaves fused experts unloaded, and serves on."
        yield _mismatch(message, "Start from the published, multimodal checkpoint.")
    elif any(map(_is_fp8, fused)) and not architecture.startswith("Llama4"):
        what = f"whether SGLang's class for {architecture} finds the scales of fused fp8 experts"
        yield guess(Code.UNMODELLED_ARCHITECTURE, NAME, what)
    # compressed_tensors.py: get_quant_method gives them parameters under gpt-oss's names.
    packed = (n.removesuffix(".weight_packed") for n in weights if n.endswith(".weight_packed"))
    if (
        quantization.method == "compressed-tensors"
        and loader.confirmed
        and not architecture.startswith(_LOAD_PACKED_MXFP4)
        and any(".experts." in module and _is_microscaled(checkpoint, module) for module in packed)
    ):
        message = f"SGLang's class for {architecture} has no place for experts packed in MXFP4."
        yield _mismatch(f"{message} It leaves them unloaded, or stops.", _VLLM)


def _weights(checkpoint: Checkpoint) -> Iterator[tuple[str, TensorInfo]]:
    for module in linear_modules(checkpoint):
        if weight := checkpoint.weights.get(f"{module}.weight"):
            yield module, weight


def _is_fp8(tensor: TensorInfo) -> bool:
    return tensor.dtype.startswith("F8")


def _is_microscaled(checkpoint: Checkpoint, module: str) -> bool:
    """Its scales are bare exponents."""
    scale = checkpoint.weights.get(f"{module}.weight_scale")
    return scale is not None and scale.dtype == "U8"


def _mismatch(message: str, fix: str) -> Finding:
    return Code.WEIGHTS_MISMATCH.finding(message, fix, NAME)
