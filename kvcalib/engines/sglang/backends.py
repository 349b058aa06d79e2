"""Which attention backend SGLang picks on an H100, and whether it reads the cache as written.

Read from layers/attention/. Only fa3 and triton have been observed.
"""

from collections.abc import Iterator, Sequence

from kvcalib.cache_format import CacheDtype
from kvcalib.checkpoint.decoder import Decoder
from kvcalib.engines.launch import minor_of
from kvcalib.engines.startup import LoadFailure
from kvcalib.errors import OptionError
from kvcalib.findings import ROLL_BACK, Code, Finding, Remedy
from kvcalib.scales import LayerScales

from .release import NAME, Backend, Release

_FA4_HEAD_DIMS = (256, 512)  # mem_cache/kv_cache_dtype.py


def parse_backend(release: Release, name: str | None) -> str | None:
    known = {**release.backends, **release.mla_backends}
    if name is not None and name.lower() not in known:
        raise OptionError(
            f"--backend {name} is not an SGLang backend that kvcalib models.",
            f"Use {', '.join(known)}.",
        )
    return name and name.lower()


def select_backend(
    release: Release, decoder: Decoder, asked: str | None, cache: CacheDtype
) -> Backend:
    name = asked or _allowed(release, decoder)[0]
    if name == "fa3" and cache is CacheDtype.FP8_E5M2:
        name = "triton"  # arg_groups/overrides.py: _attention_backend_fa3_fp8_fallback
    own, other = release.backends, release.mla_backends
    if decoder.is_mla:
        own, other = other, own
    return own.get(name) or other[name]  # check_backend refuses one of the other kind


def check_backend(release: Release, decoder: Decoder, backend: Backend, cache: CacheDtype) -> None:
    if reason := _objection(release, decoder, backend, cache):
        fix = _another_backend(release, decoder, backend, cache)
        raise LoadFailure(reason, fix, code=Code.BACKEND_UNSUPPORTED)


def misreadings(
    release: Release,
    decoder: Decoder,
    backend: Backend,
    cache: CacheDtype,
    layers: Sequence[LayerScales],
) -> Iterator[Finding]:
    """Cases in which the cache is read with scales other than those it was written with."""
    for used in layers:
        if used == LayerScales(used.layer):
            continue
        if not cache.is_fp8 and backend.scales_16_bit_cache and not decoder.is_mla:
            fault = f"applies the scales when it reads the {cache} cache, which was written without"
            fix: str = ROLL_BACK
        elif cache.is_fp8 and backend.name == "flashmla" and used.k_scale != (1.0,):
            fault = "writes the cache unscaled and reads it with k_scale"
            fix = _another_backend(release, decoder, backend, cache)
        elif cache.is_fp8 and decoder.is_mla and used.k_scale != used.v_scale:
            fault = "writes the latent with k_scale and reads it as V with a different v_scale"
            fix = Remedy("calibrate", after="That gives MLA one scale for both.")
        else:
            continue
        message = f"SGLang's {backend.name} backend {fault}."
        yield Code.CACHE_MISREAD.finding(message, fix, NAME, used.layer)


def overflow_is_nan(release: Release, version: str, gpu: str | None, cache: CacheDtype) -> bool:
    """mem_cache/memory_pool.py: set_kv_buffer leaves the clamp to torch's cast.

    That clamps e4m3 from torch 2.13 on, and never e5m2 or ROCm's e4m3fnuz. `release` pins torch
    2.15, and an older one may run on any.
    """
    is_older = minor_of(version) < minor_of(release.version)
    return cache.is_fp8 and (is_older or gpu == "mi300x" or cache is CacheDtype.FP8_E5M2)


def _objection(
    release: Release, decoder: Decoder, backend: Backend, cache: CacheDtype
) -> str | None:
    allowed = _allowed(release, decoder)
    if backend.name not in allowed:
        return f"{decoder.architecture} needs one of {', '.join(allowed)}, not {backend.name}"
    on_fa4 = backend.name == "fa4" or (backend.name == "fa3" and decoder.head_dim > 256)
    readable = cache is CacheDtype.FP8_E4M3 and decoder.head_dim in _FA4_HEAD_DIMS
    if on_fa4 and cache.is_fp8 and not readable:
        return f"{backend.name} cannot read an {cache} cache at head_dim {decoder.head_dim}"
    return None


def _another_backend(release: Release, decoder: Decoder, failed: Backend, cache: CacheDtype) -> str:
    for name in _allowed(release, decoder):
        backend = select_backend(release, decoder, name, cache)
        if backend.name != failed.name and not _objection(release, decoder, backend, cache):
            return Remedy("verify", ("--backend", backend.name))
    return "No backend gives this model an fp8 cache: serve it with a 16-bit one."


def _allowed(release: Release, decoder: Decoder) -> tuple[str, ...]:
    listed = (
        names
        for start, names in release.allowed_backends.items()
        if decoder.architecture.startswith(start)
    )
    return next(listed, tuple(release.mla_backends if decoder.is_mla else release.backends))
