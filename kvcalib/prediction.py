"""What an engine will do with a checkpoint."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from kvcalib.cache_format import CacheDtype
from kvcalib.findings import Finding
from kvcalib.scales import KINDS, LayerScales
from kvcalib.serve_command import ServeCommand

# How scales could reach this engine, given the architecture and weight format at hand:
#   tensors    from the checkpoint, under the right names and config
#   side-file  only from a file named on the command line
#   ignored    not at all, for this architecture or backend: it runs at 1.0
#   ruled-out  not at all, because of the weight format
ScaleRoute = Literal["tensors", "side-file", "ignored", "ruled-out"]
# Where a verdict's engine release or GPU comes from: the user, this machine, or neither.
Origin = Literal["named", "detected", "assumed"]


@dataclass(frozen=True)
class LayerCache:
    """What one layer keeps of a token, over all ranks. A `window` bounds how many it keeps."""

    bytes_per_token: int
    window: int | None = None


@dataclass(frozen=True)
class Capacity:
    """The cache of a sequence of `length` tokens, divided by that length.

    The length matters only to layers with a window. Where it is not known, they count in full.
    If `observed`, the sizes are those that the engine allocated.
    """

    bytes_per_token: int
    bytes_per_token_16bit: int
    length: int | None
    layers: tuple[LayerCache, ...]
    observed: bool = False

    @staticmethod
    def of(
        layers: Sequence[LayerCache], in_16_bits: Sequence[LayerCache], length: int | None
    ) -> "Capacity | None":
        def per_token(caches: Sequence[LayerCache], tokens: int) -> int:
            total = sum(c.bytes_per_token * min(c.window or tokens, tokens) for c in caches)
            return -(-total // tokens)

        ours, theirs = (per_token(caches, length or 1) for caches in (layers, in_16_bits))
        return Capacity(ours, theirs, length, tuple(layers)) if ours and theirs else None

    @property
    def gain(self) -> float:
        """How many times as many tokens fit in the same memory as with 16 bits."""
        return self.bytes_per_token_16bit / self.bytes_per_token

    @property
    def has_windows(self) -> bool:
        return any(layer.window for layer in self.layers)


@dataclass(frozen=True)
class Prediction:
    """What `command` does.

    `layers` holds the scales in use after the engine's renaming, fallbacks and reductions, by KV
    head across all ranks. It leaves out `skip_layers`, whose caches stay in 16 bits, and is empty
    if the checkpoint does not load. `findings` are those particular to the engine; `static_check`
    adds the ones that all engines share.

    `basis` is "run" if nothing is guessed, and cases of this kind are tested against the engine's
    own code. Even then no engine ran for this verdict: only `observed` says that.
    """

    engine: str
    version: str
    loads: bool
    kv_cache_dtype: CacheDtype
    command: ServeCommand
    layers: tuple[LayerScales, ...]
    backend: str
    basis: Literal["run", "source"]
    scale_route: ScaleRoute
    reads_q_scale: bool
    fp8_query_in_prefill: bool
    fp8_query_in_decode: bool
    findings: tuple[Finding, ...] = ()
    gpu: str = "h100"
    observed: bool = False
    refuses_line: bool = False  # it stops at its flags, so nothing more is guessed
    skip_layers: tuple[int, ...] = ()
    draft_layers: tuple[LayerScales, ...] = ()  # if `observed`: what a draft's fp8 layers hold
    misreads_skipped_layers: bool = False  # it would apply the scales to a 16-bit cache
    skip_types: tuple[str, ...] = ()  # such as sliding_window, which the command gives by name
    skipped_by_type: tuple[int, ...] = ()  # those of `skip_layers` that it need not number
    fp8_layers: tuple[int, ...] = ()  # in e4m3 beside another format, as under nvfp4_swa_fp8
    int4_clips: bool = False  # its int4 cache clips a token whose rotated values share a sign
    overflow_is_nan: bool = False  # its cast to fp8 may not clamp, so no value may clip
    fnuz: bool = False  # fp8 is ROCm's e4m3fnuz, whose values are half of e4m3's
    expands_latent: bool = False  # it caches an MLA model's expanded K and V
    capacity: Capacity | None = field(default=None, compare=False)  # it follows from the rest
    rollback: ServeCommand | None = field(default=None, compare=False)  # with a 16-bit cache
    version_origin: Origin = field(default="assumed", compare=False)
    gpu_origin: Origin = field(default="assumed", compare=False)
    card: str | None = None  # the GPU that was detected, if `gpu` only stands in for it

    @property
    def cache_name(self) -> str:
        """The dtype or, where layers differ, vLLM's name for the mix."""
        return self.kv_cache_dtype.value + "_swa_fp8" * bool(self.fp8_layers)

    def cache_of(self, layer: int) -> CacheDtype:
        """For one of `layers`."""
        return CacheDtype.FP8_E4M3 if layer in self.fp8_layers else self.kv_cache_dtype

    @property
    def guesses(self) -> tuple[str, ...]:
        """Each thing that is assumed rather than modelled or observed."""
        return tuple(finding.message for finding in self.findings if finding.severity == "doubt")

    @property
    def serve_command(self) -> str:
        """The command as it is shown, with no secret in it."""
        return self.command.shell()

    @property
    def rollback_command(self) -> str | None:
        """What serves this checkpoint soundly with a 16-bit cache on that GPU, if anything does."""
        return self.rollback.shell() if self.rollback else None

    @property
    def as_e4m3(self) -> "Prediction":
        """A launch that rounds alike, in the encoding that kvcalib's kernels have."""
        if not self.fnuz:
            return self
        return replace(self, layers=tuple(layer.times(0.5) for layer in self.layers), fnuz=False)

    @property
    def has_scales(self) -> bool:
        """Whether any scale that takes effect is other than 1.0."""
        values = {value for layer in self.layers for kind in KINDS for value in layer.of(kind)}
        return bool(values - {1.0}) and not self.kv_cache_dtype.scales_itself
