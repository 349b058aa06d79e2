"""Each engine's flags: those that kvcalib judges, and those that leave its verdict as it is.

Any other flag is a guess, so one that a later release adds never passes unseen. Names are written
with `-` for `_`. Where the parser is modelled, it gives the full name for each short form.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Literal

from kvcalib.serve_command import LineFlag

from .launch import SKIP_FLAG

Setting = Literal["model", "revision", "trust", "cache", "backend", "tp", "skip", "length"]


@dataclass(frozen=True)
class Dialect:
    """`passed` holds shell patterns, apart by spaces. `units` are the suffixes of a length.

    `followed` holds flags that the engine's model follows at some values, and a test of the value.
    """

    settings: Mapping[str, Setting]
    passed: str
    units: Mapping[str, int]
    followed: Mapping[str, Callable[[LineFlag], bool]] = field(default_factory=dict)

    def passes(self, name: str) -> bool:
        """Whether it bears on neither the cache's contents nor the length, or is judged apart."""
        positive = name.partition(".")[0].replace("--no-", "--", 1)
        return any(fnmatchcase(positive, pattern) for pattern in self.passed.split())

    def follows(self, flag: LineFlag) -> bool:
        at_its_value = self.followed.get(flag.name.partition(".")[0])
        return at_its_value(flag) if at_its_value else self.passes(flag.name)


def _units(decimal: str, binary: str) -> dict[str, int]:
    named = ((1000, decimal.split()), (1024, binary.split()))
    return {unit: base**power for base, units in named for power, unit in enumerate(units, 1)}


def _one_of(values: str) -> Callable[[LineFlag], bool]:
    return lambda flag: " ".join(flag.texts) in values.split()


def _with_keys(**shapes: str) -> Callable[[LineFlag], bool]:
    """A JSON object with no other keys, whose values match these expressions."""

    def matches(flag: LineFlag) -> bool:
        pairs = (flag.settings or {"": ""}).items()
        return all(key in shapes and re.fullmatch(shapes[key], str(value)) for key, value in pairs)

    return matches


_COUNT = r"[1-9]\d*"
_OUTSIDE_ATTENTION = "fuse_allreduce_rms|fuse_norm_quant|fuse_act_quant|eliminate_noops"
_GRAPHS_ONLY = _with_keys(
    mode="[0-3]|NONE|VLLM_COMPILE",
    cudagraph_mode="(?i)NONE|PIECEWISE|FULL|FULL_DECODE_ONLY|FULL_AND_PIECEWISE",
    cudagraph_capture_sizes=rf"\[{_COUNT}(, {_COUNT})*\]",
    max_cudagraph_capture_size=_COUNT,
    compile_sizes=rf"\[{_COUNT}(, {_COUNT})*\]",
    cache_dir=".*",
    custom_ops=r"\[('[+-]?\w+'(, )?)*\]",
    pass_config=rf"{{('({_OUTSIDE_ATTENTION})': (True|False)(, )?)*}}",
)
# draft.py judges the cache of a draft.
_SPECULATION = _with_keys(
    method="ngram|draft_model|eagle3?|((deepseek|ernie|glm4_moe|mimo|qwen3_next|qwen3_5)_)?mtp",
    model=".+",
    revision=".+",
    kv_cache_dtype="auto|bfloat16|fp8|fp8_e4m3",
    draft_tensor_parallel_size="1",
    num_speculative_tokens=_COUNT,
    prompt_lookup_min=_COUNT,
    prompt_lookup_max=_COUNT,
)
_ANY_WEIGHTS = _one_of("auto triton")  # other kernels for experts stop on most formats and GPUs
_THREADS_ONLY = _with_keys(enable_multithread_load="True|False|true", num_threads=_COUNT)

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
        SKIP_FLAG: "skip",
        "--max-model-len": "length",
    },
    _SERVING
    + """
    --config --headless --uds --root-path --allowed-* --allow-credentials --api-server-count
    --enable-ssl-refresh --h11-* --shutdown-timeout --uvicorn-log-level
    --disable-uvicorn-access-log --disable-access-log-for-endpoints --disable-fastapi-docs
    --enable-offline-docs --disable-log-stats --enable-log-* --max-log-len --log-* --logging-config
    --aggregate-engine-logging --use-tqdm-on-load --enable-request-id-headers --kv-cache-metrics
    --cudagraph-metrics --enable-mfu-metrics --kv-cache-metrics-sample --collect-detailed-traces
    --kv-events-config --enable-prompt-tokens-details --enable-server-load-tracking
    --enable-force-include-usage --enable-tokenizer-info-endpoint --return-tokens-as-token-ids
    --enable-per-request-metrics --enable-logging-iteration-details --custom-histogram-buckets
    --sse-keep-alive-interval --fingerprint-* --anthropic-* --cohere-* --renderer-num-workers
    --safetensors-load-strategy

    --hf-token --download-dir --safetensors-prefetch-* --seed --tokenizer --tokenizer-mode
    --tokenizer-revision --chat-template-content-format --default-chat-template-kwargs
    --trust-request-* --response-role --enable-auto-tool-choice --tool-call-parser --tool-server
    --tool-parser-plugin --tool-strict-level --exclude-tools-when-tool-choice-none
    --reasoning-parser-plugin --reasoning-config --reasoning-effort-map --structured-outputs-config
    --generation-config --override-generation-config --max-logprobs --logprobs-mode

    --language-model-only --limit-mm-per-prompt --media-io-kwargs --mm-processor-kwargs
    --mm-processor-cache-* --mm-encoder-tp-mode --skip-mm-profiling --interleave-mm-strings
    --mm-encoder-attn-backend --mm-hasher-algorithm --mm-shm-cache-buffer-name

    --gpu-memory-utilization --kv-cache-memory-bytes --num-gpu-blocks-override --cpu-offload-gb
    --max-num-seqs --max-num-batched-tokens --max-num-queued-* --long-prefill-token-threshold
    --scheduling-policy --async-scheduling --stream-interval --enable-chunked-prefill
    --enable-prefix-caching --prefix-caching-hash-algo --enforce-eager --cudagraph-capture-sizes
    --max-cudagraph-capture-size -O[0-3] --performance-mode --enable-flashinfer-autotune
    --gdn-prefill-backend

    --pipeline-parallel-size --data-parallel-size* --data-parallel-rank --data-parallel-start-rank
    --data-parallel-address --data-parallel-rpc-port --data-parallel-hybrid-lb
    --enable-expert-parallel --distributed-timeout-seconds --nnodes --node-rank --master-addr
    --master-port --disable-custom-all-reduce --max-parallel-loading-workers --enable-eplb
    --eplb-config --enable-ep-weight-filter --expert-placement-strategy --numa-bind
    --cpu-distributed-timeout-seconds --disable-nccl-for-dp-synchronization

    --enable-lora --lora-modules --max-loras --max-lora-rank --max-cpu-loras --lora-dtype
    --fully-sharded-loras --quantization --quantization-config --block-size --hf-overrides
    """,
    _units("k m g t", "K M G T"),
    {
        "--dtype": _one_of("auto bfloat16 float16 half float32 float"),
        "--model-impl": _one_of("auto vllm transformers"),
        "--distributed-executor-backend": _one_of("mp ray"),
        "--data-parallel-backend": _one_of("mp ray"),
        "--all2all-backend": _one_of(
            "auto allgather_reducescatter deepep_high_throughput deepep_low_latency"
        ),
        "--moe-backend": _ANY_WEIGHTS,
        "--mamba-ssm-cache-dtype": _one_of("auto float32"),
        "--model-loader-extra-config": _THREADS_ONLY,
        "--runner": _one_of("auto generate"),
        "--config-format": _one_of("auto hf"),
        "--load-format": _one_of("auto hf safetensors"),
        "--decode-context-parallel-size": _one_of("1"),
        **dict.fromkeys(("-O", "--optimization-level"), _one_of("0 1 2 3")),
        "--compilation-config": _GRAPHS_ONLY,
        "--speculative-config": _SPECULATION,
    },
)

