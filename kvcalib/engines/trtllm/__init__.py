"""TensorRT-LLM's PyTorch backend, which runs an fp8 cache at scale 1.0.

Read from several undated public revisions, and never run. Cited files are under tensorrt_llm/.
"""

from collections.abc import Iterator

from kvcalib.cache_format import CacheDtype
from kvcalib.checkpoint.contents import Checkpoint
from kvcalib.checkpoint.formats import other_cache_format
from kvcalib.engines.guesses import doubt
from kvcalib.engines.launch import LENGTH_FLAGS, Engine, Launch
from kvcalib.engines.startup import LoadFailure, check_heads
from kvcalib.errors import OptionError
from kvcalib.findings import MEASURE_AT_ONE, Code, Finding
from kvcalib.prediction import Prediction
from kvcalib.scales import LayerScales

from .config import NAME, check_config, check_tensors, declares_fp8

_FLAGS = {None: None, "auto": "auto", "fp8": "fp8", "fp8_e4m3": "fp8"}  # commands/serve.py
# Taken to use the common attention module. No model's own file was read.
_FAMILIES = (
    "Llama",
    "Mistral",
    "Mixtral",
    "Qwen2",
    "Qwen3",
    "Gemma3",
    "Phi3",
    "GptOss",
    "DeepseekV3",
)


def predict(checkpoint: Checkpoint, launch: Launch) -> Prediction:
    _check_launch(checkpoint, launch)
    decoder, flag = checkpoint.decoder, _FLAGS[launch.kv_cache_dtype]
    declared = declares_fp8(checkpoint)
    flag = flag or (None if declared else "fp8")
    fp8 = declared or flag == "fp8"  # _torch/pyexecutor/model_loader.py
    findings = [*_unmodelled(checkpoint), *check_config(checkpoint)]
    findings += [*_check_ranks(checkpoint, launch.tp), *check_tensors(checkpoint)]
    loads = all(finding.code != Code.LOAD_FAILURE for finding in findings)
    if loads and fp8:
        # _torch/modules/attention.py hands scales to the kernel only for an NVFP4 cache.
        message = "TensorRT-LLM runs an fp8 cache at scale 1.0, whatever the checkpoint holds."
        findings.append(Code.SCALES_IGNORED.finding(message, MEASURE_AT_ONE, NAME))
    flags = {
        "--trust_remote_code": launch.trust_remote_code,
        "--kv_cache_dtype": flag,
        "--tp_size": launch.tp > 1 and launch.tp,
        LENGTH_FLAGS[NAME]: launch.max_length,
    }
    return Prediction(
        engine=NAME,
        version=launch.version or "unpinned",
        loads=loads,
        kv_cache_dtype=CacheDtype.FP8_E4M3 if fp8 else CacheDtype(decoder.dtype),
        command=launch.command("trtllm-serve", checkpoint, flags),
        layers=tuple(LayerScales(layer) for layer in decoder.attention if loads),
        backend="TRTLLM",
        basis="source",
        scale_route="ignored",
        reads_q_scale=False,
        # Its kernels were not read, so the worse case is taken.
        fp8_query_in_prefill=fp8,
        fp8_query_in_decode=fp8,
        findings=tuple(findings),
    )


def _check_launch(checkpoint: Checkpoint, launch: Launch) -> None:
    if launch.kv_cache_dtype not in _FLAGS:
        raise OptionError(
            f"--kv-cache-dtype {launch.kv_cache_dtype} is not a TensorRT-LLM cache that kvcalib "
            "can judge.",
            "Use auto or fp8.",
        )
    if launch.kv_cache_dtype == "auto" and (other := other_cache_format(checkpoint)):
        raise OptionError(
            f"With auto, this checkpoint asks for a {other} cache, which kvcalib cannot judge.",
            "Use --kv-cache-dtype fp8.",
        )
    if (launch.backend or "trtllm").lower() != "trtllm":
        raise OptionError(
            f"--backend {launch.backend} is not modelled for TensorRT-LLM.", "Use TRTLLM."
        )


def _unmodelled(checkpoint: Checkpoint) -> Iterator[Finding]:
    message = "No release of TensorRT-LLM is modelled: its source was read, and never run."
    yield doubt(Code.UNMODELLED_VERSION, NAME, message)
    architecture = checkpoint.decoder.architecture
    if not architecture.startswith(_FAMILIES):
        message = f"Whether TensorRT-LLM can serve {architecture or 'this model'} is not modelled."
        yield doubt(Code.UNMODELLED_ARCHITECTURE, NAME, message)


def _check_ranks(checkpoint: Checkpoint, tp: int) -> Iterator[Finding]:
    """_torch/modules/attention.py: __init__."""
    try:
        check_heads(checkpoint.decoder, tp)
    except LoadFailure as failure:
        yield failure.finding(NAME)


ENGINE = Engine(NAME, None, predict)
