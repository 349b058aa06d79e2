"""The measurements behind `verify`: its limits, its ranking of layers, and its likeness to vLLM.

    python -m benchmarks.checks CHECKPOINT {limits,ranking,evidence,faithful} [--fa3 LIBRARY]

CHECKPOINT is a calibrated model. All use the built-in held-out text.
"""

import argparse
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch

import kvcalib
from kvcalib.attention import fp8
from kvcalib.checkpoint.record import read_record
from kvcalib.commands.checks import opened
from kvcalib.evaluation.figures import mean
from kvcalib.evaluation.inputs import CheckInput
from kvcalib.evaluation.simulator.advice import rank_layers
from kvcalib.evaluation.simulator.cache import QuantisedCache
from kvcalib.evaluation.simulator.measure import measure
from kvcalib.evaluation.simulator.streams import Streams, run_streams
from kvcalib.options import VerifyOptions
from kvcalib.prediction import Prediction
from kvcalib.progress import silent
from kvcalib.scales import LayerScales

FACTORS = (0.25, 0.5, 0.65, 0.8, 1, 2, 256, 1024, 4096, 16384)


def limits(given: CheckInput, launch: Prediction) -> None:
    """The worst layer's figures, with every scale at a multiple of amax / 448."""
    recorded = read_record(given.checkpoint)["layers"]

    def times(factor: float) -> Prediction:
        layers = (
            LayerScales(r["layer"], *((factor * r[f"{kind}_amax"] / 448,) for kind in "kvq"))
            for r in recorded
        )
        return replace(launch, layers=tuple(layers))

    launches = {"written": launch} | {str(factor): times(factor) for factor in FACTORS}
    launches["all 1.0"] = replace(
        launch, layers=QuantisedCache.of(launch, "prefill").unscaled().layers
    )
    print("scales\tKL\tclipped\tunderflowed\tattention\tprefill\tdecode")
    for name, quality in zip(launches, measure(given, list(launches.values())), strict=True):
        tensors = [t for layer in quality.layers for t in (layer.q, layer.k, layer.v) if t]
        worst = [max(t.clipped for t in tensors), max(t.underflowed for t in tensors)]
        for error in ("attention_error", "prefill_error", "decode_error"):
            worst.append(max(getattr(layer, error) for layer in quality.layers))
        print(name, *(f"{figure:.3g}" for figure in (quality.kl, *worst)), sep="\t")


def ranking(given: CheckInput, launch: Prediction) -> None:
    """The one-pass estimate against the KL of each layer alone in fp8.

    In float32: in bfloat16, any change at all gives more KL than most layers cost.
    """
    job, rows = given.job_for(launch).on(given.checkpoint, "float32"), given.text
    cache = QuantisedCache.of(launch, "prefill")
    alone = [replace(cache, layers=(layer,)) for layer in cache.layers]
    scores, _ = run_streams(job, rows, Streams([cache, *alone]), "Scoring")
    whole, *true = (mean(scores[stream].kl) for stream in (cache, *alone))
    ranked = rank_layers(job, cache, rows, whole)
    estimated = [cost.estimated_kl for cost in sorted(ranked, key=lambda cost: cost.layer)]
    ranks = [np.argsort(np.argsort(values)) for values in (true, estimated)]
    print(f"KL {whole:.4f}; the layers alone sum to {sum(true):.4f}")
    print(
        f"Pearson {np.corrcoef(true, estimated)[0, 1]:.3f}; Spearman {np.corrcoef(ranks)[0, 1]:.3f}"
    )
    for name, values in (("true", true), ("estimated", estimated)):
        print(name, {int(i): round(values[i] * 1000, 2) for i in np.argsort(values)[::-1][:8]})


def evidence(given: CheckInput, launch: Prediction) -> None:
    """How far the KL of so many tokens, in pieces of up to 500, strays from the whole text's."""
    cache, random = QuantisedCache.of(launch, "prefill"), np.random.default_rng(0)
    scores, _ = run_streams(given.job_for(launch), given.text, Streams([cache]), "Scoring")
    kls = scores[cache].kl.numpy()
    print("tokens\t0.5%\t99.5%\t(times the whole text's KL)")
    for tokens in (30, 125, 500, 1000, 2000, 4000):
        piece = min(tokens, 500)
        starts = random.integers(len(kls) - piece, size=(4000, tokens // piece, 1))
        ratios = kls[starts + np.arange(piece)].mean((1, 2)) / kls.mean()
        print(tokens, *np.quantile(ratios, [0.005, 0.995]).round(2), sep="\t")


def faithful(given: CheckInput, launch: Prediction) -> None:
    """The same check with our kernel, and with FlashAttention-3 in its place."""
    from .attention import flash_attention_3

    def peer(q: Any, cache: Any, table: Any, starts: Any, lengths: Any, **arguments: Any) -> Any:
        arguments |= {"q": fp8.quantise_query(q, arguments["q_scale"]), "cache": cache}
        tables = {"block_table": table, "cu_seqlens_q": starts, "seq_lens": lengths}
        return flash_attention_3(arguments | tables)()

    def report(name: str) -> None:
        (quality,) = measure(given, [launch])
        error = max(max(layer.prefill_error, layer.decode_error) for layer in quality.layers)
        largest = max(layer.largest_score for layer in quality.layers)
        print(f"{name}: KL {quality.kl:.5f}, in decode {quality.kl_decode:.5f}", end="; ")
        print(f"worst path error {error:.3f}; largest score {largest:.0f}")

    report("kvcalib")
    with mock.patch("kvcalib.attention.paged_attention", peer):
        report("FlashAttention-3")


def main() -> None:
    sections = {section.__name__: section for section in (limits, ranking, evidence, faithful)}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("checkpoint")
    parser.add_argument("section", choices=sections)
    parser.add_argument("--fa3", type=Path, help="_vllm_fa3_C.abi3.so, for `faithful`")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--dtype", default="auto")
    options = parser.parse_args()
    if options.fa3:
        torch.ops.load_library(options.fa3)
    launch = kvcalib.verify(options.checkpoint, static=True).engines["vllm"]
    flags = {"checkpoint": options.checkpoint, "device": options.device, "dtype": options.dtype}
    with opened(VerifyOptions(**flags), silent) as given:
        sections[options.section](given, launch)


if __name__ == "__main__":
    main()
