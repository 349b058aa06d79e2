"""A launch's flags: checking them, resolving them to dtypes, and spelling the command."""

import shlex

from kvcalib.cache_format import CacheDtype
from kvcalib.checkpoint.contents import Checkpoint
from kvcalib.checkpoint.decoder import Decoder
from kvcalib.engines.engine import Launch, model_argument
from kvcalib.errors import OptionError

from .release import Release


def check_launch(release: Release, launch: Launch) -> None:
    if launch.kv_cache_dtype is not None and launch.kv_cache_dtype not in release.cache_flags:
        raise OptionError(
            f"--kv-cache-dtype {launch.kv_cache_dtype} is not a vLLM cache that kvcalib can judge; "
            "the per-token, 4-bit and sparse-MLA formats do not use static fp8 scales.",
            f"Use {', '.join(release.cache_flags)}.",
        )
    release.backend(launch.backend)


def auto_model_dtype(decoder: Decoder) -> CacheDtype:
    """config/model.py: _resolve_auto_dtype. A float32 checkpoint is served in bfloat16."""
    unstable = decoder.model_type in ("gemma2", "gemma3", "gemma3_text", "glm4", "shieldgemma2")
    keeps_float16 = decoder.dtype == "float16" and not unstable
    return CacheDtype.FLOAT16 if keeps_float16 else CacheDtype.BFLOAT16


def cache_dtype(
    release: Release, flag: str, auto_is_fp8: bool, model_dtype: CacheDtype
) -> CacheDtype:
    """An explicit flag beats the checkpoint (utils/torch_utils.py)."""
    return release.cache_flags[flag] or (CacheDtype.FP8_E4M3 if auto_is_fp8 else model_dtype)


def serve_command(
    checkpoint: Checkpoint, launch: Launch, dtype: CacheDtype | None, text_only: bool
) -> str:
    flags = {
        "--kv-cache-dtype": launch.kv_cache_dtype,
        "--dtype": dtype,
        "--attention-backend": launch.backend,
        "--tensor-parallel-size": launch.tp if launch.tp > 1 else None,
    }
    words = [word for flag, value in flags.items() if value for word in (flag, str(value))]
    words += ["--language-model-only"] if text_only else []
    return shlex.join(["vllm", "serve", model_argument(checkpoint), *words])
