"""The way back to a 16-bit cache.

Dropping --kv-cache-dtype is none, where the config selects fp8. Nor is naming 16 bits enough: some
backends then apply the checkpoint's scales to a cache that was written without them.
"""

from contextlib import suppress
from dataclasses import replace
from itertools import product

from kvcalib.checkpoint.contents import Checkpoint
from kvcalib.errors import OptionError
from kvcalib.findings import Code
from kvcalib.options import GPUS
from kvcalib.prediction import Prediction
from kvcalib.serve_command import ServeCommand

from .dialects import DIALECTS
from .judgement import ENGINES
from .launch import Engine, Launch, LaunchLine
from .length import capped
from .sglang.launch import SCALE_FILE_FLAG
from .target import target_gpu
from .vllm.launch import model_dtype_of

_SPARE_BACKENDS = {"vllm": ("FLASH_ATTN", "TRITON_ATTN"), "sglang": ("fa3", "trtllm_mha", "fa4")}
# Errors that only say that scales go unused, which does a 16-bit cache no harm.
_SCALES_UNUSED = {
    *(Code.SCALES_RULED_OUT, Code.ATTENTION_EXCLUDED, Code.SCHEME_IGNORED),
    *(Code.SCALE_FILE_MISSING, Code.SCALE_FILE_UNREAD),
}


def rollback_of(checkpoint: Checkpoint, judged: Prediction, launch: Launch) -> ServeCommand | None:
    """The `judged` command with a 16-bit cache, if the engine's model finds one that is sound."""
    name, settings = judged.engine, DIALECTS[judged.engine].settings
    if name == "sglang" and judged.has_scales and (judged.card or judged.gpu != "h100"):
        return None  # its choice of backend there is not modelled, and may be one that misreads
    rest = (flag for flag in judged.command.flags if flag.name not in (*settings, SCALE_FILE_FLAG))
    launch = replace(
        capped(checkpoint, name, launch),
        version=judged.version,
        gpu=judged.gpu if judged.gpu in GPUS else launch.gpu,
        line=LaunchLine(tuple(rest), (), (), None),
        skip_layers=(),
        observing=False,
    )
    decoder, engine = checkpoint.decoder, ENGINES[name](judged.version)
    dtype = model_dtype_of(decoder, launch).value if name == "vllm" else decoder.dtype
    for backend, cache in product(dict.fromkeys([launch.backend, None]), [dtype, "auto"]):
        with suppress(OptionError):  # this release has no such cache or backend
            flags = replace(launch, kv_cache_dtype=cache, backend=backend)
            back = _predict(checkpoint, engine, with_working_backend(checkpoint, engine, flags))
            if _is_sound(back) and not back.kv_cache_dtype.is_quantised:
                return back.command
    return None


def with_working_backend(checkpoint: Checkpoint, engine: Engine, launch: Launch) -> Launch:
    """Where the engine's own choice would misread 16-bit layers, another backend takes over."""
    if launch.backend:
        return launch
    if all(f.code != Code.CACHE_MISREAD for f in _predict(checkpoint, engine, launch).findings):
        return launch
    others = (replace(launch, backend=name) for name in _SPARE_BACKENDS[engine.name])
    return next((each for each in others if _is_sound(_predict(checkpoint, engine, each))), launch)


def _predict(checkpoint: Checkpoint, engine: Engine, launch: Launch) -> Prediction:
    return engine.predict(checkpoint, replace(launch, gpu=target_gpu(launch.gpu).modelled))


def _is_sound(prediction: Prediction) -> bool:
    errors = {finding.code for finding in prediction.findings if finding.severity == "error"}
    return prediction.loads and errors <= _SCALES_UNUSED
