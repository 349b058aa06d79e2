"""A launch's flags: checking them, resolving them to dtypes, and spelling the command."""

from collections.abc import Mapping

from kvcalib.cache_format import CacheDtype
from kvcalib.checkpoint.contents import Checkpoint
from kvcalib.checkpoint.decoder import Decoder
from kvcalib.engines.command import command_line, hub_commit, model_argument
from kvcalib.engines.engine import LENGTH_FLAGS, Launch
from kvcalib.engines.skip import skip_flag
from kvcalib.errors import OptionError

from .release import NAME, Release


def check_launch(release: Release, launch: Launch) -> None:
    if launch.kv_cache_dtype is not None and launch.kv_cache_dtype not in release.cache_flags:
        raise OptionError(
            f"kvcalib cannot judge vLLM with --kv-cache-dtype {launch.kv_cache_dtype}: it models "
            "the e4m3, e5m2 and 16-bit caches of an H100.",
            f"Use {', '.join(release.cache_flags)}.",
        )
    release.backend(launch.backend)


def skip_types(launch: Launch) -> tuple[str, ...]:
    return launch.line.skip_types if launch.line else ()


def model_dtype_of(decoder: Decoder, launch: Launch) -> CacheDtype:
    """Of --dtype, only the 16-bit types are followed. They decide whether a backend works."""
    match launch.values_of("--dtype"):
        case ("bfloat16",):
            return CacheDtype.BFLOAT16
        case ("float16" | "half",):
            return CacheDtype.FLOAT16
    return auto_model_dtype(decoder)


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


def serve_command(checkpoint: Checkpoint, launch: Launch, more: Mapping[str, object]) -> str:
    """`more` holds the flags that kvcalib adds to the user's."""
    flags = {
        "--revision": hub_commit(checkpoint),
        "--trust-remote-code": launch.trust_remote_code,
        "--kv-cache-dtype": launch.kv_cache_dtype,
        "--attention-backend": launch.backend,
        "--tensor-parallel-size": launch.tp > 1 and launch.tp,
        LENGTH_FLAGS[NAME]: launch.max_length,
        **more,
    }
    command = command_line(["vllm", "serve", model_argument(checkpoint)], flags)
    return command + launch.other_flags + skip_flag(launch.skip_layers, skip_types(launch))
