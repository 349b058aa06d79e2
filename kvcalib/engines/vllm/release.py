"""What distinguishes one vLLM release from another: plain tables, which the prediction follows."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal

from kvcalib.cache_format import CacheDtype
from kvcalib.checkpoint.decoder import Decoder
from kvcalib.engines.engine import check_release
from kvcalib.engines.startup import Settings
from kvcalib.errors import OptionError
from kvcalib.findings import Code, Finding

NAME = "vllm"


@dataclass(frozen=True)
class Architecture:
    """A model class. `loader` says what it does with a scale that matches no parameter:

    lenient  drops it if it has the usual name and there is a quantisation config; else raises
    strict   raises
    skips    drops it, unless its name includes that of a projection
    drops    drops every Q, K and V scale, since none ever matches a parameter
    """

    loader: Literal["lenient", "strict", "skips", "drops"] = "lenient"
    prefixes: tuple[str, ...] = ()  # names of the decoder's layer list that it treats as equal
    hybrid: bool = False  # some layers have no attention
    skips_draft: bool = False  # it ignores the tensors of MTP layers
    modelled: bool = True
    tested: bool = True  # the differential test has cases of it
    requires: Settings = field(default_factory=dict)
    unnamed_embedding: bool = False  # it builds the embedding under the name "" (llama.py)


@dataclass(frozen=True)
class Rename:
    """A rule that turns a scale's name on disk, less its attention module, into a parameter's."""

    pattern: str
    parameter: str
    modules: tuple[str, ...] = ()  # only under attention modules of these names, if any are given
    methods: tuple[str, ...] = ()  # only with these quantisation methods, if any are given


@dataclass(frozen=True)
class Backend:
    """An attention backend, and what it does with an fp8 cache."""

    name: str
    fp8: tuple[CacheDtype, ...]
    fp8_query_in_prefill: bool = False
    fp8_query_in_decode: bool = False
    head_sizes: tuple[int, ...] = ()  # empty: any from `min_head_size` up
    min_head_size: int = 0
    fp8_head_sizes: tuple[int, ...] = ()  # if an fp8 cache narrows the choice
    sinks: bool = True  # it takes gpt-oss's attention sinks
    per_head: bool = False  # it takes a scale for each head
    image_prefix: bool = False  # it can attend both ways among an image's tokens
    mla: bool = False
    needs_bfloat16: bool = False  # a float16 model raises at its first request
    fails_on_e5m2: bool = False  # it accepts e5m2, then raises at the first request
    scales_16_bit_cache: bool = False  # it applies a layer's scales even to an unquantised cache
    served: bool = False  # it was run on a GPU, and not only read


@dataclass(frozen=True)
class Release:
    version: str
    architectures: Mapping[str, Architecture]
    renames: tuple[Rename, ...]
    backends: tuple[Backend, ...]  # in the order in which vLLM tries them
    cache_flags: Mapping[str, CacheDtype | None]  # None leaves the choice to the checkpoint
    methods_without_scales: frozenset[str]
    known_faults: Mapping[str, str]  # other versions, and how each misreads a sound checkpoint

    def architecture(self, decoder: Decoder) -> Architecture:
        """An unlisted class is taken to load as most do or, with MLA, as DeepSeek's does."""
        loader: Literal["drops", "lenient"] = "drops" if decoder.is_mla else "lenient"
        guess = Architecture(loader, hybrid=True, skips_draft=True, modelled=False)
        return self.architectures.get(decoder.architecture, guess)

    def backend(self, name: str | None) -> Backend | None:
        """The backend that --backend names, if it is given."""
        if name is None:
            return None
        known = {backend.name: backend for backend in self.backends}
        if (backend := known.get(name.upper().replace("-", "_"))) is None:
            raise OptionError(
                f"{name!r} is not a vLLM backend that kvcalib models.", f"Use {', '.join(known)}."
            )
        return backend

    def check_version(self, version: str) -> Iterator[Finding]:
        """What to say when this release stands in for `version`."""
        number = re.match(r"v?(\d+\.\d+\.\d+)", version)
        if number and (fault := self.known_faults.get(number[1])):
            message = f"vLLM {version} has a known fault: {fault}."
            yield Code.KNOWN_ENGINE_FAULT.finding(message, f"Use vLLM {self.version}.", NAME)
        else:
            yield from check_release(NAME, version, self.version)
