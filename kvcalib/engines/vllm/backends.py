"""Which attention backend vLLM picks on an H100, and whether it then runs."""

from kvcalib.cache_format import CacheDtype
from kvcalib.checkpoint.contents import Checkpoint
from kvcalib.checkpoint.decoder import text_config
from kvcalib.engines.startup import LoadFailure
from kvcalib.findings import Code

from .release import Backend, Release
from .weights import needs_text_only


def select_backend(
    release: Release,
    checkpoint: Checkpoint,
    asked: Backend | None,
    cache: CacheDtype,
    per_head: bool,
) -> Backend:
    """The backend asked for, or else the first that takes this model and cache."""
    is_mla = checkpoint.decoder.is_mla
    candidates = [asked] if asked else [b for b in release.backends if b.mla == is_mla]
    objections = []
    for backend in candidates:
        if (objection := _objection(checkpoint, backend, cache, per_head)) is None:
            return backend
        objections.append(f"{backend.name} {objection}")
    fix = "Choose another backend." if asked else "Serve with another cache dtype."
    if per_head:
        fix = "Only FLASH_ATTN takes per-head scales; otherwise calibrate per tensor."
    raise LoadFailure("; ".join(objections), fix, code=Code.BACKEND_UNSUPPORTED)


def first_request_fault(
    backend: Backend, cache: CacheDtype, model_dtype: CacheDtype
) -> tuple[str, str] | None:
    """A combination that passes selection and raises once attention runs, with its remedy."""
    if backend.fails_on_e5m2 and cache is CacheDtype.FP8_E5M2:
        # layers/attention/attention.py: forward
        return "asserts that a cache with an fp8 query is e4m3", "Use --kv-cache-dtype fp8."
    if backend.needs_bfloat16 and cache.is_fp8 and model_dtype is CacheDtype.FLOAT16:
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
    size = decoder.head_dim
    if size < backend.min_head_size or (backend.head_sizes and size not in backend.head_sizes):
        return f"does not take heads of size {size}"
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
