"""TensorRT-LLM's PyTorch backend, which runs an fp8 cache at scale 1.0."""

import shlex

from ..checkpoint.contents import Checkpoint
from ..dtypes import CacheDtype
from ..report.findings import Finding
from ..scales import LayerScales
from .prediction import Engine, Launch, Prediction


def predict(checkpoint: Checkpoint, launch: Launch) -> Prediction:
    message = "TensorRT-LLM runs an fp8 cache at scale 1.0, whatever the checkpoint holds."
    finding = Finding("scales-ignored", "warning", message, "See the measured check.", "trtllm")
    return Prediction(
        engine="trtllm",
        version=launch.version or "unpinned",
        loads=True,
        kv_cache_dtype=CacheDtype.FP8_E4M3,
        serve_command=shlex.join(["trtllm-serve", checkpoint.name, "--kv_cache_dtype", "fp8"]),
        layers=tuple(LayerScales(layer) for layer in checkpoint.decoder.attention),
        backend="TRTLLM",
        basis="source",
        intake="ignored",
        reads_q_scale=False,
        fp8_query_in_prefill=True,
        fp8_query_in_decode=True,
        findings=(finding,),
    )


ENGINE = Engine("trtllm", predict)
