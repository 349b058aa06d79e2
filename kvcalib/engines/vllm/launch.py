"""A launch's flags: checking them, resolving them to dtypes, and spelling the command."""

from collections.abc import Mapping
from dataclasses import replace

from kvcalib.cache_format import CacheDtype
from kvcalib.checkpoint.contents import Checkpoint
from kvcalib.checkpoint.decoder import Decoder
from kvcalib.engines.launch import LENGTH_FLAGS, SKIP_FLAG, Launch
from kvcalib.engines.startup import LoadFailure
from kvcalib.errors import OptionError
from kvcalib.serve_command import HasFlags, ServeCommand

from .release import NAME, Release

# config/model.py: _FLOAT16_NOT_SUPPORTED_MODELS
_UNSTABLE_IN_FLOAT16 = ("gemma2", "gemma3", "gemma3_text", "glm4", "shieldgemma2")


def checked_launch(release: Release, launch: Launch) -> Launch:
    """With the backend's name as vLLM spells it."""
    caches = ("auto", *release.caches)
    if launch.kv_cache_dtype not in (None, *caches) and not launch.observing:
        raise OptionError(
            f"vLLM {release.version} has no --kv-cache-dtype {launch.kv_cache_dtype}.",
            f"Use {', '.join(caches)}.",
        )
    backend = launch.backend and launch.backend.upper().replace("-", "_")
    if backend not in (None, *release.backends) and not launch.observing:
        usual = (name for names in release.selectors[launch.gpu].takes.values() for name in names)
        raise OptionError(
            f"{launch.backend!r} is not a backend of vLLM {release.version}.",
            f"Use {', '.join(usual)}.",
        )
    return replace(launch, backend=backend)


def model_dtype_of(decoder: Decoder, launch: HasFlags) -> CacheDtype:
    """config/model.py: _resolve_auto_dtype. A float32 checkpoint is served in bfloat16."""
    match launch.values_of("--dtype"):
        case ("bfloat16",):
            return CacheDtype.BFLOAT16
        case ("float16" | "half",):
            return CacheDtype.FLOAT16
        case ("float32" | "float",):
            return CacheDtype.FLOAT32
    keeps_float16 = decoder.dtype == "float16" and decoder.model_type not in _UNSTABLE_IN_FLOAT16
    return CacheDtype.FLOAT16 if keeps_float16 else CacheDtype.BFLOAT16


def check_dtype(decoder: Decoder, model_dtype: CacheDtype) -> None:
    if model_dtype is CacheDtype.FLOAT16 and decoder.model_type in _UNSTABLE_IN_FLOAT16:
        reason = f"it refuses to run {decoder.model_type} in float16"
        raise LoadFailure(reason, "Take --dtype off the launch line.")


def cache_dtype(flag: str, auto: CacheDtype) -> CacheDtype:
    """An explicit flag beats the checkpoint (utils/torch_utils.py)."""
    if flag == "auto":
        return auto
    return CacheDtype.FP8_E4M3 if flag == "fp8" else CacheDtype(flag)


def serve_command(
    checkpoint: Checkpoint, launch: Launch, more: Mapping[str, object]
) -> ServeCommand:
    """`more` holds the flags that kvcalib adds to the user's."""
    flags = {
        "--trust-remote-code": launch.trust_remote_code,
        "--kv-cache-dtype": launch.kv_cache_dtype,
        "--attention-backend": launch.backend,
        "--tensor-parallel-size": launch.tp > 1 and launch.tp,
        LENGTH_FLAGS[NAME]: launch.max_length,
        **more,
    }
    skipped = {SKIP_FLAG: (*launch.skip_types, *launch.skip_layers)}
    return launch.command("vllm serve", checkpoint, flags).with_flags(skipped)
