"""Which attention backend vLLM picks on an H100, and whether it then reads the cache rightly."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from kvcalib.cache_format import CacheDtype
from kvcalib.checkpoint.contents import Checkpoint
from kvcalib.checkpoint.decoder import text_config
from kvcalib.engines.fixes import DEFAULT_CACHE, RECALIBRATE, verify_with
from kvcalib.engines.startup import LoadFailure
from kvcalib.findings import Code, Finding
from kvcalib.scales import LayerScales

from .release import NAME, Backend, Release
from .weights import needs_text_only

_SERVED_LATENT = (512, 64)  # DeepSeek's kv_lora_rank and qk_rope_head_dim
_FA3_HEAD_SIZE = 256  # above it, FLASH_ATTN turns to FlashAttention 4 (fa_utils.py)


@dataclass(frozen=True)
class Needs:
    """What a launch asks of its backend."""

    checkpoint: Checkpoint
    cache: CacheDtype
    per_head: bool
    float16: bool  # the model runs in float16, and kvcalib may add no --dtype


def select_backend(release: Release, needs: Needs, asked: Backend | None) -> Backend:
    """The backend asked for, or else the first that takes this model and cache."""
    is_mla = needs.checkpoint.decoder.is_mla
    candidates = [asked] if asked else [b for b in release.backends if b.mla == is_mla]
    objections = []
    for backend in candidates:
        if (objection := _objection(backend, needs)) is None:
            return backend
        objections.append(f"{backend.name} {objection}")
    if others := _working(release, needs):
        fix = verify_with("--backend", others[0].name)
    elif _working(release, replace(needs, cache=CacheDtype.FP8_E4M3, float16=False)) and (
        needs.cache is CacheDtype.FP8_E5M2 or needs.float16
    ):
        fix = DEFAULT_CACHE
    elif needs.per_head:
        fix = f"{RECALIBRATE} That gives one scale per tensor, which more backends take."
    else:
        fix = "No backend gives this model an fp8 cache: serve it with a 16-bit one."
    raise LoadFailure("; ".join(objections), fix, code=Code.BACKEND_UNSUPPORTED)


def check_first_request(backend: Backend, needs: Needs) -> Iterator[Finding]:
    if fault := _first_request_fault(backend, needs):
        message = f"vLLM loads, then fails when attention first runs: {backend.name} {fault}."
        yield Code.BACKEND_UNSUPPORTED.finding(message, DEFAULT_CACHE, NAME)


def check_16_bit_layers(
    release: Release, backend: Backend, needs: Needs, layers: Iterable[LayerScales]
) -> Iterator[Finding]:
    """`layers` have a 16-bit cache, which is written without dividing by their scales."""
    if not backend.scales_16_bit_cache:
        return
    others = [other for other in _working(release, needs) if not other.scales_16_bit_cache]
    fix = "Run `kvcalib verify` without --skip-layer."
    if not needs.cache.is_fp8:
        fix = DEFAULT_CACHE
    elif others:
        fix = verify_with("--backend", others[0].name)
    message = (
        f"vLLM keeps the scales of a layer whose cache is in 16 bits, and {backend.name} applies "
        "them when it reads that cache, which was written without them."
    )
    for scales in layers:
        if {*scales.k_scale, *scales.v_scale} != {1.0}:
            yield Code.CACHE_MISREAD.finding(message, fix, NAME, scales.layer)


def backend_guesses(checkpoint: Checkpoint, backend: Backend | None) -> Iterator[str]:
    """What neither the test against vLLM's selector nor a run on a GPU covers."""
    decoder, config = checkpoint.decoder, text_config(checkpoint.config)
    latent = (config.get("kv_lora_rank"), config.get("qk_rope_head_dim"))
    if decoder.is_mla and (latent != _SERVED_LATENT or config.get("index_topk")):
        yield "the choice of backend for this kind of MLA"
    elif _has_image_prefix(checkpoint):
        yield "the choice of backend for a model that attends within images"
    elif config.get("global_head_dim") or config.get("per_layer_config"):
        yield "the choice of backend where layers differ in head size"
    elif backend and not backend.mla and decoder.head_dim > _FA3_HEAD_SIZE:
        yield f"what {backend.name} does at head size {decoder.head_dim}"
    if backend and not backend.served:
        yield f"what {backend.name} does with the scales"


def _working(release: Release, needs: Needs) -> list[Backend]:
    return [
        backend
        for backend in release.backends
        if not _objection(backend, needs) and not _first_request_fault(backend, needs)
    ]


def _first_request_fault(backend: Backend, needs: Needs) -> str | None:
    """A combination that passes selection, and raises once attention runs."""
    if backend.fails_on_e5m2 and needs.cache is CacheDtype.FP8_E5M2:
        return "asserts that a cache with an fp8 query is e4m3"  # layers/attention/attention.py
    if backend.needs_bfloat16 and needs.cache.is_fp8 and needs.float16:
        # attention.py allocates the output in the model's dtype; _vllm_fa3_C checks it.
        return "gives only bfloat16 output from an fp8 cache, and this model is float16"
    return None


def _objection(backend: Backend, needs: Needs) -> str | None:
    decoder, cache = needs.checkpoint.decoder, needs.cache
    if backend.mla != decoder.is_mla:
        return "is for MLA models only" if backend.mla else "does not run MLA models"
    if cache.is_fp8 and cache not in backend.fp8:
        return f"cannot read an {cache} cache"
    if needs.per_head and not backend.per_head:
        return "does not take per-head scales"
    size = decoder.head_dim
    sizes = (cache.is_fp8 and backend.fp8_head_sizes) or backend.head_sizes
    if size < backend.min_head_size or (sizes and size not in sizes):
        return f"does not take heads of size {size}"
    if decoder.model_type == "gpt_oss" and not backend.sinks:
        return "does not take attention sinks"
    if cache.is_fp8 and not backend.image_prefix and _has_image_prefix(needs.checkpoint):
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
