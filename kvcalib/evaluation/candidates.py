"""The launches that `compare` tries: one for each cache, judged as `verify` would judge it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from kvcalib.cache_format import CacheDtype
from kvcalib.checkpoint.contents import Checkpoint
from kvcalib.checkpoint.formats import declares_nvfp4
from kvcalib.engines import Judgement, static_check
from kvcalib.engines.fixes import RECALIBRATE
from kvcalib.engines.judgement import parse_engines
from kvcalib.engines.launch import Launch
from kvcalib.engines.vllm.launch import model_dtype_of
from kvcalib.engines.vllm.release import NAME
from kvcalib.engines.vllm.surveys import nearest_release
from kvcalib.findings import Code, Finding
from kvcalib.prediction import Prediction
from kvcalib.scales import LayerScales

_QUANTISED = ("fp8", "fp8_per_token_head", "int8_per_token_head", "int4_per_token_head", "nvfp4")
# `verify` fails these without measuring. Here the measurement decides.
_MEASURED_INSTEAD = {Code.UNCALIBRATED, Code.SCALES_RULED_OUT}


@dataclass(frozen=True)
class Trying:
    """A launch and what is known of it. Without `is_servable`, no command gives this cache."""

    launch: Launch
    prediction: Prediction
    findings: tuple[Finding, ...]
    is_servable: bool = True

    @staticmethod
    def of(launch: Launch, judgement: Judgement) -> "Trying":
        """Without the findings that only say that the cache is not fp8, or do not bear on it."""
        prediction = judgement.predictions[NAME]
        cache = prediction.kv_cache_dtype
        reads_scales = cache.is_quantised and not cache.scales_itself
        findings = (
            replace(f, severity="warning") if f.code in _MEASURED_INSTEAD else f
            for f in judgement.findings
            if f.code != Code.CACHE_UNQUANTISED
            and (reads_scales or (f.engine and f.code != Code.SCALES_RULED_OUT))
        )
        return Trying(launch, prediction, tuple(findings))

    @property
    def name(self) -> str:
        cache, skipped = self.prediction.kv_cache_dtype, len(self.prediction.skip_layers)
        if not cache.is_quantised:
            return "16 bits"
        name = "fp8" if cache is CacheDtype.FP8_E4M3 else cache.value
        if skipped:
            return f"{name}, {skipped} layer{'s' * (skipped > 1)} skipped"
        if not cache.is_fp8:
            return name
        return f"{name} with its scales" if self.prediction.has_scales else f"{name} at 1.0"

    @property
    def error(self) -> Finding | None:
        """The engine's own comes first."""
        errors = [finding for finding in self.findings if finding.severity == "error"]
        return min(errors, key=lambda finding: finding.engine is None, default=None)

    @property
    def is_plain_fp8(self) -> bool:
        is_e4m3 = self.prediction.kv_cache_dtype is CacheDtype.FP8_E4M3
        return is_e4m3 and self.is_servable and not self.prediction.skip_layers

    def at_one(self) -> "Trying":
        """What the checkpoint's scales are compared with."""
        layers = tuple(LayerScales(scales.layer) for scales in self.prediction.layers)
        return Trying(self.launch, replace(self.prediction, layers=layers), (), is_servable=False)

    def left_out(self, reason: str, fix: str = "") -> Finding:
        is_fp8 = self.prediction.kv_cache_dtype is CacheDtype.FP8_E4M3
        name = "fp8" if is_fp8 and not self.prediction.skip_layers else self.name
        return left_out(name, reason, fix)


def left_out(name: str, reason: str, fix: str = "") -> Finding:
    return Code.CACHE_LEFT_OUT.finding(f"{name} is left out. {reason}", fix, NAME)


def launches(
    checkpoint: Checkpoint, engines: Sequence[str], launch: Launch, caches: Sequence[str]
) -> list[Trying]:
    """One for each of `caches`, or of the usual ones. Skipped layers make one more, of fp8."""
    ((_, version),) = parse_engines(engines)
    is_float16 = model_dtype_of(checkpoint.decoder, launch) is CacheDtype.FLOAT16
    usual = ["float16" if is_float16 else "bfloat16"]
    usual += [name for name in _QUANTISED if name in nearest_release(version).caches]
    whole = replace(launch, skip_layers=())
    wanted = [(name, whole) for name in caches or usual]
    wanted += [("fp8", launch)] * bool(launch.skip_layers)
    found: dict[str, Trying] = {}
    for name, each in wanted:
        # kvcalib's own command for fp8 has whatever other flags that cache needs.
        is_own = name == "fp8" and not launch.line and not declares_nvfp4(checkpoint)
        flagged = replace(each, kv_cache_dtype=None if is_own else name)
        trying = judged(checkpoint, engines, flagged)
        found.setdefault(trying.name, trying)
    return list(found.values())


def judged(checkpoint: Checkpoint, engines: Sequence[str], launch: Launch) -> Trying:
    """FlashInfer misreads a 16-bit cache beside a checkpoint's scales, so another takes over."""
    trying = Trying.of(launch, static_check(checkpoint, engines, launch))
    if launch.backend is None and trying.error and trying.error.code == Code.CACHE_MISREAD:
        others = (replace(launch, backend=name) for name in ("FLASH_ATTN", "TRITON_ATTN"))
        tried = (Trying.of(other, static_check(checkpoint, engines, other)) for other in others)
        return next((other for other in tried if not other.error), trying)
    return trying


def with_scale_one(tried: Sequence[Trying]) -> Iterator[Trying]:
    for trying in tried:
        if trying.is_plain_fp8 and trying.prediction.has_scales:
            yield trying.at_one()
        yield trying


def without_scales(tried: Sequence[Trying]) -> Iterator[Finding]:
    """Why fp8 has only its row at 1.0."""
    for trying in tried:
        if trying.is_plain_fp8 and not trying.prediction.has_scales:
            takes = trying.prediction.scale_route == "tensors"
            reason = "The checkpoint has none." if takes else "vLLM takes none for this model."
            yield left_out("fp8 with scales", reason, RECALIBRATE * takes)
