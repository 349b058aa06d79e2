"""config.json as transformers' own object, for the model and the tokenizer alike."""

from copy import deepcopy
from functools import cache
from typing import Any

import transformers
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from kvcalib.checkpoint.contents import Checkpoint, Json
from kvcalib.checkpoint.decoder import text_config

_QUANTISATION_KEYS = ("quantization_config", "compression_config")


def model_config(checkpoint: Checkpoint, trust_remote_code: bool) -> Any:
    """A model type that transformers lacks, such as Kimi-K2's, takes its architecture's config.

    The quantisation config is left out: it would make transformers round K and V itself.
    """
    decoder, code = checkpoint.decoder, checkpoint.config.get("auto_map")
    settings = _unquantised_settings(checkpoint)
    if trust_remote_code and isinstance(code, dict) and "AutoConfig" in code:
        return own_class(checkpoint, "AutoConfig").from_dict(settings)
    named = library_class(decoder.architecture)
    if named and decoder.model_type not in transformers.CONFIG_MAPPING:
        config_class = named.config_class
    else:
        config_class = transformers.CONFIG_MAPPING[decoder.model_type]
    return config_class.from_dict(settings | {"model_type": config_class.model_type})


@cache
def library_class(architecture: str) -> Any:
    """transformers may spell a class with other capitals and underscores than its maker did."""
    spelled = architecture.replace("_", "").lower()
    name = next((n for n in transformers.__all__ if n.replace("_", "").lower() == spelled), "")
    found: Any = getattr(transformers, name, None)
    return found if isinstance(found, type) and hasattr(found, "generate") else None


def own_class(checkpoint: Checkpoint, auto_class: str) -> Any:
    """Not through the Auto classes, which would register this code for the rest of the process."""
    files, reference = checkpoint.files, checkpoint.config["auto_map"][auto_class]
    return get_class_from_dynamic_module(reference, files.name, revision=files.revision)


def _unquantised_settings(checkpoint: Checkpoint) -> Json:
    # transformers saves an infinity as {"__float__": "Infinity"}.
    settings: Json = transformers.PreTrainedConfig._decode_special_floats(
        deepcopy(checkpoint.config)
    )
    blocks: tuple[Any, ...] = (settings, text_config(settings))
    for block in blocks:
        for key in _QUANTISATION_KEYS:
            block.pop(key, None)
    return settings
