"""What a server says of itself, and where that differs from the launch that was judged."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from kvcalib.cache_format import CacheDtype
from kvcalib.engines.judgement import predict_all
from kvcalib.engines.launch import is_release
from kvcalib.errors import ServerError
from kvcalib.evaluation.inputs import CheckInput
from kvcalib.findings import Code, Finding
from kvcalib.options import CheckOptions
from kvcalib.prediction import Prediction
from kvcalib.results import ServerInfo

from .client import Server, connect

_OTHER_NAMES = {"fp8": CacheDtype.FP8_E4M3, "bf16": CacheDtype.BFLOAT16}
_CACHE_METRIC = re.compile(r"^vllm:cache_config_info\{(.*)\}", re.MULTILINE)
_LABEL = re.compile(r'(\w{1,64})="([^"]*)"')


def with_published_length(given: CheckInput) -> CheckInput:
    """Unless the user gave a length, a server that is capped sets it."""
    published = given.ranks.from_leader(_ask_length, given.options)
    if not published or (given.served_length and given.served_length <= published):
        return given
    if asked := given.launch.fixed_length:
        raise ServerError(
            f"The server takes {published:,} tokens, and the launch to judge allows {asked:,}.",
            f"Give no length, or start the server with a limit of {asked} tokens.",
        )
    return replace(given, launch=replace(given.launch, max_length=published))


def _ask_length(options: CheckOptions) -> int | None:
    assert options.server
    with connect(options.server) as server:
        return _length(server, options.served_model or server.only_model())


def server_info(server: Server, model: str) -> ServerInfo:
    return replace(_engine_info(server, model), max_length=_length(server, model))


def is_sglangs_own(server: Server, model: str) -> bool:
    """Whether /generate, which takes no name, would answer with this model and no other."""
    bases = [(e.get("id"), e.get("owned_by")) for e in _models(server) if not e.get("parent")]
    return bases == [(model, "sglang")]


def _length(server: Server, model: str) -> int | None:
    lengths = (_count(e.get("max_model_len")) for e in _models(server) if e.get("id") == model)
    return next(lengths, None)


def _models(server: Server) -> list[dict[str, Any]]:
    listed = _object(server.published("v1/models")).get("data")
    return [e for e in listed if isinstance(e, dict)] if isinstance(listed, list) else []


def _engine_info(server: Server, model: str) -> ServerInfo:
    metric = _CACHE_METRIC.search(server.published("metrics"))
    if (version := _word(_object(server.published("version")).get("version"))) or metric:
        labels = dict(_LABEL.findall(metric[1])) if metric else {}
        dtype, tokens = _word(labels.get("cache_dtype")), _count(labels.get("kv_cache_size_tokens"))
        blocks, size = _count(labels.get("num_gpu_blocks")), _count(labels.get("block_size"))
        tokens = tokens or (blocks and size and blocks * size)
        return ServerInfo(server.url, model, version, dtype, tokens, "vllm" if metric else None)
    info = _object(server.published("server_info"))
    version, dtype = _word(info.get("version")), _word(info.get("kv_cache_dtype"))
    tokens = _count(info.get("max_total_num_tokens"))
    return ServerInfo(server.url, model, version, dtype, tokens, "sglang" if tokens else None)


def differences(
    given: CheckInput, info: ServerInfo, judged: Sequence[Prediction]
) -> Iterator[Finding]:
    """What a server leaves unsaid is no difference."""
    same_engine = [each for each in judged if info.engine in (None, each.engine)]
    release = info.version and info.version.partition("+")[0]  # less a build's suffix, as +cu129
    same_release = [
        each
        for each in same_engine
        if not release or release == each.version or is_release(release, each.version)
    ]
    launch = (same_release or same_engine or judged)[0]
    if not same_release:
        running = list(filter(None, (info.engine or launch.engine, release)))
        yield Code.SERVER_DIFFERS.finding(
            f"The server runs {' '.join(running)}, not the {launch.engine} {launch.version} that "
            "was judged.",
            f"Judge what it runs, with `--engine {'=='.join(running)}`.",
            severity="doubt",
        )
    if (cache := _cache_of(given, info, launch)) and cache is not launch.kv_cache_dtype:
        other = " Or give its own launch line after `--`." if cache.is_quantised else ""
        yield Code.SERVER_DIFFERS.finding(
            f"The server's cache is {cache}, and {launch.kv_cache_dtype} was judged.",
            f"Start it with `{launch.serve_command}`.{other}",
        )


def _cache_of(given: CheckInput, info: ServerInfo, judged: Prediction) -> CacheDtype | None:
    """`auto` is the cache that the checkpoint's config selects, if any, or else 16 bits."""
    if (name := info.cache_dtype) and name != "auto":
        return _OTHER_NAMES.get(name) or CacheDtype(name)
    if not name or info.engine != judged.engine:
        return None
    launch, release = replace(given.launch, kv_cache_dtype=name), f"{info.engine}=={judged.version}"
    (on_auto,) = predict_all(given.checkpoint, [release], launch).predictions.values()
    return on_auto.kv_cache_dtype


def _object(text: str) -> dict[str, Any]:
    try:
        document = json.loads(text)
    except (ValueError, RecursionError):
        return {}
    return document if isinstance(document, dict) else {}


def _word(value: object) -> str | None:
    return value if isinstance(value, str) and re.fullmatch(r"[\w.+-]{1,64}", value) else None


def _count(value: object) -> int | None:
    return int(str(value)) if re.fullmatch(r"[0-9]{1,15}", str(value)) else None
