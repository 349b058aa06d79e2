"""SGLang's attention backends on an H100, and what each does with scales and with Q.

Read from layers/attention/; none of this can run on a CPU. No backend has a Q scale, so one that
rounds Q to fp8 does so at 1.0.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from kvcalib.cache_format import CacheDtype
from kvcalib.checkpoint.decoder import Decoder
from kvcalib.engines.refusal import LoadFailure
from kvcalib.errors import OptionError
from kvcalib.findings import Code, Finding
from kvcalib.scales import LayerScales

from .release import NAME


@dataclass(frozen=True)
class Backend:
    """`unguarded`: it multiplies by the scales on reading even a 16-bit cache, which was written
    without dividing (mem_cache/memory_pool.py: set_kv_buffer)."""

    name: str
    fp8_query_in_prefill: bool = False
    fp8_query_in_decode: bool = False
    applies_scales: bool = True
    unguarded: bool = False


def _by_name(*backends: Backend) -> dict[str, Backend]:
    return {backend.name: backend for backend in backends}


# triton_backend.py rounds Q against a cached prefix and in grouped decode: the worse case is taken.
_TRITON = Backend("triton", True, True, unguarded=True)
_TORCH = [Backend(name, applies_scales=False) for name in ("torch_native", "flex_attention")]
_MHA = _by_name(
    Backend("fa3", True, True),  # flashattention_backend.py: prepare_paged_mha_query
    Backend("fa4"),
    Backend("flashinfer", unguarded=True),
    Backend("trtllm_mha", fp8_query_in_prefill=True),
    _TRITON,
    *_TORCH,
)
_MLA = _by_name(
    Backend("fa3", applies_scales=False),
    Backend("flashinfer", applies_scales=False),
    Backend("flashmla", fp8_query_in_decode=True),
    _TRITON,
    *_TORCH,
)
# arg_groups/model_hook.py and model_overrides/, by the start of the architecture's name.
# The first is the default.
_ALLOWED = {
    "GptOss": ("fa3", "triton", "trtllm_mha", "fa4"),
    "Llama4": ("fa3", "triton", "trtllm_mha"),
    "Gemma4": ("triton", "fa3", "trtllm_mha", "fa4"),
    "Olmo2": ("fa3", *(name for name in _MHA if name not in ("fa3", "flashinfer"))),
}
_FA4_HEAD_DIMS = (256, 512)  # mem_cache/kv_cache_dtype.py
_ANOTHER = "Choose another --backend."


def parse_backend(name: str | None) -> str | None:
    if name is not None and name.lower() not in _MHA | _MLA:
        raise OptionError(
            f"--backend {name} is not an SGLang backend that kvcalib models.",
            f"Use {', '.join(_MHA | _MLA)}.",
        )
    return name and name.lower()


def select_backend(decoder: Decoder, asked: str | None, cache: CacheDtype) -> Backend:
    name = asked or _allowed(decoder)[0]
    if name == "fa3" and cache is CacheDtype.FP8_E5M2:
        name = "triton"  # arg_groups/overrides.py: _attention_backend_fa3_fp8_fallback
    return (_MHA | _MLA if decoder.is_mla else _MLA | _MHA)[name]


def check_backend(decoder: Decoder, backend: Backend, cache: CacheDtype) -> None:
    if backend.name not in _allowed(decoder):
        reason = f"{decoder.architecture} needs one of {', '.join(_allowed(decoder))}"
        raise LoadFailure(f"{reason}, not {backend.name}", _ANOTHER, code="backend-unsupported")
    on_fa4 = backend.name == "fa4" or (backend.name == "fa3" and decoder.head_dim > 256)
    readable = cache is CacheDtype.FP8_E4M3 and decoder.head_dim in _FA4_HEAD_DIMS
    if on_fa4 and cache.is_fp8 and not readable:
        reason = f"{backend.name} cannot read an {cache} cache at head_dim {decoder.head_dim}"
        raise LoadFailure(reason, _ANOTHER, code="backend-unsupported")


def misreadings(
    decoder: Decoder, backend: Backend, cache: CacheDtype, layers: Sequence[LayerScales]
) -> Iterator[Finding]:
    """Cases in which the cache is read with scales other than those it was written with."""
    for used in layers:
        if used == LayerScales(used.layer):
            continue
        if not cache.is_fp8 and backend.unguarded and not decoder.is_mla:
            fault = f"applies the scales when it reads the {cache} cache, which was written without"
            fix = "Serve with --kv-cache-dtype fp8_e4m3."
        elif cache.is_fp8 and backend.name == "flashmla" and used.k_scale != (1.0,):
            fault, fix = "writes the cache unscaled and reads it with k_scale", _ANOTHER
        elif cache.is_fp8 and decoder.is_mla and used.k_scale != used.v_scale:
            fault = "writes the latent with k_scale and reads it as V with a different v_scale"
            fix = "Run `kvcalib calibrate`, which gives MLA one scale."
        else:
            continue
        message = f"SGLang's {backend.name} backend {fault}."
        yield Code.CACHE_MISREAD.finding(message, fix, NAME, used.layer)


def _allowed(decoder: Decoder) -> tuple[str, ...]:
    listed = (names for start, names in _ALLOWED.items() if decoder.architecture.startswith(start))
    return next(listed, tuple(_MLA if decoder.is_mla else _MHA))
