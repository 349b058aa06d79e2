"""What a release of vLLM keeps in tables of its own. It runs in vLLM's environment.

    DIR/bin/python -m survey.about

It prints a JSON object. `registry` has the generative architectures.
"""

import inspect
import json
import os
from typing import Any

from . import selector
from .backends import HEAD_SIZES


def about() -> dict[str, Any]:
    selector.pretend("h100")
    import transformers
    import vllm
    from vllm.config import cache
    from vllm.model_executor.models import registry

    tables = ("TEXT_GENERATION", "MULTIMODAL", "TRANSFORMERS_SUPPORTED")
    names = {name for table in tables for name in getattr(registry, f"_{table}_MODELS")}
    return {
        "version": vllm.__version__,
        "built_with": f"transformers {transformers.__version__}",
        "cache_recipes": getattr(cache, "KV_CACHE_DTYPE_RECIPES", {}),
        "flash_attention_4": flash_attention_4(),
        "registry": " ".join(sorted(names)),
    }


def flash_attention_4() -> list[int]:
    """The head sizes that an H100 runs on FlashAttention-4 because the cache is fp8."""
    from vllm.v1.attention.backends.fa_utils import get_flash_attn_version as version

    if "fp8_kv_cache" not in inspect.signature(version).parameters:
        return []
    return [
        size
        for size in HEAD_SIZES
        if (version(head_size=size), version(head_size=size, fp8_kv_cache=True)) == (3, 4)
    ]


if __name__ == "__main__":
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    print(json.dumps(about()), file=answers, flush=True)
