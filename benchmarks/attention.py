"""Time the fused kernels beside vLLM's, on the same paged cache.

    python -m benchmarks.attention [--csv FILE]

It needs vLLM 0.36.0. All sides get the same Q, and everything that a call launches is timed.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvcalib.attention import fp8, paged_attention, reference
from kvcalib.attention.kernels.common import FUSE
from testkit.paged import Problem, make_problem, relative_error

from .table import write_csv


@dataclass(frozen=True)
class Shape:
    """With `latent`, the cache is MLA's, and V is the start of K."""

    batch: int
    length: int
    heads: int = 32
    kv_heads: int = 8
    head_dim: int = 128
    v_head_dim: int | None = None
    page: int = 64
    window: int | None = None
    softcap: float | None = None
    sinks: bool = False
    latent: bool = False
    fp8_query: bool = True

    @property
    def widths(self) -> int:
        return self.head_dim + (self.v_head_dim or self.head_dim)

    @property
    def prefill_operations(self) -> int:
        reach = min(self.window or self.length, self.length)
        return self.batch * self.heads * self.widths * reach * (2 * self.length - reach)

    @property
    def cache_bytes(self) -> int:
        entry = self.head_dim if self.latent else self.widths
        return self.batch * self.length * self.kv_heads * entry


_LATENT = {"kv_heads": 1, "head_dim": 576, "v_head_dim": 512, "latent": True}
PREFILL = [
    Shape(8, 2048),
    Shape(2, 8192),
    Shape(1, 32768),
    Shape(1, 131072),
    Shape(2, 8192, 64, head_dim=64, page=16),
    Shape(2, 8192, 16, head_dim=256, page=16),
    Shape(2, 8192, window=4096),  # Mistral
    Shape(2, 8192, 16, head_dim=256, window=1024),  # Gemma 3
    Shape(2, 8192, 64, head_dim=64, sinks=True),  # gpt-oss, whose layers alternate
    Shape(2, 8192, 64, head_dim=64, sinks=True, window=128),
    Shape(2, 8192, 32, 16, softcap=50.0),  # Gemma 2
    Shape(2, 8192, 16, head_dim=256, softcap=50.0),
    Shape(2, 8192, 32, 32, head_dim=192, v_head_dim=128),  # MLA, expanded
    Shape(1, 2048, 128, **_LATENT),
    Shape(1, 32768, 16, **_LATENT),
    Shape(1, 2048, 128, **_LATENT, fp8_query=False),  # as the check of vLLM runs it
    Shape(1, 32768, 16, **_LATENT, fp8_query=False),
    Shape(1, 8192, 32, 4, head_dim=512),  # Gemma 4
    Shape(1, 8192, 32, 4, head_dim=512, fp8_query=False),
]
_BATCHES = (1, 131072), (32, 8192), (128, 2048)
DECODE = [
    *(Shape(*batch) for batch in _BATCHES),
    *(Shape(*batch, heads, **_LATENT) for heads in (16, 128) for batch in _BATCHES),
]
ERROR_LENGTHS = [1, 2, 7, 16, 64, 129, 257, 512, 1024, 4096, 16384, 65536]
CASES = [
    *(("prefill", shape, True) for shape in PREFILL),
    *(("decode", shape, True) for shape in DECODE),
    ("write", DECODE[1], True),
    *((phase, Shape(1, n), False) for phase in ("prefill", "decode") for n in ERROR_LENGTHS),
]
CHECKED_ROWS = 64


def _flash_operands(arguments: dict[str, Any]) -> tuple[Any, ...]:
    q, batch = arguments["q"], len(arguments["seq_lens"])
    k, v = arguments["cache"].transpose(1, 2).tensor_split([q.shape[2]], -1)
    out = q.new_empty(*q.shape[:2], v.shape[3], dtype=torch.bfloat16)
    window = (arguments["window"] - 1, 0) if arguments["window"] else (-1, -1)
    scales = (arguments[f"{x}_scale"] for x in "qkv")
    return q, k, v, out, window, [s if s is None else s.expand(batch, k.shape[2]) for s in scales]


