"""What an SGLang release does with a checkpoint on an H100. Cited files are under sglang/srt/."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from kvcalib.checkpoint import filenames
from kvcalib.checkpoint.contents import Checkpoint, Json
from kvcalib.checkpoint.decoder import Decoder
from kvcalib.checkpoint.names import as_k
from kvcalib.engines.guesses import guess
from kvcalib.engines.launch import Engine, Launch
from kvcalib.engines.startup import LoadFailure, check_settings
from kvcalib.findings import Code, Finding
from kvcalib.prediction import Prediction
from kvcalib.scales import LayerScales

from . import backends, caveats
from .launch import (
    SCALE_FILE_FLAG,
    cache_dtype,
    cache_flag,
    check_ranks,
    names_other_file,
    serve_command,
)
from .line import line_doubts, line_failure
from .quantization import Quantization, read_quantization
from .release import NAME, OTHER_NAME, Backend, Release, loader_of, parser
from .scale_file import read_scale_file, scale_files
from .tensors import load_tensors
from .weights import check_kernels, misread_weights


def engine(release: Release) -> Engine:
    files = partial(side_files, release)
    return Engine(NAME, release.version, partial(predict, release), files, parser())


def predict(release: Release, checkpoint: Checkpoint, launch: Launch) -> Prediction:
    """Follow SGLang's start-up: config, model, tensors, scale file, cache dtype, backend."""
    flag, asked = cache_flag(release, launch), backends.parse_backend(release, launch.backend)
    decoder, version = checkpoint.decoder, launch.version or release.version
    loader = loader_of(decoder.architecture)
    file = filenames.SGLANG_SCALES.get(launch.tp)
    findings = list(caveats.unmodelled(release, decoder.architecture, version))
    quantization, failure = _read(release, checkpoint)
    scale_route = caveats.scale_route_of(loader, quantization, file in checkpoint.documents)
    passed = file if scale_route == "side-file" and file in checkpoint.documents else None
    auto_is_fp8 = quantization.auto_is_fp8 and "needs-flag" not in loader.traits
    if flag is None and (scale_route == "side-file" or not auto_is_fp8):
        flag = "fp8_e4m3"
    cache = cache_dtype(release, flag, auto_is_fp8, decoder)
    backend = backends.select_backend(release, decoder, asked, cache)
    layers: tuple[LayerScales, ...] = ()
    refusal = line_failure(release, checkpoint, launch)
    try:
        if failure := refusal or failure:
            raise failure
        check_ranks(decoder, quantization.method, launch.tp)
        check_kernels(checkpoint, quantization, launch.gpu)
        _check_config(release, checkpoint)
        backends.check_backend(release, decoder, backend, cache)
        layers = load_tensors(
            checkpoint, loader, quantization.has_parameters and loader.takes_scales
        )
    except LoadFailure as error:
        findings.append(error.finding(NAME))
    else:
        findings += misread_weights(checkpoint, quantization, loader)
        findings += caveats.lost_scales(decoder.architecture, scale_route, quantization, backend)
        if not backend.applies_scales:
            layers = tuple(LayerScales(used.layer) for used in layers)
        elif passed and launch.line and launch.values_of(SCALE_FILE_FLAG) is None:
            layers = tuple(LayerScales(used.layer) for used in layers)
            findings.append(caveats.scale_file_left_out(passed))
        elif scale_route == "side-file":
            layers, faults = read_scale_file(checkpoint, launch.tp, flag)
            findings += faults
        findings += backends.misreadings(release, decoder, backend, cache, layers)
    findings += _backend_guesses(release, decoder, backend)
    findings += line_doubts(checkpoint, launch, quantization.method, backend)
    tried = loader.scales.keys() - {OTHER_NAME}
    is_surveyed = all(as_k(scale.suffix) in tried for scale in checkpoint.scales)
    is_plain = is_surveyed and quantization.method in (None, "compressed-tensors")
    if loader.confirmed and not (is_plain or decoder.architecture in release.tested_architectures):
        what = f"how {decoder.architecture} loads scales under these names, in this format"
        findings.append(guess(Code.UNMODELLED_ARCHITECTURE, NAME, what))
    if names_other_file(checkpoint, launch, passed):
        what = f"what the file after {SCALE_FILE_FLAG} holds"
        instead = "Name the scale file in the checkpoint's own folder, if it has one."
        findings.append(guess(Code.UNMODELLED_FLAG, NAME, what, instead))
    tested = is_surveyed and quantization.method in (None, *release.tested_methods)
    return Prediction(
        engine=NAME,
        version=version,
        loads=bool(layers),
        kv_cache_dtype=cache,
        command=serve_command(
            checkpoint, replace(launch, kv_cache_dtype=flag, backend=asked), passed
        ),
        layers=layers,
        backend=backend.name,
        basis="run" if tested else "source",
        scale_route=scale_route if backend.applies_scales else "ignored",
        reads_q_scale=False,
        fp8_query_in_prefill=backend.fp8_query_in_prefill and cache.is_fp8,
        fp8_query_in_decode=backend.fp8_query_in_decode and cache.is_fp8,
        overflow_is_nan=backends.overflow_is_nan(release, version, launch.gpu, cache),
        findings=(refusal.finding(NAME),) if refusal else tuple(findings),
        refuses_line=bool(refusal),
    )


def side_files(
    release: Release, checkpoint: Checkpoint, scales: Sequence[LayerScales]
) -> dict[str, Json]:
    """The --quantization-param-path files, where SGLang has no other route."""
    loader = loader_of(checkpoint.decoder.architecture)
    if caveats.scale_route_of(loader, _read(release, checkpoint)[0], has_file=False) != "side-file":
        return {}
    return scale_files(checkpoint.decoder, scales)


def _backend_guesses(release: Release, decoder: Decoder, backend: Backend) -> Iterator[Finding]:
    """The differential test ends at the loader. Only the usual default is known from there."""
    if decoder.is_mla or backend.name != next(iter(release.backends)):
        what = f"what {backend.name} does with {'MLA' if decoder.is_mla else 'the'} scales"
        yield guess(Code.UNMODELLED_SETTING, NAME, what)


def _check_config(release: Release, checkpoint: Checkpoint) -> None:
    architecture = checkpoint.decoder.architecture
    check_settings(checkpoint, release.required_settings.get(architecture, {}))
    if (key := release.required_keys.get(architecture)) and key not in checkpoint.config:
        reason = f"its class for {architecture} needs {key} in {filenames.CONFIG}"
        raise LoadFailure(reason, "Copy that key from the model's published config.")


def _read(release: Release, checkpoint: Checkpoint) -> tuple[Quantization, LoadFailure | None]:
    try:
        return read_quantization(release, checkpoint), None
    except LoadFailure as failure:
        return Quantization(), failure
