"""Time the fused kernels beside vLLM's FlashAttention-3, on the same paged cache.

    python -m benchmarks.attention --fa3 PATH/_vllm_fa3_C.abi3.so [--csv FILE]

The library is vllm/vllm_flash_attn/_vllm_fa3_C.abi3.so in the official vLLM 0.35.0 wheel. Both
sides get the same fp8 Q, and everything that a call launches is timed.
"""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvcalib.attention import fp8, paged_attention, reference

from .paged import make_problem, relative_error
from .table import write_csv

# (batch, length, query heads, head size, page size); always 8 KV heads.
PREFILL = [
    (8, 2048, 32, 128, 64),
    (2, 8192, 32, 128, 64),
    (1, 32768, 32, 128, 64),
    (1, 131072, 32, 128, 64),
    (2, 8192, 64, 64, 16),
    (2, 8192, 16, 256, 16),
]
DECODE = [(1, 131072, 32, 128, 64), (32, 8192, 32, 128, 64), (128, 2048, 32, 128, 64)]
ERROR_LENGTHS = [1, 2, 7, 16, 64, 129, 257, 512, 1024, 4096, 16384, 65536]
CHECKED_ROWS = 64
KV_HEADS = 8


def flash_attention_3(arguments: dict[str, Any]) -> Callable[[], Tensor]:
    """The call that vLLM makes, with the peer choosing its own splits and schedule."""
    q, batch = arguments["q"], len(arguments["seq_lens"])
    k, v = arguments["cache"].transpose(1, 2).chunk(2, -1)
    out = torch.empty_like(q, dtype=torch.bfloat16)
    descales = [arguments[f"{x}_scale"].expand(batch, k.shape[2]) for x in "qkv"]
    positional = (
        q, k, v, None, None, None, out, arguments["cu_seqlens_q"], None, None, None,
        arguments["seq_lens"], arguments["max_query_len"], arguments["max_seq_len"],
        arguments["block_table"], None, None, None, None, None, *descales, q.shape[2] ** -0.5,
        True, -1, -1, 0.0, True, None, 0, None, 0, None, 1, 0, None,
    )  # fmt: skip
    return lambda: torch.ops._vllm_fa3_C.fwd(*positional)[0]


@triton.jit
def _sum_words(words_ptr: tl.tensor, sums_ptr: tl.tensor, WORDS: tl.constexpr) -> None:
    block = tl.program_id(0)
    tl.store(sums_ptr + block, tl.sum(tl.load(words_ptr + block * WORDS + tl.arange(0, WORDS))))


def plain_read(cache: Tensor) -> Callable[[], object]:
    """One pass over the cache's bytes in memory order: what this card can do at this size."""
    words = cache.transpose(1, 2).view(torch.int32).view(-1, 8192)
    sums = words.new_empty(len(words))
    return partial(_sum_words[(len(words),)], words, sums, words.shape[1], num_warps=8)


def setup(phase: str, batch: int, length: int, heads: int, head_dim: int, page: int) -> Any:
    queries = [length if phase == "prefill" else 1] * batch
    shape = {"heads": heads, "kv_heads": KV_HEADS, "head_dim": head_dim, "page": page}
    problem = make_problem("cuda", [length] * batch, queries, order="NHD", **shape).write()
    problem.q = fp8.quantise_query(problem.q, problem.scales["q_scale"])
    return problem


def error(problem: Any, out: Tensor) -> float:
    """Relative L2 of the last rows, against float32 attention on the same bytes."""
    rows = min(problem.queries[-1], CHECKED_ROWS)
    expected = problem.attend(
        reference.paged_attention,
        q=fp8.dequantise(problem.q[-rows:], problem.scales["q_scale"]),
        q_scale=None,
        block_table=problem.table[-1:],
        cu_seqlens_q=torch.tensor([0, rows], device="cuda"),
        seq_lens=torch.tensor(problem.lengths[-1:], device="cuda"),
    )
    return round(relative_error(out[-rows:], expected), 5)


def kernels(problem: Any) -> dict[str, Callable[[], Tensor]]:
    arguments = problem.arguments()
    return {"kvcalib": partial(paged_attention, **arguments), "fa3": flash_attention_3(arguments)}


def timed(run: Callable[[], object], tera: float) -> dict[str, float]:
    """Rates at the median time, and at its 20th and 80th percentiles."""
    times = triton.testing.do_bench(run, warmup=50, rep=600, quantiles=[0.5, 0.2, 0.8])
    rates = (float(f"{tera / ms * 1e3:.4g}") for ms in times)
    return dict(zip(("rate", "rate_fast", "rate_slow"), rates, strict=True))


def measure() -> Iterator[dict[str, Any]]:
    for phase, shapes in (("prefill", PREFILL), ("decode", DECODE), ("write", DECODE[1:2])):
        for batch, length, heads, head_dim, page in shapes:
            problem = setup(phase, batch, length, heads, head_dim, page)
            elements = batch * length * KV_HEADS * 2 * head_dim
            row = {"phase": phase, "batch": batch, "length": length, "head_dim": head_dim}
            row |= {"page": page, "unit": "TFLOP/s" if phase == "prefill" else "TB/s"}
            if phase == "write":  # two bytes read and one written for each element
                yield row | {"kernel": "kvcalib"} | timed(problem.write, 3 * elements / 1e12)
                continue
            work = 2 * batch * heads * length**2 * head_dim if phase == "prefill" else elements
            for kernel, run in kernels(problem).items():
                figures = timed(run, work / 1e12) | {"error": error(problem, run())}
                yield row | {"kernel": kernel} | figures
            if phase == "decode":
                yield row | {"kernel": "read"} | timed(plain_read(problem.cache), work / 1e12)
    for phase in ("prefill", "decode"):
        for length in ERROR_LENGTHS:
            problem = setup(phase, 1, length, 32, 128, 64)
            row = {"phase": phase, "batch": 1, "length": length, "head_dim": 128, "page": 64}
            for kernel, run in kernels(problem).items():
                yield row | {"kernel": kernel, "error": error(problem, run())}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--fa3", required=True, type=Path, help="_vllm_fa3_C.abi3.so")
    parser.add_argument("--csv", type=Path, help="also write the rows here")
    options = parser.parse_args()
    torch.ops.load_library(options.fa3)
    host = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__}
    host["triton"] = triton.__version__
    rows = []
    for row in measure():
        print(*row.values(), sep="\t", flush=True)
        rows.append(row | host)
    if options.csv:
        write_csv(options.csv, rows)


if __name__ == "__main__":
    main()
