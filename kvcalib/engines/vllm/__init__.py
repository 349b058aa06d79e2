"""What a vLLM release does with a checkpoint on a GPU. Cited files are in the `vllm` package."""

from collections.abc import Iterator
from functools import partial

from kvcalib.cache_format import CacheDtype
from kvcalib.checkpoint.contents import Checkpoint
from kvcalib.checkpoint.decoder import text_config
from kvcalib.engines.guesses import guess
from kvcalib.engines.launch import Engine, Launch, is_release
from kvcalib.findings import Code
from kvcalib.prediction import Prediction

from .caveats import caveats, scale_route_of
from .launch import checked_launch, serve_command
from .line_doubts import line_doubts
from .loading import is_surveyed, on_rocm
from .release import NAME, Release
from .start import Start
from .surveys import nearest_release
from .weights import building_guesses


def engine(version: str | None) -> Engine:
    release = nearest_release(version)
    return Engine(NAME, release.version, partial(predict, release), parser=release.parser)


def predict(release: Release, checkpoint: Checkpoint, launch: Launch) -> Prediction:
    start = Start(release, checkpoint, checked_launch(release, launch))
    start.run()
    launch, cache, backend = start.launch, start.cache, start.backend
    quantization, architecture = start.quantization, start.architecture
    version = launch.version or release.version
    about_model = _model_guesses(start)
    about_skips = _skip_guesses(start)
    command = serve_command(checkpoint, launch, start.added)
    findings = (
        *release.check_version(version),
        *start.findings,
        *(line_doubts(start, command) if start.layers else ()),
        *caveats(release, checkpoint, quantization, architecture, launch, cache),
        *(guess(Code.UNMODELLED_ARCHITECTURE, NAME, what) for what in about_model),
        *(guess(Code.UNMODELLED_SETTING, NAME, what) for what in about_skips),
        *(() if architecture.backend else start.choice.guesses(backend)),
    )
    in_prefill, in_decode = backend.fp8_query(cache) if backend else (False, False)
    prediction = Prediction(
        engine=NAME,
        version=version,
        loads=bool(start.layers),
        kv_cache_dtype=cache,
        command=command,
        layers=tuple(scales for scales in start.layers if scales.layer not in start.skipped),
        backend=backend.name if backend else "none",
        basis="run" if quantization.tested and is_release(version, release.version) else "source",
        scale_route=scale_route_of(quantization, architecture),
        reads_q_scale=in_prefill or in_decode,
        fp8_query_in_prefill=in_prefill,
        fp8_query_in_decode=in_decode,
        findings=tuple(start.findings) if start.refuses_line else findings,
        refuses_line=start.refuses_line,
        gpu=launch.gpu,
        expands_latent="expands-latent" in architecture.traits,
        skip_layers=tuple(sorted(start.skipped)),
        skip_types=launch.skip_types,
        skipped_by_type=tuple(sorted(start.skipped - set(launch.skip_layers))),
        fp8_layers=tuple(sorted(start.fp8_layers)),
        int4_clips=cache is CacheDtype.INT4_PER_TOKEN_HEAD and not release.at_least(0, 36),
        # Only compressed-tensors keeps the scales of a layer that has no fp8 cache.
        misreads_skipped_layers=bool(
            backend and backend.scales_16_bit_cache and quantization.parameters == "float32"
        ),
    )
    is_rocm = launch.gpu == "mi300x" and cache is CacheDtype.FP8_E4M3
    return on_rocm(release, quantization, prediction) if is_rocm else prediction


def _model_guesses(start: Start) -> Iterator[str]:
    release, checkpoint = start.release, start.checkpoint
    quantization, architecture = start.quantization, start.architecture
    decoder, config = checkpoint.decoder, text_config(checkpoint.config)
    name = decoder.architecture or "this model"
    if architecture.backend:
        yield f"what {name} does with its own backend, which was read and never run"
    elif architecture.modelled:
        if not architecture.read:
            yield from building_guesses(checkpoint, quantization, architecture)
        if not is_surveyed(checkpoint, quantization, architecture):
            yield f"how {name} loads scales under these names, in this format"
    is_odd = not release.is_read and start.packing_failure
    if quantization.method in release.doubts or is_odd:
        yield f"how vLLM {release.version} reads this {quantization.method} config"
    mistral_names = (weight.endswith(".activation_scale") for weight in checkpoint.weights)
    if quantization.method == "fp8" and not name.startswith("Mistral3") and any(mistral_names):
        yield f"that {name} loads fp8 weights under Mistral's names"
    if config.get("global_head_dim") or config.get("per_layer_config"):
        yield "the choice of backend where layers differ in head size"
    elif "own-backend" in architecture.traits:
        yield f"the choice of backend, which {name} makes in its own way"


def _skip_guesses(start: Start) -> Iterator[str]:
    decoder, launch = start.checkpoint.decoder, start.launch
    is_recipe = launch.kv_cache_dtype in start.release.cache_recipes
    if is_recipe and start.cache.is_fp8:
        yield f"that {launch.kv_cache_dtype} is plain fp8 where every layer has a window"
    by_window = is_recipe or "sliding_window" in launch.skip_types
    if by_window and "own-windows" in start.architecture.traits:
        yield f"which layers of {decoder.architecture} have a sliding window"
    skips = launch.skip_layers or launch.skip_types
    if skips and decoder.is_mla:
        yield "what skipping layers of an MLA model does"
    if skips and launch.is_on("--enforce-eager"):
        yield "that skipped layers work with --enforce-eager, which has been seen to crash"
