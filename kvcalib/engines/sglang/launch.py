"""SGLang's flags: the cache dtype that they resolve to, and the command that spells them."""

from os.path import realpath

from kvcalib.cache_format import CacheDtype
from kvcalib.checkpoint.contents import Checkpoint
from kvcalib.checkpoint.decoder import Decoder
from kvcalib.engines.launch import LENGTH_FLAGS, Launch, hub_commit
from kvcalib.engines.startup import LoadFailure, check_heads, fewer_ranks
from kvcalib.errors import OptionError
from kvcalib.findings import OTHER_WEIGHTS, Remedy
from kvcalib.serve_command import Expansion, ServeCommand, quote

from .release import NAME, Release

SCALE_FILE_FLAG = "--quantization-param-path"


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


def check_ranks(decoder: Decoder, method: str | None, tp: int) -> None:
    check_heads(decoder, tp)
    # layers/quantization/marlin_utils.py. GPTQ has no other kernel to fall back on.
    inputs = decoder.num_heads * decoder.head_dim
    if method == "gptq" and (width := inputs // tp) % 128:
        reason = f"its GPTQ kernel needs a multiple of 128 inputs, and a rank's o_proj has {width}"
        fitting = [count for count in fewer_ranks(decoder, tp) if inputs // count % 128 == 0]
        raise LoadFailure(
            reason, Remedy("verify", ("--tp", fitting[0])) if fitting else OTHER_WEIGHTS
        )


def names_other_file(checkpoint: Checkpoint, launch: Launch, scale_file: str | None) -> bool:
    """Whether the launch line gives a scale file that is not known to be the one judged."""
    given = launch.values_of(SCALE_FILE_FLAG)
    judged = [realpath(f"{checkpoint.name}/{scale_file}")] if scale_file else None
    paths = [realpath(word if isinstance(word, str) else word.text) for word in given or ()]
    return given is not None and paths != judged


def serve_command(checkpoint: Checkpoint, launch: Launch, scale_file: str | None) -> ServeCommand:
    flags = {
        "--trust-remote-code": launch.trust_remote_code,
        "--kv-cache-dtype": launch.kv_cache_dtype,
        "--attention-backend": launch.backend,
        "--tp-size": launch.tp > 1 and launch.tp,
        LENGTH_FLAGS[NAME]: launch.max_length,
    }
    command = launch.command("sglang serve --model-path", checkpoint, flags)
    if scale_file is None or launch.line:
        return command
    if commit := hub_commit(checkpoint):
        return command.with_flags({SCALE_FILE_FLAG: _downloaded(command.model, scale_file, commit)})
    return command.with_flags({SCALE_FILE_FLAG: f"{command.model.rstrip('/')}/{scale_file}"})


def _downloaded(repository: str, file: str, commit: str) -> Expansion:
    """SGLang opens the file as a local path, even for a hub model, and runs at 1.0 if it cannot.

    So a failed download must leave a word that its argument parser rejects.
    """
    from huggingface_hub import try_to_load_from_cache

    failed, cached = "--download-failed", try_to_load_from_cache(repository, file, revision=commit)
    words = ("hf", "download", repository, file, "--revision", commit, "--quiet")
    shown = f'"$({" ".join(map(quote, words))} || echo {failed})"'
    return Expansion(cached if isinstance(cached, str) else failed, shown)
