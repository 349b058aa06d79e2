"""A tiny model of any type in transformers, with random weights, and what transformers computes."""

from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from testkit.models.families import enliven, stock_logits
from testkit.models.tiny import save_tokenizer

from .build import checked_config, first_line, rename_as_published

# A type in both lists is built whole, with its towers.
CLASSES = {
    model_type: names if isinstance(names, str) else names[0]
    for mapping in ("CAUSAL_LM", "IMAGE_TEXT_TO_TEXT")
    for model_type, names in getattr(modeling_auto, f"MODEL_FOR_{mapping}_MAPPING_NAMES").items()
}
# So that short rows outrun them.
_REACH = {
    r"(sliding_)?window(_size)?|attention_chunk_size|index_topk|attention_window_size": 16,
    r"(mamba_)?chunk_size": 32,
}


def save_random(model_type: str, folder: Path) -> Any:
    """Save it in bfloat16. Returns its float32 logits on the tests' rows, or why it has none."""
    model_class = getattr(transformers, CLASSES[model_type])
    config = checked_config(model_class, _REACH)
    torch.manual_seed(0)
    model = model_class._from_config(config, dtype=torch.float32, attn_implementation="eager")
    enliven(model.eval())
    for weight in filter(torch.is_floating_point, model.state_dict().values()):
        weight.copy_(weight.bfloat16())
    try:
        logits = stock_logits(model, use_cache=False)
    except Exception as error:
        logits = first_line(error)
    model.generation_config = transformers.GenerationConfig()
    model.bfloat16().save_pretrained(folder)
    rename_as_published(folder, config.model_type, model_class.__name__)
    save_tokenizer(folder)
    return logits
