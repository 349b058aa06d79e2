"""What may be shown of a launch line, of any engine.

A value is shown only if its flag is listed here, and it has the shape that is listed for that
flag. No word makes a value secret: whatever is not known to be harmless is hidden.
"""

import json
import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any

_NOTHING = r"(?!)"
_NUMBER = r"-?[0-9]+(\.[0-9]+)?(e-?[0-9]+)?([kKmMgG]i?)?|auto|true|false|True|False|null|None"
_NAME = r"\w[\w.,+/-]{0,95}"
_PATH = r"[\w./~][\w./~+ -]*"
_HOST = r"[\w.-]+(:[0-9]{1,5})?|[0-9a-f]*:[0-9a-f]*:[0-9a-f:]*"
_URL = rf"((https?|grpc|tcp)://)?({_HOST})(/|/v1/traces)?"
_JSON = "json"

# Shell patterns, apart by spaces, with `-` for `_`. The first shape that lists a flag counts.
_FLAGS = {
    _NOTHING: """
        --enable-* --disable-* --no-* --skip-* --enforce-eager --async-scheduling --headless -ep
        --trust-remote-code --language-model-only --allow-credentials --calculate-kv-scales
        --log-requests --kv-cache-metrics --fully-sharded-loras -O[0-3]
    """,
    _NUMBER: """
        --port --*-port --max-* --num-* --*-size --*-sizes --*-size-local --*-rank --*-count --*-gb
        --*-interval --*-timeout --*-threshold --*-fraction --*-length --seed --random-seed --nnodes
        --gpu-memory-utilization --mem-fraction-static --kv-cache-memory-bytes --swap-space
        --cuda-graph-max-bs --schedule-conservativeness --tokenizer-worker-num --base-gpu-id
        --gpus-per-node --speculative-num-* --speculative-eagle-topk --optimization-level -O
        --tp --dp --ep --pp -tp -pp -dp -dcp -pcp
    """,
    _NAME: """
        --*dtype --*-backend --backend --*-parser --*-policy --*-format --*-mode --*revision -q
        --quantization --model-impl --served-model-name --kv-cache-dtype-skip-layers --runner
        --log-level --log-level-http --uvicorn-log-level --response-role --prefix-caching-hash-algo
        --load-balance-method --sampling-defaults --speculative-algorithm --middleware --*-cls
    """,
    _PATH: """
        --tokenizer --tokenizer-path --chat-template --generation-config --download-dir --config
        --ssl-keyfile --ssl-certfile --ssl-ca-certs --uds --*-parser-plugin --root-path
        --quantization-param-path --extra-llm-api-options --allowed-local-media-path
        --speculative-draft-model-path
    """,
    rf"{_NAME}={_PATH}": "--lora-modules --lora-paths",
    _URL: "--host --master-addr --data-parallel-address --dist-init-addr --otlp-traces-endpoint",
    _JSON: """
        --speculative-config --compilation-config -cc --hf-overrides --json-model-override-args
        --rope-scaling --limit-mm-per-prompt --mm-processor-kwargs --kv-transfer-config
        --attention-config --structured-outputs-config --override-generation-config
        --default-chat-template-kwargs --model-loader-extra-config
    """,
}
_LISTS = """
    --served-model-name --kv-cache-dtype-skip-layers --cudagraph-capture-sizes --lora-modules
    --lora-paths
"""
# The keys of those JSON flags, at any depth.
_KEYS = {
    _NUMBER: """
        num-speculative-tokens prompt-lookup-m?? *-parallel-size max-model-len enforce-eager level
        cudagraph-capture-sizes max-cudagraph-capture-size compile-sizes pass-config fuse-*
        text-config rope-scaling rope-parameters rope-theta factor *max-position-embeddings
        beta-fast beta-slow mscale* *-factor truncate mrope-*
        sliding-window image video audio count width height fps
        m??-pixels num-frames kv-rank kv-port kv-buffer-size flash-attn-version temperature top-[pk]
        min-p *-penalty max-new-tokens enable-thinking thinking enable-multithread-load num-threads
        concurrency eliminate-noops
    """,
    _NAME: """
        method mode backend cudagraph-mode rope-type type architectures quantization kv-connector
        kv-role kv-buffer-device reasoning-parser reasoning-effort
    """,
    _PATH: "model",
}


def is_listed(flag: str) -> bool:
    return _shape(flag.partition(".")[0], _FLAGS) is not None


def is_switch(flag: str) -> bool:
    return _shape(flag, _FLAGS) == _NOTHING


def secrets_in(flag: str, values: Sequence[str]) -> list[list[str]]:
    """For each of a flag's values, the parts that are not known to be harmless."""
    flag, *keys = flag.removesuffix("+").split(".")  # vLLM's `--flag.key value` and `--flag.key+`
    shape = _shape(flag, _FLAGS)
    if keys:
        shape = _key_shape(keys) if shape == _JSON else None
    count = len(values) if flag in _LISTS.split() else 1
    return [_secrets(value, shape if n < count else None) for n, value in enumerate(values)]


def _secrets(value: str, shape: str | None) -> list[str]:
    if not value or (shape not in (None, _JSON) and re.fullmatch(str(shape), value)):
        return []
    try:  # as pairs, since a repeated key would hide its first value
        document = json.loads(value, object_pairs_hook=tuple)
    except (ValueError, RecursionError):
        document = None
    if isinstance(document, tuple | list):
        found = list(_json_secrets(document, [], shape == _JSON))
        return found if shape == _JSON else found or [value]
    return [value, *re.findall(r"[^\s:/@?&=,;'\"]{4,}", value)]  # a URL's parts are quoted alone


def _json_secrets(node: Any, keys: list[str], is_known: bool) -> Iterator[str]:
    if isinstance(node, tuple):
        for key, inner in node:
            path = [*keys, key.replace("_", "-")]
            if not (is_known and _key_shape(path)):
                yield key or '""'
            yield from _json_secrets(inner, path, is_known)
    elif isinstance(node, list):
        for inner in node:
            yield from _json_secrets(inner, keys, is_known)
    else:
        text = node if isinstance(node, str) else json.dumps(node)
        yield from _secrets(text, _key_shape(keys) if is_known else None)


def _key_shape(keys: Sequence[str]) -> str | None:
    shapes = [_shape(key, _KEYS) for key in keys]
    return shapes[-1] if shapes and all(shapes) else None


def _shape(name: str, table: dict[str, str]) -> str | None:
    """A pattern's `*` stands for lower-case words only."""
    if not re.fullmatch(r"-O[0-3]?|[a-z-]+|--all2all-backend", name):
        return None
    listing = (s for s, names in table.items() if any(fnmatchcase(name, n) for n in names.split()))
    return next(listing, None)
