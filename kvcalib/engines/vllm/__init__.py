"""What a vLLM release does with a checkpoint on an H100. Cited files are in the `vllm` package."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from kvcalib.cache_format import CacheDtype
from kvcalib.checkpoint.contents import Checkpoint
from kvcalib.engines.engine import Engine, Launch, is_release
from kvcalib.engines.fixes import DEFAULT_CACHE
from kvcalib.engines.startup import LoadFailure
from kvcalib.prediction import Prediction
from kvcalib.scales import LayerScales

from . import backends, parameters
from .caveats import caveats, scale_route_of, shadowing_files
from .launch import cache_dtype, check_launch, model_dtype_of, serve_command, skip_types
from .quantization import Quantization, read_quantization
from .release import NAME, Backend, Release
from .routing import route_scales
from .weights import check_buildable, check_vision_tower, check_weights, needs_text_only


def engine(release: Release) -> Engine:
    return Engine(NAME, release.version, partial(predict, release))


def predict(release: Release, checkpoint: Checkpoint, launch: Launch) -> Prediction:
    """Follow vLLM's start-up: config, cache dtype, backend, weights, post-processing."""
    check_launch(release, launch)
    asked = release.backend(launch.backend)
    launch = replace(launch, backend=asked.name if asked else None)
    decoder, version = checkpoint.decoder, launch.version or release.version
    architecture = release.architecture(decoder)
    own_command = launch.kv_cache_dtype is None  # so kvcalib adds the flags that an fp8 cache needs
    added: dict[str, object] = {}
    skipped = set(launch.skip_layers)
    model_dtype = model_dtype_of(decoder, launch)
    cache = cache_dtype(release, launch.kv_cache_dtype or "fp8", False, model_dtype)
    findings = list(release.check_version(version))
    quantization, backend = Quantization(), None
    layers: tuple[LayerScales, ...] = ()
    try:
        quantization = read_quantization(release, checkpoint)
        findings += caveats(checkpoint, quantization, architecture, launch)
        findings += check_weights(checkpoint, quantization, architecture)
        if own_command and not quantization.auto_is_fp8:
            launch = replace(launch, kv_cache_dtype="fp8")
        flag = launch.kv_cache_dtype or "auto"
        cache = cache_dtype(release, flag, quantization.auto_is_fp8, model_dtype)
        check_buildable(checkpoint, quantization, architecture, launch.tp)
        if needs_text_only(checkpoint):
            given = launch.values_of("--language-model-only") is not None
            findings.append(check_vision_tower(own_command or given))
            added["--language-model-only"] = not given
        float16 = model_dtype is CacheDtype.FLOAT16
        needs = backends.Needs(
            checkpoint, cache, quantization.per_head, float16 and not own_command
        )
        backend = backends.select_backend(release, needs, asked)
        if own_command and float16 and backend.needs_bfloat16:
            added["--dtype"] = model_dtype = CacheDtype.BFLOAT16
        findings += backends.check_first_request(backend, needs)
        layers = _load(release, checkpoint, quantization, launch, model_dtype, cache)
        in_16_bits = (s for s in layers if s.layer in skipped or not cache.is_fp8)
        findings += backends.check_16_bit_layers(release, backend, needs, in_16_bits)
    except LoadFailure as failure:
        findings.append(failure.finding(NAME))
    in_prefill = bool(backend and backend.fp8_query_in_prefill and cache.is_fp8)
    in_decode = bool(backend and backend.fp8_query_in_decode and cache.is_fp8)
    guesses = tuple(_guesses(release, checkpoint, quantization, launch, backend))
    return Prediction(
        engine=NAME,
        version=version,
        loads=bool(layers),
        kv_cache_dtype=cache,
        serve_command=serve_command(checkpoint, launch, added),
        layers=tuple(scales for scales in layers if scales.layer not in skipped),
        backend=backend.name if backend else "none",
        basis="run" if architecture.tested and quantization.tested and not guesses else "source",
        scale_route=scale_route_of(quantization, architecture),
        reads_q_scale=in_prefill or in_decode,
        fp8_query_in_prefill=in_prefill,
        fp8_query_in_decode=in_decode,
        findings=tuple(findings),
        guesses=guesses,
        skip_layers=launch.skip_layers,
        skip_types=skip_types(launch),
        # Only compressed-tensors keeps the scales of a layer that has no fp8 cache.
        misreads_skipped_layers=bool(
            backend and backend.scales_16_bit_cache and quantization.parameters == "float32"
        ),
    )


def _load(
    release: Release,
    checkpoint: Checkpoint,
    quantization: Quantization,
    launch: Launch,
    model_dtype: CacheDtype,
    cache: CacheDtype,
) -> tuple[LayerScales, ...]:
    """The scales that each layer holds once it is loaded, skipped layers included."""
    decoder, skipped = checkpoint.decoder, set(launch.skip_layers)
    if cache is CacheDtype.FP8_E5M2 and quantization.refuses_e5m2(decoder):
        raise LoadFailure("it refuses an e5m2 cache for a checkpoint of this format", DEFAULT_CACHE)
    shadowed = shadowing_files(checkpoint)
    routed = {} if shadowed else route_scales(release, checkpoint, quantization)

    def loaded_scales(layer: int) -> LayerScales:
        tensors = routed.get(layer, [])
        if quantization.per_head:
            return parameters.per_head_scales(layer, tensors, quantization, decoder, launch.tp)
        if quantization.parameters == "float32":
            return parameters.per_tensor_scales(layer, tensors)
        own_cache = model_dtype if layer in skipped else cache
        return parameters.model_dtype_scales(layer, tensors, model_dtype, own_cache)

    return tuple(loaded_scales(layer) for layer in decoder.attention)


def _guesses(
    release: Release,
    checkpoint: Checkpoint,
    quantization: Quantization,
    launch: Launch,
    backend: Backend | None,
) -> Iterator[str]:
    decoder = checkpoint.decoder
    if launch.version and not is_release(launch.version, release.version):
        yield f"that vLLM {launch.version} behaves as {release.version}"
    if not release.architecture(decoder).modelled:
        yield f"how vLLM loads {decoder.architecture or 'this model'}"
    if quantization.per_head and not decoder.uniform_heads:
        yield "per-head scales where layers differ in their KV head count"
    if launch.skip_layers and decoder.is_mla:
        yield "skipping layers of an MLA model"
    if launch.skip_layers and launch.values_of("--enforce-eager") is not None:
        yield "that skipped layers work with --enforce-eager, which has been seen to crash"
    yield from backends.backend_guesses(checkpoint, backend)
