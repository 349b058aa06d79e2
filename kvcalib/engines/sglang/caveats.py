"""How scales could reach SGLang for a model, and what there is to say when they cannot."""

from collections.abc import Iterator

from kvcalib.engines.guesses import check_release, doubt
from kvcalib.findings import (
    MEASURE_AT_ONE,
    OTHER_WEIGHTS,
    REPAIR,
    Code,
    Finding,
    kvcalib_command,
)
from kvcalib.prediction import ScaleRoute

from .launch import SCALE_FILE_FLAG
from .quantization import Quantization
from .release import NAME, Backend, Loader, Release, loader_of


def scale_route_of(loader: Loader, quantization: Quantization, has_file: bool) -> ScaleRoute:
    """A layer with scale parameters cannot use the file: torch refuses to set one to a float."""
    if loader.takes_scales and quantization.has_parameters:
        return "tensors"
    if "reads-file" in loader.traits and (
        has_file or quantization.weights_only or not loader.takes_scales
    ):
        return "side-file"
    if not loader.takes_scales:
        return "ignored"
    return "ruled-out" if quantization.weights_only else "tensors"


def unmodelled(release: Release, architecture: str, version: str) -> Iterator[Finding]:
    yield from check_release(NAME, version, release.version)
    if not loader_of(architecture).confirmed:
        message = (
            f"SGLang's loader for {architecture or 'this model'} is not modelled. It may load the "
            "scales, drop them or crash on them; this prediction assumes 1.0."
        )
        yield doubt(Code.UNMODELLED_ARCHITECTURE, NAME, message)


def lost_scales(
    architecture: str,
    scale_route: ScaleRoute,
    quantization: Quantization,
    backend: Backend,
) -> Iterator[Finding]:
    """`scale_route` is the loader's. The backend may still ignore what was loaded."""
    if not backend.applies_scales:
        message = f"SGLang's {backend.name} backend ignores this model's scales, and runs at 1.0."
        yield Code.SCALES_IGNORED.finding(message, MEASURE_AT_ONE, NAME)
    elif scale_route == "ignored" and loader_of(architecture).confirmed:
        message = f"SGLang builds {architecture} without KV scales: any checkpoint runs at 1.0."
        yield Code.SCALES_IGNORED.finding(message, MEASURE_AT_ONE, NAME)
    elif scale_route == "ruled-out":
        message = (
            f"SGLang takes no KV scales for {architecture} with {quantization.method} weights."
        )
        yield Code.SCALES_RULED_OUT.finding(message, OTHER_WEIGHTS, NAME)
    elif scale_route == "tensors" and quantization.refused_scheme:
        message = (
            "SGLang disregards this kv_cache_scheme and every scale with it: it takes only an "
            "object for 8-bit float, static, symmetric, with one scale per tensor."
        )
        yield Code.SCHEME_IGNORED.finding(message, REPAIR, NAME)


def scale_file_left_out(file: str) -> Finding:
    message = f"The launch line does not name {file}, so SGLang runs at 1.0."
    line = f"--kv-cache-dtype fp8_e4m3 {SCALE_FILE_FLAG} CHECKPOINT/{file}"
    fix = f"Add it, as in {kvcalib_command('verify', '--engine sglang --', line)}."
    return Code.SCALE_FILE_UNREAD.finding(message, fix, NAME)
