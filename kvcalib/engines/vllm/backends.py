"""Attention backends on an H100: which caches they read, and what they do with Q.

Files are in v1/attention/backends/.
"""

from collections.abc import Callable
from dataclasses import dataclass

from kvcalib.cache_format import CacheDtype
from kvcalib.checkpoint.contents import Checkpoint
from kvcalib.checkpoint.decoder import text_config
from kvcalib.engines.refusal import LoadFailure
from kvcalib.errors import OptionError

from .weights import needs_text_only

_E4M3 = (CacheDtype.FP8_E4M3,)
_BOTH = (CacheDtype.FP8_E4M3, CacheDtype.FP8_E5M2)


@dataclass(frozen=True)
class Backend:
    """`image_prefix`: with an fp8 cache, it can attend both ways within an image's tokens."""

    name: str
    fp8: tuple[CacheDtype, ...]
    fp8_query_in_prefill: bool = False
    fp8_query_in_decode: bool = False
    takes_head_dim: Callable[[int], bool] = lambda _: True
    per_head: bool = False
    image_prefix: bool = False
    mla: bool = False


FLASH_ATTN = Backend(  # flash_attn.py, fa_utils.py
    "FLASH_ATTN", _E4M3, True, True, lambda d: d % 8 == 0 and (d <= 256 or d == 512), per_head=True
)
FLASHINFER = Backend(  # flashinfer.py: get_q_data_type
    "FLASHINFER", _BOTH, True, False, lambda d: d in (64, 128, 256, 512), image_prefix=True
)
TRITON_ATTN = Backend(  # triton_attn.py
    "TRITON_ATTN", _BOTH, True, True, lambda d: d >= 32, image_prefix=True
)
FLASHMLA = Backend("FLASHMLA", _E4M3, False, True, mla=True)  # mla/flashmla.py

# In the order of platforms/cuda.py: _get_backend_priorities.
BACKENDS = {
    backend.name: backend
    for backend in (
        FLASH_ATTN,
        FLASHINFER,
        TRITON_ATTN,
        Backend("FLEX_ATTENTION", ()),  # flex_attention.py
        Backend("FLASH_ATTN_MLA", (), mla=True),  # mla/flashattn_mla.py
        FLASHMLA,
        Backend("TRITON_MLA", _E4M3, mla=True),  # mla/triton_mla.py
    )
}


def parse_backend(name: str | None) -> Backend | None:
    if name is None:
        return None
    if (backend := BACKENDS.get(name.upper().replace("-", "_"))) is None:
        raise OptionError(
            f"{name!r} is not a vLLM backend that kvcalib models.", f"Use {', '.join(BACKENDS)}."
        )
    return backend


def select_backend(
    checkpoint: Checkpoint, asked: Backend | None, cache: CacheDtype, per_head: bool
) -> Backend:
    """The backend asked for, or else the first that takes this model and cache."""
    is_mla = checkpoint.decoder.is_mla
    candidates = [asked] if asked else [b for b in BACKENDS.values() if b.mla == is_mla]
    objections = []
    for backend in candidates:
        if (objection := _objection(checkpoint, backend, cache, per_head)) is None:
            return backend
        objections.append(f"{backend.name} {objection}")
    fix = "Choose another backend." if asked else "Serve with another cache dtype."
    if per_head:
        fix = "Only FLASH_ATTN takes per-head scales; otherwise calibrate per tensor."
    raise LoadFailure("; ".join(objections), fix, code="backend-unsupported")


def first_request_fault(
    backend: Backend, cache: CacheDtype, model_dtype: CacheDtype
) -> tuple[str, str] | None:
    """A combination that passes selection and raises once attention runs, with its remedy."""
    if backend is TRITON_ATTN and cache is CacheDtype.FP8_E5M2:
        # layers/attention/attention.py: forward
        return "asserts that a cache with an fp8 query is e4m3", "Use --kv-cache-dtype fp8."
    if backend is FLASH_ATTN and cache.is_fp8 and model_dtype is CacheDtype.FLOAT16:
        # attention.py allocates the output in the model's dtype; _vllm_fa3_C checks it.
        fault = "gives only bfloat16 output from an fp8 cache, and this model is float16"
        return fault, "Serve with --dtype bfloat16, or with --attention-backend TRITON_ATTN."
    return None


def _objection(
    checkpoint: Checkpoint, backend: Backend, cache: CacheDtype, per_head: bool
) -> str | None:
    decoder = checkpoint.decoder
    if backend.mla != decoder.is_mla:
        return "is for MLA models only" if backend.mla else "does not run MLA models"
    if cache.is_fp8 and cache not in backend.fp8:
        return f"cannot read an {cache} cache"
    if per_head and not backend.per_head:
        return "does not take per-head scales"
    if not backend.takes_head_dim(decoder.head_dim):
        return f"does not take heads of size {decoder.head_dim}"
    if cache.is_fp8 and not backend.image_prefix and _has_image_prefix(checkpoint):
        return "cannot attend within images over an fp8 cache"
    return None


def _has_image_prefix(checkpoint: Checkpoint) -> bool:
    """transformers_utils/model_arch_config_convertor.py: is_mm_prefix_lm."""
    if needs_text_only(checkpoint):
        return False
    config = checkpoint.config
    text = text_config(config)
    families = ("bagel", "gemma3", "molmo2", "moondream3", "paligemma", "shieldgemma2")
    gemma4 = text is not config and text.get("use_bidirectional_attention") == "vision"
    return bool(config.get("is_mm_prefix_lm", checkpoint.decoder.model_type in families or gemma4))
