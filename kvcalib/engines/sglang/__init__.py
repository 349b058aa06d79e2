"""What SGLang 1.0.1 does with a checkpoint on an H100. Cited files are under sglang/srt/."""

from collections.abc import Sequence

from kvcalib.checkpoint import filenames
from kvcalib.checkpoint.contents import Checkpoint, Json
from kvcalib.engines.engine import Engine, Launch
from kvcalib.engines.refusal import LoadFailure
from kvcalib.engines.settings import check_settings
from kvcalib.engines.versions import is_release
from kvcalib.prediction import Prediction
from kvcalib.scales import LayerScales

from . import backends, caveats
from .launch import cache_dtype, cache_flag, check_ranks, serve_command
from .loaders import LOADERS, REQUIRED, SPELLED_OUT, SUFFIXES, UNMODELLED, Loader
from .quantization import Quantization, read_quantization
from .release import MODELLED, NAME
from .scale_file import read_scale_file, scale_files
from .tensors import load_tensors

# What the differential test covers, besides every architecture in LOADERS.
_METHODS_RUN = {None, "compressed-tensors", "fp8", "quark", "awq", "gptq"}
_METHODS_RUN |= {"modelopt_fp8", "modelopt_fp4", "modelopt_mixed"}


def predict(checkpoint: Checkpoint, launch: Launch) -> Prediction:
    """Follow SGLang's start-up: config, model, tensors, scale file, cache dtype, backend."""
    flag, asked = cache_flag(launch), backends.parse_backend(launch.backend)
    decoder, version = checkpoint.decoder, launch.version or MODELLED
    loader = LOADERS.get(decoder.architecture, UNMODELLED)
    file = filenames.SGLANG_SCALES.get(launch.tp)
    findings = list(caveats.unmodelled(decoder.architecture, version))
    quantization, failure = _read(checkpoint, loader)
    scale_route = caveats.scale_route_of(loader, quantization, file in checkpoint.documents)
    auto_is_fp8 = quantization.auto_is_fp8 and loader.follows_config
    if flag is None and (scale_route == "side-file" or not auto_is_fp8):
        flag = "fp8_e4m3"
    cache = cache_dtype(flag, auto_is_fp8, decoder)
    backend = backends.select_backend(decoder, asked, cache)
    layers: tuple[LayerScales, ...] = ()
    try:
        if failure:
            raise failure
        check_ranks(checkpoint, quantization.method, launch.tp)
        _check_config(checkpoint)
        backends.check_backend(decoder, backend, cache)
        layers = load_tensors(checkpoint, loader, quantization.slots and bool(loader.takes))
    except LoadFailure as error:
        findings.append(error.finding(NAME))
    else:
        findings += caveats.misread_weights(checkpoint, quantization)
        findings += caveats.lost_scales(decoder.architecture, scale_route, quantization, backend)
        if not backend.applies_scales:
            layers = tuple(LayerScales(used.layer) for used in layers)
        elif scale_route == "side-file":
            layers, faults = read_scale_file(checkpoint, launch.tp, flag)
            findings += faults
        findings += backends.misreadings(decoder, backend, cache, layers)
    confirmed = (
        is_release(version, MODELLED)
        and decoder.architecture in LOADERS
        and quantization.method in _METHODS_RUN
        and all(scale.suffix in SUFFIXES for scale in checkpoint.scales)
        and asked is None
        and not decoder.is_mla
    )
    passed = file if scale_route == "side-file" and file in checkpoint.documents else None
    return Prediction(
        engine=NAME,
        version=version,
        loads=bool(layers),
        kv_cache_dtype=cache,
        serve_command=serve_command(checkpoint, flag, asked, launch.tp, passed),
        layers=layers,
        backend=backend.name,
        basis="run" if confirmed else "source",
        scale_route=scale_route if backend.applies_scales else "ignored",
        reads_q_scale=False,
        fp8_query_in_prefill=backend.fp8_query_in_prefill and cache.is_fp8,
        fp8_query_in_decode=backend.fp8_query_in_decode and cache.is_fp8,
        findings=tuple(findings),
    )


def side_files(checkpoint: Checkpoint, scales: Sequence[LayerScales]) -> dict[str, Json]:
    """The --quantization-param-path files, where SGLang has no other route."""
    loader = LOADERS.get(checkpoint.decoder.architecture, UNMODELLED)
    if caveats.scale_route_of(loader, _read(checkpoint, loader)[0], has_file=False) != "side-file":
        return {}
    return scale_files(checkpoint.decoder, scales)


def _check_config(checkpoint: Checkpoint) -> None:
    architecture = checkpoint.decoder.architecture
    check_settings(checkpoint, REQUIRED.get(architecture, {}))
    if (key := SPELLED_OUT.get(architecture)) and key not in checkpoint.config:
        reason = f"its class for {architecture} needs {key} in {filenames.CONFIG}"
        raise LoadFailure(reason, "Copy that key from the model's published config.")


def _read(checkpoint: Checkpoint, loader: Loader) -> tuple[Quantization, LoadFailure | None]:
    try:
        return read_quantization(checkpoint, loader.reads_nested_config), None
    except LoadFailure as failure:
        return Quantization(), failure


ENGINE = Engine(NAME, predict, side_files)
