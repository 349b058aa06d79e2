"""SGLang's flags: the cache dtype that they resolve to, and the command that spells them."""

import shlex

from kvcalib.cache_format import CacheDtype
from kvcalib.checkpoint.contents import Checkpoint
from kvcalib.checkpoint.decoder import Decoder
from kvcalib.engines.engine import Launch, model_argument
from kvcalib.engines.startup import LoadFailure, check_heads
from kvcalib.errors import OptionError

from .release import Release


def cache_flag(release: Release, launch: Launch) -> str | None:
    """The user's --kv-cache-dtype as SGLang spells it: it rejects a bare `fp8`."""
    flag = "fp8_e4m3" if launch.kv_cache_dtype == "fp8" else launch.kv_cache_dtype
    if flag is not None and flag not in release.cache_flags:
        raise OptionError(
            f"--kv-cache-dtype {flag} is not an SGLang cache that kvcalib can judge.",
            f"Use fp8, {', '.join(release.cache_flags)}.",
        )
    return flag


def cache_dtype(
    release: Release, flag: str | None, auto_is_fp8: bool, decoder: Decoder
) -> CacheDtype:
    """mem_cache/kv_cache_dtype.py; configs/model_config.py: _get_and_verify_dtype."""
    if explicit := release.cache_flags[flag or "auto"]:
        return explicit
    if auto_is_fp8:
        return CacheDtype.FP8_E4M3
    if decoder.dtype != "float32":
        return CacheDtype(decoder.dtype)
    return CacheDtype.BFLOAT16 if decoder.model_type.startswith("gemma") else CacheDtype.FLOAT16


def check_ranks(checkpoint: Checkpoint, method: str | None, tp: int) -> None:
    decoder, fix = checkpoint.decoder, "Choose another --tp."
    check_heads(decoder, tp)
    # layers/quantization/marlin_utils.py. GPTQ has no other kernel to fall back on.
    if method == "gptq" and (width := decoder.num_heads * decoder.head_dim // tp) % 128:
        reason = f"its GPTQ kernel needs a multiple of 128 inputs, and a rank's o_proj has {width}"
        raise LoadFailure(reason, fix)


def serve_command(
    checkpoint: Checkpoint, flag: str | None, backend: str | None, tp: int, file: str | None
) -> str:
    name = model_argument(checkpoint)
    flags = {
        "--model-path": name,
        "--kv-cache-dtype": flag,
        "--attention-backend": backend,
        "--tp-size": str(tp) if tp > 1 else None,
    }
    words = [word for key, value in flags.items() if value for word in (key, value)]
    command = shlex.join(["sglang", "serve", *words])
    if file is None:
        return command
    if checkpoint.files.revision is None:
        path = shlex.quote(f"{name.rstrip('/')}/{file}")
    else:  # SGLang opens the file as a local path, even for a hub model
        path = f'"$({shlex.join(["hf", "download", name, file])})"'
    return f"{command} --quantization-param-path {path}"