# arg_groups/fields/.
_SGLANG = Dialect(
    _COMMON
    | {
        "--model-path": "model",
        "--attention-backend": "backend",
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
    --disable-radix-cache --disable-overlap-schedule --cuda-graph-max-bs-*
    --disable-decode-cuda-graph --disable-prefill-cuda-graph --max-host-loras --max-device-loras
    --dp-size --data-parallel-size --load-balance-method --nnodes --node-rank --dist-init-addr
    --nccl-port --base-gpu-id --disable-custom-all-reduce --quantization-param-path --enable-lora
    --lora-paths --max-lora-rank --max-loras-per-batch --max-loaded-loras --lora-backend
    --lora-target-modules

    --tool-server --enable-custom-logit-processor --default-chat-template-kwargs
    --hf-chat-template-name --completion-template --preferred-sampling-params --allow-auto-truncate
    --constrained-json-* --enable-strict-thinking --stream-response-default-include-usage
    --incremental-streaming-output --detokenizer-worker-num --enable-tokenizer-batch-encode
    --bucket-* --*-tokens-buckets --enable-metrics-for-all-schedulers --extra-metric-labels
    --enable-mfu-metrics --enable-request-time-stats-logging --kv-events-config --crash-dump-folder
    --uvicorn-access-log-exclude-prefixes --sleep-on-idle --soft-watchdog-timeout --dist-timeout

    --enable-multimodal --mm-attention-backend --mm-enable-dp-encoder --mm-process-config
    --limit-mm-data-per-request --allowed-* --weight-loader-* --gpu-id-step --numa-node

    --cuda-graph-bs-* --disable-cuda-graph-padding --num-continuous-decode-steps
    --scheduler-recv-interval --enable-priority-scheduling --radix-eviction-policy
    --max-mamba-cache-size --mamba-full-memory-ratio --swa-full-tokens-ratio --enable-p2p-check
    --enable-symm-mem --enable-nccl-nvls --disable-shared-experts-fusion --deepep-mode

    --json-model-override-args --dtype --quantization --ep-size --attn-dp-size --page-size
    --speculative-algorithm --speculative-num-steps --speculative-eagle-topk
    --speculative-num-draft-tokens
    """,
    _units("k M G T", "Ki Mi Gi Ti"),
    {
        "--load-format": _one_of("auto safetensors"),
        "--tokenizer-mode": _one_of("auto"),
        "--moe-runner-backend": _ANY_WEIGHTS,
        "--moe-a2a-backend": _one_of("none deepep"),
        "--mamba-ssm-dtype": _one_of("float32"),
        "--model-loader-extra-config": _THREADS_ONLY,
    },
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
