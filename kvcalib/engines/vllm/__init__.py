"""What a vLLM release does with a checkpoint on an H100. Cited files are in the `vllm` package."""

from dataclasses import replace
from functools import partial

from kvcalib.cache_format import CacheDtype
from kvcalib.checkpoint.contents import Checkpoint
from kvcalib.engines.engine import Engine, Launch, is_release
from kvcalib.engines.startup import LoadFailure
from kvcalib.findings import Code
from kvcalib.prediction import Prediction
from kvcalib.scales import LayerScales

from . import backends, parameters
from .caveats import caveats, scale_route_of, shadowing_files
from .launch import auto_model_dtype, cache_dtype, check_launch, serve_command
from .quantization import Quantization, read_quantization
from .release import NAME, Release
from .routing import route_scales
from .weights import check_buildable, check_vision_tower, check_weights, needs_text_only


def engine(release: Release) -> Engine:
    return Engine(NAME, release.version, partial(predict, release))


def predict(release: Release, checkpoint: Checkpoint, launch: Launch) -> Prediction:
    """Follow vLLM's start-up: config, cache dtype, backend, weights, post-processing."""
    check_launch(release, launch)
    asked = release.backend(launch.backend)
    launch = replace(launch, backend=asked.name if asked else None)
    architecture = release.architecture(checkpoint.decoder)
    own_command = launch.kv_cache_dtype is None
    version = launch.version or release.version
    findings = list(release.check_version(version))
    quantization, backend, layers = Quantization(), None, None
    model_dtype = auto_dtype = auto_model_dtype(checkpoint.decoder)
    flags, text_only = launch, needs_text_only(checkpoint)
    cache = cache_dtype(release, launch.kv_cache_dtype or "fp8", False, model_dtype)
    try:
        quantization = read_quantization(release, checkpoint)
        findings += caveats(checkpoint, quantization, architecture, launch.tp)
        findings += check_weights(checkpoint, quantization, architecture)
        if launch.kv_cache_dtype is not None:
            cache = cache_dtype(
                release, launch.kv_cache_dtype, quantization.auto_is_fp8, model_dtype
            )
        elif not quantization.auto_is_fp8:
            flags = replace(launch, kv_cache_dtype="fp8")
        check_buildable(checkpoint, quantization, architecture, launch.tp)
        findings += [check_vision_tower(launch)] if text_only else []
        backend = backends.select_backend(release, checkpoint, asked, cache, quantization.per_head)
        if own_command and backend.needs_bfloat16:
            model_dtype = CacheDtype.BFLOAT16  # see first_request_fault
        layers = _load(release, checkpoint, quantization, model_dtype, cache, launch.tp)
    except LoadFailure as failure:
        findings.append(failure.finding(NAME))
    if backend and (fault := backends.first_request_fault(backend, cache, model_dtype)):
        message = f"vLLM loads, then fails when attention first runs: {backend.name} {fault[0]}."
        findings.append(Code.BACKEND_UNSUPPORTED.finding(message, fault[1], NAME))
    in_prefill = bool(backend and backend.fp8_query_in_prefill and cache.is_fp8)
    in_decode = bool(backend and backend.fp8_query_in_decode and cache.is_fp8)
    confirmed = (
        architecture.modelled
        and is_release(version, release.version)
        and (not backend or backend.served)
    )
    dtype_flag = None if model_dtype is auto_dtype else model_dtype
    return Prediction(
        engine=NAME,
        version=version,
        loads=layers is not None,
        kv_cache_dtype=cache,
        serve_command=serve_command(checkpoint, flags, dtype_flag, text_only and own_command),
        layers=layers or (),
        backend=backend.name if backend else "none",
        basis="run" if confirmed else "source",
        scale_route=scale_route_of(quantization, architecture),
        reads_q_scale=in_prefill or in_decode,
        fp8_query_in_prefill=in_prefill,
        fp8_query_in_decode=in_decode,
        findings=tuple(findings),
    )


def _load(
    release: Release,
    checkpoint: Checkpoint,
    quantization: Quantization,
    model_dtype: CacheDtype,
    cache: CacheDtype,
    tp: int,
) -> tuple[LayerScales, ...]:
    decoder = checkpoint.decoder
    if cache is CacheDtype.FP8_E5M2 and quantization.refuses_e5m2(decoder):
        raise LoadFailure(
            "it refuses an e5m2 cache for a checkpoint of this format", "Use --kv-cache-dtype fp8."
        )
    shadowed = shadowing_files(checkpoint)
    routed = {} if shadowed else route_scales(release, checkpoint, quantization)

    def loaded_scales(layer: int) -> LayerScales:
        tensors = routed.get(layer, [])
        if quantization.per_head:
            return parameters.per_head_scales(layer, tensors, quantization, decoder, tp)
        if quantization.parameters == "float32":
            return parameters.per_tensor_scales(layer, tensors)
        return parameters.model_dtype_scales(layer, tensors, model_dtype, cache)

    return tuple(loaded_scales(layer) for layer in decoder.attention)
