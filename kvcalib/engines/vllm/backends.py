"""Which attention backend vLLM picks on a GPU, and whether it then reads the cache rightly."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from kvcalib.cache_format import CacheDtype
from kvcalib.checkpoint.contents import Checkpoint
from kvcalib.checkpoint.decoder import count_in, text_config
from kvcalib.engines.guesses import guess
from kvcalib.engines.startup import LoadFailure
from kvcalib.findings import DEFAULT_CACHE, ROLL_BACK, Code, Finding, Remedy
from kvcalib.scales import LayerScales
from kvcalib.serve_command import ServeCommand

from .release import NAME, Architecture, Backend, Selector
from .source import backend_on

# transformers_utils/model_arch_config_convertor.py: is_mm_prefix_lm.
_ATTEND_WITHIN_IMAGES = (
    "bagel",
    "gemma3",
    "molmo2",
    "molmo3",
    "moondream3",
    "paligemma",
    "shieldgemma2",
)
_USUAL_LATENT = 576  # DeepSeek's kv_lora_rank and qk_rope_head_dim
_FLASH_BACKENDS = ("FLASH_ATTN", "TRITON_FLASH_ATTN")
_FA3_HEAD_SIZE = 256  # above it, FLASH_ATTN turns to FlashAttention 4 (fa_utils.py)
# Flags that a backend may take though not another name of the same cache, or the other way round.
_SPELLED = (("fp8", CacheDtype.FP8_E4M3), ("float16", CacheDtype.FLOAT16))
_LACKS = {
    "per_head": "does not take per-head scales",
    "sinks": "does not take attention sinks",
    "images": "cannot attend within images",
    "window": "has no sliding window",
    "float32": "does not run float32 models",
}
_KINDS = {"full": "models without MLA", "mla": "MLA models", "sparse": "sparse MLA models"}


@dataclass(frozen=True)
class Needs:
    """The question that vLLM's selector is asked."""

    kind: Literal["full", "mla", "sparse"]
    head_size: int
    features: frozenset[str]  # of per_head, sinks, images, window and float32
    cache: CacheDtype = CacheDtype.FP8_E4M3
    float16: bool = False  # the model runs in float16, and kvcalib may add no --dtype
    alibi: bool = False
    bars_fa4: bool = False  # it has a soft cap, or K and V of different sizes
    flash_version: int | None = None  # of FlashAttention, if the launch fixes one
    flag: str | None = None  # as given: some backends take `fp8` and not `fp8_e4m3`


def needs_of(checkpoint: Checkpoint, architecture: Architecture, text_only: bool) -> Needs:
    decoder, config = checkpoint.decoder, text_config(checkpoint.config)
    sinks = (f"{m}.{name}" for m in decoder.attention.values() for name in ("sinks", "sink_bias"))
    has = {
        "sinks": any(name in checkpoint.weights for name in sinks),
        "images": not text_only and _attends_within_images(checkpoint),
        "window": bool(decoder.windowed),
    }
    features = frozenset(name for name, needed in has.items() if needed)
    if not decoder.is_mla:
        alibi = decoder.model_type in ("bloom", "mpt") or config.get("alibi") is True
        is_uneven = any(shape.k_size != shape.v_size for shape in decoder.shapes.values())
        bars_fa4 = is_uneven or bool(config.get("attn_logit_softcapping"))
        return Needs("full", decoder.head_dim, features, alibi=alibi, bars_fa4=bars_fa4)
    latent, turned, plain = (
        count_in(config, key) for key in ("kv_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim")
    )
    if "expands-latent" in architecture.traits:
        return Needs("full", plain + turned, features)
    return Needs("sparse" if config.get("index_topk") else "mla", latent + turned, features)


def flash_version_of(command: ServeCommand) -> int | None:
    """fa_utils.py: get_flash_attn_version. The engine inherits this process's environment."""
    named = str(command.settings_of("--attention-config").get("flash_attn_version"))
    if named.isdecimal():
        return int(named)
    return 3 if os.environ.get("VLLM_BATCH_INVARIANT", "0") != "0" else None


def _attends_within_images(checkpoint: Checkpoint) -> bool:
    config, text = checkpoint.config, text_config(checkpoint.config)
    gemma4 = text is not config and text.get("use_bidirectional_attention") == "vision"
    usual = checkpoint.decoder.model_type in _ATTEND_WITHIN_IMAGES or gemma4
    return bool(config.get("is_mm_prefix_lm", usual))


