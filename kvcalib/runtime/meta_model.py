"""The model's own transformers class, with no weights: every parameter is on the meta device."""

from typing import Any

import torch
import transformers

from kvcalib.checkpoint import filenames
from kvcalib.checkpoint.contents import Checkpoint
from kvcalib.data.model_config import library_class, model_config, own_class
from kvcalib.errors import UnsupportedError

from .compute import Compute
from .intercept import IMPLEMENTATION
from .mask import STATIC_ONLY

_AUTO_CLASSES = ("AutoModelForCausalLM", "AutoModelForImageTextToText")


def build_meta_model(checkpoint: Checkpoint, compute: Compute, trust_remote_code: bool) -> Any:
    decoder, code = checkpoint.decoder, checkpoint.config.get("auto_map")
    auto_class = next((n for n in _AUTO_CLASSES if isinstance(code, dict) and n in code), None)
    remote_code = bool(auto_class) and trust_remote_code
    # A class of the checkpoint's own may borrow the model_type of one that it does not behave like.
    named = library_class(decoder.architecture)
    known = named or decoder.model_type in transformers.CONFIG_MAPPING
    foreign = auto_class and decoder.architecture and not named
    if not remote_code and (foreign or not known):
        absent = decoder.architecture if known else decoder.model_type
        raise UnsupportedError(
            f"transformers {transformers.__version__} has no {absent!r} model.",
            "Read the checkpoint's own code, then pass --trust-remote-code to run it."
            if auto_class
            else "Upgrade transformers.",
        )
    try:
        with torch.device("meta"):
            config = model_config(checkpoint, remote_code)
            if remote_code:
                model = own_class(checkpoint, str(auto_class))._from_config(
                    config, dtype=compute.dtype, attn_implementation=IMPLEMENTATION
                )
            else:
                model = _from_library(checkpoint, config, compute.dtype)
    except Exception as error:  # a config can upset a model's constructor in any way
        cause = str(error).strip().partition("\n")[0]
        if isinstance(error, KeyError) and error.args == (IMPLEMENTATION,):
            cause = "its attention does not use transformers' attention interface."
        raise UnsupportedError(
            f"Cannot build the model of {checkpoint.name}/{filenames.CONFIG}: {cause}",
            "Leave out --trust-remote-code, to use transformers' own class."
            if remote_code and known and not foreign
            else f"Check the config, and that transformers supports the model. {STATIC_ONLY}",
        ) from error
    _group_experts(model)
    return model.eval().requires_grad_(False)


def _group_experts(model: Any) -> None:
    """The other implementations copy an expert's weights, or multiply where we cannot round."""
    for module in model.modules():
        config: Any = getattr(module, "config", None)
        if getattr(config, "_experts_implementation", None) not in (None, "eager"):
            config._experts_implementation_internal = "grouped_mm"


def output_head(model: Any) -> Any:
    """A wrapper may leave it to the language model inside."""
    inner = (m for m in model.modules() if isinstance(m, transformers.PreTrainedModel))
    if (head := next(filter(None, (m.get_output_embeddings() for m in inner)), None)) is None:
        raise UnsupportedError(f"{type(model).__name__} has no output head for text.", STATIC_ONLY)
    return head


def rebuild_buffers(model: Any, root: torch.nn.Module, device: torch.device) -> None:
    """Compute the buffers that no checkpoint stores, such as RoPE's frequencies."""
    buffers = {
        f"{path}.{name}": (module, name)
        for path, module in root.named_modules()
        for name in module._non_persistent_buffers_set
        if module._buffers[name] is not None
    }
    for module, name in buffers.values():
        blank = torch.zeros_like(getattr(module, name), device="cpu")
        setattr(module, name, blank.fill_(torch.nan) if blank.is_floating_point() else blank)
    owners = _owners(model)
    # Some models fill their layers' buffers when the decoder as a whole is initialised.
    for module in dict.fromkeys([*(module for module, _ in buffers.values()), root]):
        owners[module]._init_weights(module)
    for path, (module, name) in buffers.items():
        if getattr(module, name).isnan().any():
            raise UnsupportedError(
                f"{type(model).__name__} does not say how to compute {path}.",
                "The model's _init_weights must rebuild its non-persistent buffers.",
            )
        setattr(module, name, getattr(module, name).to(device))


def _owners(model: Any) -> dict[torch.nn.Module, Any]:
    """The innermost pretrained model around each module: only its initialiser knows that module."""
    outermost_first = (m for m in model.modules() if isinstance(m, transformers.PreTrainedModel))
    return {module: owner for owner in outermost_first for module in owner.modules()}


def _from_library(checkpoint: Checkpoint, config: Any, dtype: torch.dtype) -> Any:
    """The class that `architectures` names, as engines choose it, or else its model type's."""
    named = library_class(checkpoint.decoder.architecture)
    if named and named.config_class is type(config):
        return named._from_config(config, dtype=dtype, attn_implementation=IMPLEMENTATION)
    options = {"dtype": dtype, "attn_implementation": IMPLEMENTATION, "trust_remote_code": False}
    multimodal = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if type(config) in multimodal and "ForCausalLM" not in checkpoint.decoder.architecture:
        return transformers.AutoModelForImageTextToText.from_config(config, **options)
    return transformers.AutoModelForCausalLM.from_config(config, **options)
