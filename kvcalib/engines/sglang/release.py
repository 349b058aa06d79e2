"""What distinguishes one SGLang release from another: tables, which the prediction follows."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Flag, auto

from kvcalib.cache_format import CacheDtype
from kvcalib.engines.startup import Settings

NAME = "sglang"


class Name(Flag):
    """The ways of naming a scale under an attention module. `SUFFIXES` spells each."""

    MODULE = auto()
    PROJECTION = auto()
    CHILD = auto()
    FUSED = auto()
    SINGLE = auto()
    OUTPUT = auto()
    MQA = auto()
    QUERY = auto()
    QUERY_OUTPUT = auto()
    PROB = auto()
    OTHER = auto()


NONE, ALL = Name(0), ~Name(0)
_PAIRS = {
    Name.MODULE: "{0}_scale",
    Name.PROJECTION: "{0}_proj.{0}_scale",
    Name.CHILD: "attn.{0}_scale",
    Name.FUSED: "qkv_proj.{0}_scale",
    Name.OUTPUT: "{0}_proj.output_scale",
    Name.MQA: "attn_mqa.{0}_scale",
}
SUFFIXES = {form.format(kind): name for name, form in _PAIRS.items() for kind in "kv"} | {
    "kv_scale": Name.SINGLE,
    "q_scale": Name.QUERY,
    "attn.q_scale": Name.QUERY,
    "q_proj.output_scale": Name.QUERY_OUTPUT,
    "prob_output_scale": Name.PROB,
}


@dataclass(frozen=True)
class Loader:
    """What a model class's own `load_weights` does with each name. It drops any not listed here."""

    loads: Name = NONE  # none, if the class builds attention without the quantisation config
    fatal: Name = NONE  # it raises on these
    fatal_without_parameters: Name = NONE  # and on these, if attention has no scale parameters
    forgives_one: bool = False  # a fatal name is dropped if its value is 1.0
    reads_file: bool = False  # it has `load_kv_cache_scales`, for --quantization-param-path
    follows_config: bool = True  # it keeps the `quant_config` that `--kv-cache-dtype auto` reads
    reads_nested_config: bool = True  # a quantization_config under `text_config` counts
    known: Name = ALL  # the names that the above holds for: only some, if its source was not read


@dataclass(frozen=True)
class Backend:
    """An attention backend. None has a Q scale, so one that rounds Q to fp8 does so at 1.0."""

    name: str
    fp8_query_in_prefill: bool = False
    fp8_query_in_decode: bool = False
    applies_scales: bool = True
    # It multiplies by the scales even when it reads a 16-bit cache, which was written without
    # dividing by them (mem_cache/memory_pool.py: set_kv_buffer).
    scales_16_bit_cache: bool = False


@dataclass(frozen=True)
class Release:
    version: str
    loaders: Mapping[str, Loader]  # by architecture, as are the next two
    required_settings: Mapping[str, Settings]
    required_keys: Mapping[str, str]
    backends: Mapping[str, Backend]  # the default first
    mla_backends: Mapping[str, Backend]
    allowed_backends: Mapping[str, tuple[str, ...]]  # by the start of an architecture's name
    cache_flags: Mapping[str, CacheDtype | None]  # None leaves the choice to the checkpoint
    methods_without_scales: frozenset[str]
    tested_methods: frozenset[str]  # those that the differential test covers
