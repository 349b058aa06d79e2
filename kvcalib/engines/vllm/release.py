"""What distinguishes one vLLM release from another: plain tables, which the prediction follows."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from kvcalib.cache_format import CacheDtype
from kvcalib.checkpoint.names import as_k
from kvcalib.engines.guesses import check_release
from kvcalib.engines.startup import Settings
from kvcalib.findings import Code, Finding

from .parser import VllmParser

NAME = "vllm"

Outcome = Literal["holds", "drops", "stops"]
# What the survey saw of a class, beyond its scales:
#   hybrid          some layers have no attention
#   expands-latent  it caches an MLA model's expanded K and V
#   flat-tower      it cannot load a vision tower under the names that transformers now saves
#   needs-flag      it does not follow the config's kv_cache_scheme
#   plain-modelopt  it raises on a ModelOpt config that quantises no weight
#   own-backend     it picks its backend in a way that the config does not tell
#   own-windows     the same for its layers' sliding windows
Trait = Literal[
    "hybrid",
    "expands-latent",
    "flat-tower",
    "needs-flag",
    "plain-modelopt",
    "own-backend",
    "own-windows",
]

_V1_WITHOUT_FP8 = (
    "its V1 engine accepts an fp8 cache that its attention backend cannot read, and answers "
    "with noise, raising nothing"
)
# Versions that misread a sound checkpoint, and how.
_KNOWN_FAULTS = {"0.7.1": _V1_WITHOUT_FP8, "0.7.2": _V1_WITHOUT_FP8}


@dataclass(frozen=True)
class Architecture:
    """A model class. `outcomes` is what its real loader did with each name, in each format.

    For any other name, `loader` says what it does with a scale that matches no parameter:

    lenient  drops it if it has the usual name and there is a quantisation config; else raises
    strict   raises
    skips    drops it, unless its name includes that of a projection
    drops    drops every Q, K and V scale, since none ever matches a parameter
    """

    loader: Literal["lenient", "strict", "skips", "drops"] = "lenient"
    prefixes: tuple[str, ...] = ()  # names of the decoder's layer list that it treats as equal
    skips_draft: bool = False  # it ignores the tensors of MTP layers
    requires: Settings = field(default_factory=dict)
    unnamed_embedding: bool = False  # it builds the embedding under the name "" (llama.py)
    read: bool = True  # the fields above come from its source, and are not the usual ones
    confirmed: bool = False  # the survey's predictions for it all equalled the loader's results
    outcomes: Mapping[str, Mapping[str, Outcome]] = field(default_factory=dict)
    traits: frozenset[Trait] = frozenset()
    activation: str = "silu"  # the one that it was surveyed with
    backend: "Backend | None" = None  # one of its own, which it takes without asking the selector

    @property
    def modelled(self) -> bool:
        return self.read or self.confirmed

    def outcome(self, method: str | None, suffix: str) -> Outcome | None:
        """V's scale fares as K's."""
        return self.outcomes.get(method or "", {}).get(as_k(suffix))

    def takes_scales(self, method: str | None) -> bool:
        """Unquantised weights would get compressed-tensors."""
        seen = self.outcomes.get(method or "compressed-tensors")
        return "holds" in seen.values() if seen else self.loader != "drops"


@dataclass(frozen=True)
class Rename:
    """A rule that turns a scale's name on disk, less its attention module, into a parameter's."""

    pattern: str
    parameter: str
    modules: tuple[str, ...] = ()  # only under attention modules of these names, if any are given
    methods: tuple[str, ...] = ()  # only with these quantisation methods, if any are given


@dataclass(frozen=True)
class Backend:
    """What an attention backend does with an fp8 cache, once it is chosen."""

    name: str
    fp8_query_in_prefill: bool = False
    fp8_query_in_decode: bool = False
    own_cache: str | None = None  # the format that it turns any quantised cache into
    lacks_fp8: bool = False  # it is chosen for an fp8 cache, then raises as it is built
    needs_bfloat16: bool = False  # a float16 model raises at its first request
    fails_on_e5m2: bool = False  # it accepts e5m2, then raises at the first request
    scales_16_bit_cache: bool = False  # it applies a layer's scales even to an unquantised cache
    served: bool = False  # it was run on this GPU, and not only read

    def fp8_query(self, cache: CacheDtype) -> tuple[bool, bool]:
        """In prefill, and in decode. With NVFP4, one kernel serves both (flashinfer.py)."""
        if cache.is_fp8:
            return self.fp8_query_in_prefill, self.fp8_query_in_decode
        in_both = cache is CacheDtype.NVFP4 and self.fp8_query_in_decode
        return in_both, in_both


@dataclass(frozen=True)
class Selector:
    """The answers of vLLM's selector on one GPU, in the form that survey/backends.py describes."""

    order: Mapping[str, str]
    takes: Mapping[str, Mapping[str, Sequence[Sequence[str]]]]


@dataclass(frozen=True)
class Release:
    """`doubts` has the formats whose configs this release reads otherwise than kvcalib does."""

    version: str
    architectures: Mapping[str, Architecture]
    transformers_backend: Mapping[str, Architecture]
    selectors: Mapping[str, Selector]
    parser: VllmParser
    backends: Sequence[str]
    caches: Sequence[str]
    doubles_on_rocm: Sequence[str]  # the formats whose scales it adapts to e4m3fnuz
    doubts: Sequence[str]
    is_read: bool  # its source was read, and not only surveyed

    def check_version(self, version: str) -> Iterator[Finding]:
        """What to say when this release stands in for `version`."""
        number = re.match(r"v?(\d+\.\d+\.\d+)", version)
        if number and (fault := _KNOWN_FAULTS.get(number[1])):
            message = f"vLLM {version} has a known fault: {fault}."
            yield Code.KNOWN_ENGINE_FAULT.finding(message, f"Use vLLM {self.version}.", NAME)
        else:
            yield from check_release(NAME, version, self.version)