def flash_attention_3(arguments: dict[str, Any]) -> Callable[[], Tensor]:
    """The call that vLLM makes, with the peer choosing its own splits and schedule."""
    q, k, v, out, window, descales = _flash_operands(arguments)
    positional = (
        q, k, v, None, None, None, out, arguments["cu_seqlens_q"], None, None, None,
        arguments["seq_lens"], arguments["max_query_len"], arguments["max_seq_len"],
        arguments["block_table"], None, None, None, None, None, *descales, q.shape[2] ** -0.5,
        True, *window, arguments["softcap"] or 0.0, True, None, 0, None, 0, arguments["sinks"],
        1, 0, None,
    )  # fmt: skip
    return lambda: torch.ops._vllm_fa3_C.fwd(*positional)[0]


def flash_attention_4(arguments: dict[str, Any]) -> Callable[[], Tensor]:
    q, k, v, out, window, (q_descale, k_descale, v_descale) = _flash_operands(arguments)
    return partial(
        import_module("vllm.vllm_flash_attn").flash_attn_varlen_func, q, k, v, out=out,
        cu_seqlens_q=arguments["cu_seqlens_q"], max_seqlen_q=arguments["max_query_len"],
        seqused_k=arguments["seq_lens"], max_seqlen_k=arguments["max_seq_len"],
        block_table=arguments["block_table"], causal=True, window_size=window,
        softcap=arguments["softcap"] or 0.0, s_aux=arguments["sinks"], fa_version=4,
        q_descale=q_descale, k_descale=k_descale, v_descale=v_descale,
    )  # fmt: skip


def flash_mla(arguments: dict[str, Any]) -> Callable[[], Tensor]:
    """Its schedule is made once a step, for all layers, so that is not timed."""
    ops, lengths = torch.ops._flashmla_extension_C, arguments["seq_lens"]
    q = arguments["q"].unflatten(0, (len(lengths), -1))
    schedule = ops.get_mla_decoding_metadata_dense_fp8(lengths, q.shape[1] * q.shape[2], 1)
    positional = (
        q, arguments["cache"].transpose(1, 2), arguments["latent_dim"], lengths,
        arguments["block_table"], q.shape[3] ** -0.5, True, *schedule,
        arguments["q_scale"], arguments["k_scale"],
    )  # fmt: skip
    return lambda: ops.fwd_kvcache_mla_fp8(*positional)[0].flatten(0, 1)


@triton.jit
def _sum_words(words_ptr: tl.tensor, sums_ptr: tl.tensor, WORDS: tl.constexpr) -> None:
    block = tl.program_id(0)
    tl.store(sums_ptr + block, tl.sum(tl.load(words_ptr + block * WORDS + tl.arange(0, WORDS))))


def plain_read(cache: Tensor) -> Callable[[], object]:
    """One pass over the cache's bytes in memory order: what this card can do at this size."""
    words = cache.transpose(1, 2).view(torch.int32).view(-1, 8192)
    sums = words.new_empty(len(words))
    return partial(_sum_words[(len(words),)], words, sums, words.shape[1], num_warps=8, **FUSE)


def setup(phase: str, shape: Shape) -> tuple[Problem, dict[str, Any]]:
    """A filled cache, and the arguments of a call on it."""
    queries = [shape.length if phase == "prefill" else 1] * shape.batch
    sizes = {name: getattr(shape, name) for name in ("heads", "kv_heads", "head_dim", "page")}
    sizes |= {"v_head_dim": shape.v_head_dim, "latent": shape.latent}
    problem = make_problem("cuda", [shape.length] * shape.batch, queries, order="NHD", **sizes)
    if shape.fp8_query:
        problem.q = fp8.quantise_query(problem.q, problem.scales["q_scale"])
    sinks = torch.linspace(-2, 6, shape.heads, device="cuda").bfloat16() if shape.sinks else None
    arguments = problem.write().arguments() | {"window": shape.window, "softcap": shape.softcap}
    arguments |= {"sinks": sinks, "latent_dim" if shape.latent else "v_head_dim": shape.v_head_dim}
    return problem, arguments if shape.fp8_query else arguments | {"q_scale": None}


