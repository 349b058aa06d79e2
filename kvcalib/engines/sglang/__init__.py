"""SGLang 1.0.1. Upstream paths in this package are relative to sglang/srt/."""

import shlex

from ...checkpoint.contents import Checkpoint
from ...dtypes import CacheDtype
from ...report.findings import Finding
from ...scales import LayerScales
from ..prediction import Engine, Launch, Prediction

VERSION = "1.0.1"


def predict(checkpoint: Checkpoint, launch: Launch) -> Prediction:
    message = f"SGLang's loader for {checkpoint.decoder.architecture} is not modelled."
    finding = Finding("unmodelled-architecture", "warning", message, "Use --server.", "sglang")
    command = ["sglang", "serve", "--model-path", checkpoint.name, "--kv-cache-dtype", "fp8_e4m3"]
    return Prediction(
        engine="sglang",
        version=launch.version or VERSION,
        loads=True,
        kv_cache_dtype=CacheDtype.FP8_E4M3,
        serve_command=shlex.join(command),
        layers=tuple(LayerScales(layer) for layer in checkpoint.decoder.attention),
        backend="fa3",
        basis="source",
        intake="ignored",
        reads_q_scale=False,
        fp8_query_in_prefill=True,
        fp8_query_in_decode=True,
        findings=(finding,),
    )


ENGINE = Engine("sglang", predict)
