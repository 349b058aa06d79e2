"""What distinguishes one vLLM release from another: plain tables, which the prediction follows."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Literal

from kvcalib.cache_format import CacheDtype
from kvcalib.engines.guesses import check_release
from kvcalib.engines.launch import minor_of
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


class Setup(StrEnum):
    """A config that gives attention no scale parameters. Any other is known by its method."""

    NO_CONFIG = "no-config"
    WEIGHTS_ONLY = "weights-only"
    EXCLUDED = "quark-excluded"


class Place(StrEnum):
    """A scale that is not under a known name of an attention module. The survey tries one each."""

    OTHER_NAME = "<name>"
    OTHER_MODULE = "<module>"
    OTHER_LAYER = "<layer>"
    OTHER_PREFIX = "<prefix>"


@dataclass(frozen=True)
class Architecture:
    """A model class. `outcomes` is what its real loader did with each name, under each config.

    Under a config that it was not given, it is taken to do as the class in `borrowed` did.
    """

    prefixes: tuple[str, ...] = ()  # names of the decoder's layer list that it treats as equal
    skips_draft: bool = False  # it ignores the tensors of MTP layers
    requires: Settings = field(default_factory=dict)
    unnamed_embedding: bool = False  # it builds the embedding under the name "" (llama.py)
    read: bool = True  # the fields above come from its source, and are not the usual ones
    confirmed: bool = False  # the survey's predictions for it all equalled the loader's results
    outcomes: Mapping[str, Mapping[str, Outcome]] = field(default_factory=dict)
    borrowed: Mapping[str, Mapping[str, Outcome]] = field(default_factory=dict)
    traits: frozenset[Trait] = frozenset()
    activation: str = "silu"  # the one that it was surveyed with
    backend: "Backend | None" = None  # one of its own, which it takes without asking the selector

    @property
    def modelled(self) -> bool:
        return self.read or self.confirmed

    def outcome(self, setup: str, name: str) -> Outcome:
        seen = self._under(setup)
        return seen.get(name) or seen.get(Place.OTHER_NAME, "stops")

    def takes_scales(self, method: str | None) -> bool:
        """Unquantised weights would get compressed-tensors."""
        return "holds" in (self._under(method or "") or self._under("compressed-tensors")).values()

    def _under(self, setup: str) -> Mapping[str, Outcome]:
        return self.outcomes.get(setup) or self.borrowed.get(setup, {})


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
    cache_recipes: Mapping[str, Sequence[str]]  # for layers without a window, and with one
    flash_attention_4: Sequence[int]  # the head sizes at which an H100 reads fp8 with it
    doubles_on_rocm: Sequence[str]  # the formats whose scales it adapts to e4m3fnuz
    doubts: Sequence[str]
    is_read: bool  # its source was read, and not only surveyed

    def at_least(self, major: int, minor: int) -> bool:
        return minor_of(self.version) >= (major, minor)

    def check_version(self, version: str) -> Iterator[Finding]:
        """What to say when this release stands in for `version`."""
        number = re.match(r"v?(\d+\.\d+\.\d+)", version)
        if number and (fault := _KNOWN_FAULTS.get(number[1])):
            message = f"vLLM {version} has a known fault: {fault}."
            yield Code.KNOWN_ENGINE_FAULT.finding(message, f"Use vLLM {self.version}.", NAME)
        else:
            yield from check_release(NAME, version, self.version)
