"""What a server says of itself, and where that differs from the launch that was judged."""

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from kvcalib.prediction import Prediction
from kvcalib.results import ServerInfo

from .client import Server

_CACHE_METRIC = re.compile(r"^vllm:cache_config_info\{(.*)\}", re.MULTILINE)
_LABEL = re.compile(r'(\w{1,64})="([^"]*)"')


def server_info(server: Server, model: str) -> ServerInfo:
    listed = _object(server.published("v1/models")).get("data")
    entries = [e for e in listed if isinstance(e, dict)] if isinstance(listed, list) else []
    lengths = (_count(entry.get("max_model_len")) for entry in entries if entry.get("id") == model)
    return replace(_engine_info(server, model), max_length=next(lengths, None))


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


def caveats(info: ServerInfo, judged: Mapping[str, Prediction]) -> list[str]:
    """Sentences on what sound answers from this server leave open."""
    if info.cache_dtype is None:
        notes = ["That does not show that its cache is fp8."]
    elif info.cache_dtype == "auto":
        notes = ["It publishes its cache as auto, which does not show that its cache is fp8."]
    elif info.cache_dtype.startswith("fp8"):
        notes = [f"It publishes its cache as {info.cache_dtype}."]
    else:
        notes = [f"But it publishes its cache as {info.cache_dtype}, so fp8 was not tested."]
    same_engine = [p for name, p in judged.items() if info.engine in (None, name)]
    release = info.version and info.version.partition("+")[0]  # less a build's suffix, as +cu129
    if not same_engine or (release and all(p.version != release for p in same_engine)):
        running = " ".join(filter(None, (info.engine or "version", info.version)))
        verdict = " and ".join(f"{name} {p.version}" for name, p in judged.items())
        notes.append(f"It runs {running}, but the checkpoint was judged for {verdict}.")
    return notes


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
