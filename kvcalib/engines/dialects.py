"""Each engine's flags: those that kvcalib judges, and those that leave its verdict as it is.

Any other flag is a guess, so a flag that a later release adds, or an abbreviation, never passes
unseen. Names are written with `-` for `_`.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Literal

from .launch import SKIP_FLAG

Setting = Literal["model", "revision", "trust", "cache", "backend", "tp", "skip", "length"]


@dataclass(frozen=True)
class Dialect:
    """`passed` holds shell patterns, apart by spaces. `units` are the suffixes of a length.

    `followed` holds flags that the engine's model follows at these values, and at no others.
    """

    settings: Mapping[str, Setting]
    passed: str
    units: Mapping[str, int]
    followed: Collection[tuple[str, ...]] = ()

    def passes(self, flag: str, values: Sequence[object] = ()) -> bool:
        """Whether it bears on neither the cache's contents nor the length, or is judged apart."""
        positive = flag.replace("--no-", "--", 1)
        passed = any(fnmatchcase(positive, pattern) for pattern in self.passed.split())
        return passed or (flag, *values) in self.followed


_COMMON: dict[str, Setting] = {
    "--revision": "revision",
    "--trust-remote-code": "trust",
    "--kv-cache-dtype": "cache",
    "--tensor-parallel-size": "tp",
}
_SERVING = """
    --host --port --api-key --ssl-* --served-model-name --chat-template --reasoning-parser
    --log-level --otlp-traces-endpoint --middleware
"""

# engine/arg_utils.py and the server's cli_args.py; utils/argparse_utils.py for the units.
_VLLM = Dialect(
    _COMMON
    | {
        "--model": "model",
        "--no-trust-remote-code": "trust",
        "--attention-backend": "backend",
        "-tp": "tp",
        SKIP_FLAG: "skip",
        "--max-model-len": "length",
    },
    _SERVING
    + """
    --uds --root-path --allowed-* --allow-credentials --api-server-count --uvicorn-log-level
    --disable-uvicorn-access-log --disable-fastapi-docs --disable-log-* --enable-log-* --max-log-len
    --enable-request-id-headers --enable-prompt-tokens-details --enable-server-load-tracking
    --enable-force-include-usage --shutdown-timeout --hf-token --download-dir --seed --tokenizer
    --tokenizer-revision --chat-template-content-format --default-chat-template-kwargs
    --response-role --enable-auto-tool-choice --tool-call-parser --tool-parser-plugin
    --structured-outputs-config* --generation-config --override-generation-config* --max-logprobs
    --gpu-memory-utilization --kv-cache-memory-bytes --num-gpu-blocks-override --cpu-offload-gb
    --max-num-seqs --max-num-batched-tokens --long-prefill-token-threshold --scheduling-policy
    --async-scheduling --stream-interval --enable-chunked-prefill --enable-prefix-caching
    --prefix-caching-hash-algo --kv-cache-metrics* --enforce-eager --cudagraph-capture-sizes
    --max-cudagraph-capture-size --pipeline-parallel-size -pp --data-parallel-* -dp
    --enable-expert-parallel -ep --distributed-executor-backend --nnodes --node-rank --master-addr
    --master-port --disable-custom-all-reduce --language-model-only --enable-lora --lora-modules
    --max-loras --max-lora-rank --max-cpu-loras --lora-dtype --fully-sharded-loras
    """,
    {"k": 10**3, "m": 10**6, "K": 2**10, "M": 2**20},
    {
        *(
            ("--dtype", name)
            for name in ("auto", "bfloat16", "float16", "half", "float32", "float")
        ),
        *(("--model-impl", name) for name in ("auto", "vllm", "transformers")),
    },
)

# arg_groups/fields/. `--tp` is the abbreviation that SGLang's own examples use.
_SGLANG = Dialect(
    _COMMON
    | {
        "--model": "model",
        "--model-path": "model",
        "--attention-backend": "backend",
        "--tp": "tp",
        "--tp-size": "tp",
        "--context-length": "length",
    },
    _SERVING
    + """
    --admin-api-key --fastapi-root-path --log-level-http --log-requests* --decode-log-interval
    --enable-metrics --enable-cache-report --enable-trace --download-dir --random-seed
    --tokenizer-path --tokenizer-worker-num --tool-call-parser --grammar-backend
    --sampling-backend --sampling-defaults --stream-interval --skip-server-warmup --watchdog-timeout
    --mem-fraction-static --max-running-requests --max-queued-requests --max-total-tokens
    --max-prefill-tokens --chunked-prefill-size --schedule-policy --schedule-conservativeness
    --disable-radix-cache --disable-overlap-schedule --disable-cuda-graph --cuda-graph-max-bs*
    --dp --dp-size --data-parallel-size --load-balance-method --nnodes --node-rank --dist-init-addr
    --nccl-port --base-gpu-id --disable-custom-all-reduce --quantization-param-path --enable-lora
    --lora-paths --max-lora-rank --max-loras-per-batch --max-loaded-loras --lora-backend
    --lora-target-modules
    """,
    {"k": 10**3, "M": 10**6, "Ki": 2**10, "Mi": 2**20},
)

# commands/serve.py. Its --backend is the runtime, not the attention backend.
_TRTLLM = Dialect(
    _COMMON | {"--hf-revision": "revision", "--tp-size": "tp", "--max-seq-len": "length"},
    _SERVING
    + """
    --tokenizer --tool-parser --max-batch-size --max-num-tokens --max-beam-width --gpus-per-node
    --free-gpu-memory-fraction --kv-cache-free-gpu-memory-fraction --enable-chunked-prefill
    --num-postprocess-workers --pp-size --pipeline-parallel-size --telemetry
    """,
    {},
)

DIALECTS = {"vllm": _VLLM, "sglang": _SGLANG, "trtllm": _TRTLLM}