def error(arguments: dict[str, Any], out: Tensor) -> float:
    """Relative L2 of the last rows, against float32 attention on the same bytes."""
    rows = min(arguments["max_query_len"], CHECKED_ROWS)
    q, q_scale = arguments["q"][-rows:], arguments["q_scale"]
    last = {
        "q": q.float() if q_scale is None else fp8.dequantise(q, q_scale),
        "q_scale": None,
        "block_table": arguments["block_table"][-1:],
        "cu_seqlens_q": torch.tensor([0, rows], device="cuda"),
        "seq_lens": arguments["seq_lens"][-1:],
    }
    return round(relative_error(out[-rows:], reference.paged_attention(**arguments | last)), 5)


def kernels(arguments: dict[str, Any]) -> dict[str, Callable[[], Tensor]]:
    """Ours, and each peer that takes this call."""
    runs = {"kvcalib": partial(paged_attention, **arguments)}
    peers = {"fa3": flash_attention_3, "fa4": flash_attention_4}
    for name, prepare in ({"flashmla": flash_mla} if "latent_dim" in arguments else peers).items():
        try:
            (peer := prepare(arguments))()
            runs[name] = peer
        except (AssertionError, RuntimeError, ValueError) as refusal:
            print(f"{name} refuses: {refusal}")
    return runs


def host_microseconds(run: Callable[[], object], calls: int = 100) -> float:
    """Too few calls at a time to fill CUDA's queue, so none waits for the GPU."""
    seconds = []
    for _ in range(9):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            run()
        seconds.append(time.perf_counter() - start)
    return round(statistics.median(seconds) / calls * 1e6, 1)


def timed(run: Callable[[], object], tera: float) -> dict[str, float]:
    """Rates at the median time, and at its 20th and 80th percentiles."""
    times = triton.testing.do_bench(run, warmup=30, rep=250, quantiles=[0.5, 0.2, 0.8])
    rates = (float(f"{tera / ms * 1e3:.4g}") for ms in times)
    return dict(zip(("rate", "rate_fast", "rate_slow"), rates, strict=True))


def measure(phase: str, shape: Shape, is_timed: bool) -> Iterator[dict[str, Any]]:
    problem, arguments = setup(phase, shape)
    row, terabytes = {"phase": phase, **asdict(shape)}, shape.cache_bytes / 1e12
    if is_timed:
        row["unit"] = "TFLOP/s" if phase == "prefill" else "TB/s"
    if phase == "write":  # two bytes read, one written
        yield row | {"kernel": "kvcalib"} | timed(problem.write, 3 * terabytes)
        return
    for kernel, run in kernels(arguments).items():
        figures: dict[str, Any] = {"kernel": kernel}
        if is_timed and phase == "prefill":
            figures |= timed(run, shape.prefill_operations / 1e12)
        elif is_timed:
            figures |= timed(run, terabytes) | {"host_us": host_microseconds(run)}
        yield row | figures | {"error": error(arguments, run())}
    if is_timed and phase == "decode":
        yield row | {"kernel": "read"} | timed(plain_read(arguments["cache"]), terabytes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--csv", type=Path, help="also write the rows here")
    options = parser.parse_args()
    for library in ("vllm.vllm_flash_attn", "vllm._flashmla_extension_C"):
        import_module(library)  # which registers its operators with torch
    host = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__}
    host["triton"] = triton.__version__
    rows = []
    for row in (row for case in CASES for row in measure(*case)):
        print(*filter(None, row.values()), sep="\t", flush=True)
        rows.append(row | host)
    if options.csv:
        write_csv(options.csv, rows)


if __name__ == "__main__":
    main()
