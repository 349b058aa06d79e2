"""Where vLLM 0.35 stops on AWQ, GPTQ and AutoRound weights. Older releases took more."""

from collections.abc import Iterator

from kvcalib.cache_format import CacheDtype
from kvcalib.checkpoint.contents import Checkpoint, Json
from kvcalib.checkpoint.formats import quantization_config
from kvcalib.checkpoint.names import OUTPUT
from kvcalib.engines.startup import LoadFailure, json_object
from kvcalib.findings import CORRECT

_AGAIN = "Quantise the weights again, or serve with another engine."
_SPLIT_BY_INPUT = tuple(f".{name}.qweight" for name in (*OUTPUT, "down_proj"))


def packing_failures(
    checkpoint: Checkpoint, method: str | None, dtype: CacheDtype, tp: int
) -> Iterator[LoadFailure]:
    """Only the first counts."""
    block = quantization_config(checkpoint.config) or {}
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


def _of_awq(checkpoint: Checkpoint, block: Json, tp: int) -> Iterator[LoadFailure]:
    """auto_awq.py: from_config, BaseAWQLinearMethod.create_weights."""
    if block.get("w_bit", block.get("bits")) != 4:
        yield LoadFailure("it takes AWQ weights of 4 bits only", _AGAIN)
    group = block.get("q_group_size", block.get("group_size"))
    if type(group) is not int or not group or "zero_point" not in block:
        yield LoadFailure("AWQ's config needs group_size and zero_point", CORRECT)
        return
    for name, tensor in checkpoint.weights.items():
        if name.endswith(_SPLIT_BY_INPUT) and ".experts." not in name and tensor.shape:
            inputs = tensor.shape[0]
            if inputs // tp % (inputs if group == -1 else group):
                reason = f"a rank's {inputs // tp} inputs of {name} are not whole groups"
                yield LoadFailure(reason, "Serve on fewer ranks." if tp > 1 else _AGAIN)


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
