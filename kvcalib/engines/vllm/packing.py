"""Where vLLM stops on quantised weights, whatever the cache is. Releases before 0.35 took more."""

from collections.abc import Iterator

from kvcalib.cache_format import CacheDtype
from kvcalib.checkpoint.contents import Checkpoint, Json
from kvcalib.checkpoint.formats import modelopt, quantization_config
from kvcalib.checkpoint.names import DOWN, OUTPUT
from kvcalib.checkpoint.shards import TensorInfo
from kvcalib.engines.startup import LoadFailure, json_object
from kvcalib.findings import CORRECT

from .quantization import Quantization
from .release import Release

_AGAIN = "Quantise the weights again, or serve with another engine."
_FEWER_RANKS = "Serve on fewer ranks."


def packing_failures(
    release: Release, checkpoint: Checkpoint, quantization: Quantization, dtype: CacheDtype, tp: int
) -> Iterator[LoadFailure]:
    """Only the first counts."""
    block, method = quantization_config(checkpoint.config) or {}, quantization.method
    if method == "awq":
        yield from _of_awq(checkpoint, block, tp)
    elif method == "gptq":
        yield from _of_gptq(block)
    elif method == "auto-round":  # inc/inc.py: INCConfig
        kind = str(block.get("data_type", "int"))
        if kind not in ("int", "fp") and "mx_fp" not in kind:
            fix = "Export the weights again, in AutoRound's llm_compressor format."
            yield LoadFailure(f"it does not take AutoRound's data_type {kind!r:.40}", fix)
    if method in ("awq", "gptq") and dtype is CacheDtype.FLOAT32:
        yield LoadFailure(f"it runs {method} only in 16 bits", "Take --dtype off the launch line.")
    if "W8A16_FP8" in quantization.algorithms:
        yield from _of_w8a16_fp8(release, checkpoint)
    if quantization.algorithms == {"MXFP8"}:
        yield from _of_mxfp8(checkpoint, dtype)
    for exponents in _split_by_input(checkpoint, "weight_scale") if tp > 1 else ():
        if exponents.dtype == "U8" and exponents.shape[1] % tp:
            reason = f"the groups of {exponents.name} do not split over {tp} ranks"
            yield LoadFailure(reason, _FEWER_RANKS)


def _of_awq(checkpoint: Checkpoint, block: Json, tp: int) -> Iterator[LoadFailure]:
    """auto_awq.py: from_config, BaseAWQLinearMethod.create_weights."""
    if block.get("w_bit", block.get("bits")) != 4:
        yield LoadFailure("it takes AWQ weights of 4 bits only", _AGAIN)
    group = block.get("q_group_size", block.get("group_size"))
    if type(group) is not int or not group or "zero_point" not in block:
        yield LoadFailure("AWQ's config needs group_size and zero_point", CORRECT)
        return
    for tensor in _split_by_input(checkpoint, "qweight"):
        inputs = tensor.shape[0]
        if inputs // tp % (inputs if group == -1 else group):
            reason = f"a rank's {inputs // tp} inputs of {tensor.name} are not whole groups"
            yield LoadFailure(reason, _FEWER_RANKS if tp > 1 else _AGAIN)


def _of_gptq(block: Json) -> Iterator[LoadFailure]:
    """auto_gptq.py: from_config; utils/gptq_utils.py: override_config."""
    dynamic = json_object(block.get("dynamic") or {}, "dynamic")
    rules = (own for key, own in dynamic.items() if isinstance(own, dict) and key[:2] != "-:")
    for settings in (block, *(block | own for own in rules)):
        if settings.get("bits") not in (4, 8) or not settings.get("sym"):
            yield LoadFailure("it takes only symmetric GPTQ weights of 4 or 8 bits", _AGAIN)
        if settings.get("desc_act") and settings.get("group_size") != -1:
            yield LoadFailure("it no longer takes GPTQ weights with desc_act", _AGAIN)
    if not {"group_size", "desc_act"} <= block.keys():
        yield LoadFailure("GPTQ's config needs group_size and desc_act", CORRECT)


def _of_w8a16_fp8(release: Release, checkpoint: Checkpoint) -> Iterator[LoadFailure]:
    """modelopt.py: _reject_w8a16_fp8_moe."""
    if not release.at_least(0, 36):
        yield LoadFailure("it does not know ModelOpt's W8A16_FP8", "Use vLLM 0.36 or later.")
    if not modelopt.is_mixed_precision(checkpoint) and any(
        ".experts." in name and tensor.dtype == "F8_E4M3"
        for name, tensor in checkpoint.weights.items()
    ):
        yield LoadFailure("it takes no experts in W8A16_FP8", _AGAIN)


def _of_mxfp8(checkpoint: Checkpoint, dtype: CacheDtype) -> Iterator[LoadFailure]:
    """modelopt.py: ModelOptMxFp8Config. Only models/minimax_m3/ knows the scales' other name."""
    if dtype is not CacheDtype.BFLOAT16:
        yield LoadFailure(
            "it runs MXFP8 only in bfloat16", "Serve with `vllm serve --dtype bfloat16`."
        )
    renamed = any(name.endswith(".weight_scale_inv") for name in checkpoint.weights)
    if renamed and not checkpoint.decoder.architecture.startswith("MiniMaxM3"):
        fix = "Rename those tensors to weight_scale."
        yield LoadFailure("for this model, it has no place for MXFP8's weight_scale_inv", fix)


def _split_by_input(checkpoint: Checkpoint, role: str) -> Iterator[TensorInfo]:
    """This tensor of each dense Linear whose inputs are shared out among the ranks."""
    ends = tuple(f".{name}.{role}" for name in (*OUTPUT, DOWN))
    for name, tensor in checkpoint.weights.items():
        if name.endswith(ends) and ".experts." not in name and len(tensor.shape) == 2:
            yield tensor