@dataclass(frozen=True)
class Choice:
    """The selector on one GPU, and what a launch asks of it."""

    gpu: str
    selector: Selector
    needs: Needs
    on_b200: Selector | None = None  # the GPU that takes NVFP4 for the most models
    fa4_head_sizes: Sequence[int] = ()  # at which an H100 reads fp8 with FlashAttention-4

    def select(self, asked: str | None) -> Backend:
        """The backend asked for, or else the first that takes this model and cache."""
        objections = {name: self._objection(name) for name in ([asked] if asked else self._order)}
        if chosen := next((name for name in objections if not objections[name]), None):
            backend = self.backend(chosen)
            if not (fault := self._building_fault(backend)):
                return backend
            objections = {chosen: fault}
        reason = "; ".join(f"{name} {objection}" for name, objection in objections.items())
        raise LoadFailure(reason or "no backend", self._fix(), code=Code.BACKEND_UNSUPPORTED)

    def backend(self, name: str) -> Backend:
        """With the kernel that it runs for this model."""
        backend = backend_on(self.gpu, name)
        if name == "FLASH_ATTN" and self.needs.head_size > _FA3_HEAD_SIZE:
            backend = replace(backend, fp8_query_in_prefill=False, fp8_query_in_decode=False)
        if name in _FLASH_BACKENDS and self.gpu == "h100" and self._flash_version == 4:
            # vllm_flash_attn/cute/interface.py. It rounds Q and the softmax as version 3 does.
            return replace(backend, needs_bfloat16=False)
        return backend

    def check_first_request(self, backend: Backend) -> Iterator[Finding]:
        if fault := self._first_request_fault(backend):
            message = f"vLLM loads, then fails when attention first runs: {backend.name} {fault}."
            yield Code.BACKEND_UNSUPPORTED.finding(message, DEFAULT_CACHE, NAME)

    def check_fp8_layers(self, backend: Backend, asked: str | None) -> Iterator[Finding]:
        """Layers that keep fp8 beside another cache ask the selector for themselves."""
        theirs = replace(self, needs=replace(self.needs, cache=CacheDtype.FP8_E4M3, flag="fp8"))
        chosen = theirs.select(asked)
        yield from theirs.check_first_request(chosen)
        if chosen.name != backend.name:
            what = f"that {chosen.name}, in the layers with an fp8 cache, does as {backend.name}"
            yield guess(Code.UNMODELLED_SETTING, NAME, what)

    def check_16_bit_layers(
        self, backend: Backend, layers: Iterable[LayerScales]
    ) -> Iterator[Finding]:
        """`layers` have a 16-bit cache, which is written without dividing by their scales."""
        if not backend.scales_16_bit_cache:
            return
        others = [other for other in self._working if not other.scales_16_bit_cache]
        fix = Remedy("unskip")
        if not self.needs.cache.is_quantised:
            fix = ROLL_BACK
        elif not self.needs.cache.is_fp8:
            fix = DEFAULT_CACHE
        elif others:
            fix = Remedy("verify", ("--backend", others[0].name))
        message = (
            f"vLLM keeps the scales of a layer whose cache is in 16 bits, and {backend.name} "
            "applies them when it reads that cache, which was written without them."
        )
        for scales in layers:
            if {*scales.k_scale, *scales.v_scale} != {1.0}:
                yield Code.CACHE_MISREAD.finding(message, fix, NAME, scales.layer)

    def guesses(self, backend: Backend | None) -> Iterator[Finding]:
        """What neither the selector's answers nor a run on a GPU covers."""
        needs, model, setting = self.needs, Code.UNMODELLED_ARCHITECTURE, Code.UNMODELLED_SETTING
        if needs.kind != "full" and needs.head_size != _USUAL_LATENT:
            yield guess(model, NAME, "the choice of backend for this kind of MLA")
        elif needs.kind == "full" and (needs.head_size > _FA3_HEAD_SIZE or needs.head_size % 4):
            yield guess(model, NAME, f"what the backends do at head size {needs.head_size}")
        if "float32" in needs.features and needs.cache.is_quantised:
            yield guess(setting, NAME, "that --dtype float32 works with this cache")
        if backend and not backend.served and not backend.own_cache:
            where = "" if self.gpu == "h100" else f" on {self.gpu.upper()}"
            what = f"what {backend.name} does with the scales{where}, which was read and never run"
            yield guess(Code.UNMODELLED_GPU if where else setting, NAME, what)

    @property
    def _flash_version(self) -> int:
        """On an H100, with an fp8 cache."""
        needs = self.needs
        if needs.flash_version != 2 and needs.head_size > _FA3_HEAD_SIZE:
            return 4
        is_native = needs.head_size in self.fa4_head_sizes and not needs.bars_fa4
        return needs.flash_version or (4 if is_native else 3)

    @property
    def _flash_reads_fp8(self) -> bool:
        """fa_utils.py: flash_attn_supports_kv_cache_dtype. The survey fixes no version."""
        if self.gpu == "h100" and self.needs.flash_version == 4:
            return self.needs.head_size in (*self.fa4_head_sizes, 512)
        return self.needs.flash_version != 2

    @property
    def _order(self) -> list[str]:
        images = ["images"] * ("images" in self.needs.features)
        case = [self.needs.kind, *images, *["16-bit"] * (not self.needs.cache.is_quantised)]
        return self.selector.order[" ".join(case)].split()

    @property
    def _working(self) -> list[Backend]:
        taken = (self.backend(name) for name in self._order if not self._objection(name))
        return [
            b for b in taken if not self._building_fault(b) and not self._first_request_fault(b)
        ]

    def _objection(self, name: str) -> str | None:
        needs, takes = self.needs, self.selector.takes
        if name not in takes[needs.kind]:
            # One that vLLM never picks by itself was not asked about, and stays a guess.
            is_known = any(name in others for others in takes.values())
            return f"does not run {_KINDS[needs.kind]}" if is_known else None
        cache = needs.cache if needs.cache.is_quantised else CacheDtype.BFLOAT16
        flag = needs.flag if (needs.flag, needs.cache) in _SPELLED else cache
        rules = [rule for rule in takes[needs.kind][name] if flag in rule[0].split()]
        if not rules:
            return f"cannot read an {cache} cache"
        if name in _FLASH_BACKENDS and needs.cache.is_fp8 and not self._flash_reads_fp8:
            return f"cannot read this model's fp8 cache with FlashAttention {needs.flash_version}"
        sized = [set(rule[1].split()) for rule in rules if _has_size(rule[2], needs.head_size)]
        if not sized:
            return f"does not take heads of size {needs.head_size}"
        lacking = min((sorted(needs.features - features) for features in sized), key=len)
        return f"{_LACKS[lacking[0]]} with this cache" if lacking else None

    def _building_fault(self, backend: Backend) -> str | None:
        """A combination that passes selection, and raises as the layer is built."""
        in_fp8 = self.needs.cache.is_fp8 or self.needs.cache is CacheDtype.FP8_PER_TOKEN_HEAD
        if in_fp8 and backend.lacks_fp8:
            return f"has no fp8 on {self.gpu.upper()}"
        if self.needs.cache.is_fp8 and self.needs.alibi and backend.name == "FLASH_ATTN":
            return "turns to FlashAttention 2 for ALiBi, and that has no fp8"  # fa_utils.py
        return None

    def _first_request_fault(self, backend: Backend) -> str | None:
        """A combination that passes selection, and raises once attention runs."""
        if backend.fails_on_e5m2 and self.needs.cache is CacheDtype.FP8_E5M2:
            return "asserts that a cache with an fp8 query is e4m3"  # layers/attention/attention.py
        if backend.needs_bfloat16 and self.needs.cache.is_fp8 and self.needs.float16:
            # attention.py allocates the output in the model's dtype; _vllm_fa3_C checks it.
            return "gives only bfloat16 output from an fp8 cache, and this model is float16"
        return None

    def _fix(self) -> str:
        needs = self.needs
        features = needs.features - {"float32"}
        usual = replace(
            needs, features=features, cache=CacheDtype.FP8_E4M3, float16=False, flag="fp8"
        )
        if self._working:
            return Remedy("verify", ("--backend", max(self._working, key=lambda b: b.served).name))
        is_nvfp4 = needs.cache is CacheDtype.NVFP4
        if is_nvfp4 and self.on_b200 and Choice("b200", self.on_b200, needs)._working:
            return "A B200 can serve this cache: give `--gpu b200`. Or use fp8."
        if replace(needs, flag="fp8") != usual and replace(self, needs=usual)._working:
            return DEFAULT_CACHE
        if "per_head" in needs.features:
            return Remedy(
                "calibrate", after="That gives one scale per tensor, which more backends take."
            )
        return "No backend gives this model an fp8 cache: serve it with a 16-bit one."


def _has_size(sizes: str, size: int) -> bool:
    """`sizes` is like `8-256/8 512`. Only multiples of 4 were asked, so that step means any."""
    for run in sizes.split():
        first, _, rest = run.partition("-")
        last, _, step = (rest or f"{first}/1").partition("/")
        if size in range(int(first), int(last) + 1, 1 if step == "4" else int(step)):
            return True
    return False
