"""Calibrate and measure a tiny model of every causal and image-text type in transformers.

Each runs in a process of its own, so that one which hangs or runs out of memory costs only itself.
"""

import json
import multiprocessing
import resource
import shutil
import signal
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch
import transformers

import kvcalib
import kvcalib.commands.calibrate_model  # once, and not in each child
from kvcalib.engines.vllm import surveys
from kvcalib.errors import UnsupportedError
from kvcalib.findings import Code
from testkit.models.families import ROWS, runner_logits, save_rows

from .build import first_line, plain_name
from .loader import WORKERS
from .tiny import CLASSES, save_random

_MOST_BYTES, _MOST_SECONDS = 6 << 30, 240
_TOLERANCE = 1e-3
_MISMATCHES = (Code.PREFILL_MISMATCH, Code.DECODE_MISMATCH)
CALIBRATED, AT_ONE, SCALES_ITSELF = "calibrated and measured", "measured at 1.0", "scales itself"
REFUSED, UNTRIED, FAULT = "refused", "untried", "FAULT"
NO_BACKEND = "no backend known"


@dataclass(frozen=True)
class Outcome:
    """`served`: vLLM has a class for the type, and nothing shows its cache not to be static fp8."""

    model_type: str
    served: bool
    result: str
    reason: str = ""


def sweep(scratch: Path, types: Sequence[str] = ()) -> Iterator[Outcome]:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    scratch.mkdir(parents=True, exist_ok=True)
    save_rows(scratch / "rows.jsonl")

    def apart(model_type: str) -> Outcome:
        try:
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
                return child.submit(_limited, scratch, model_type).result()
        except Exception as error:
            return Outcome(model_type, _is_registered(model_type), FAULT, first_line(error))

    with ThreadPoolExecutor(WORKERS) as pool:
        yield from pool.map(apart, types or CLASSES)


def summary(outcomes: Sequence[Outcome]) -> Iterator[str]:
    served = [outcome for outcome in outcomes if outcome.served]
    for title, some in (("types", outcomes), ("of them that vLLM serves", served)):
        counts = defaultdict(int)
        for outcome in some:
            counts[outcome.result] += 1
        yield f"{len(some)} {title}: " + ", ".join(f"{n} {kind}" for kind, n in counts.items())


def _limited(scratch: Path, model_type: str) -> Outcome:
    resource.setrlimit(resource.RLIMIT_DATA, (_MOST_BYTES, _MOST_BYTES))
    signal.alarm(_MOST_SECONDS)
    folder, served = scratch / model_type, _is_registered(model_type)
    try:
        if not (folder / "logits.pt").exists():
            torch.save(save_random(model_type, folder / "model"), folder / "logits.pt")
    except Exception as error:
        return Outcome(model_type, served, UNTRIED, f"no tiny model: {first_line(error)}")
    logits = torch.load(folder / "logits.pt")
    try:
        result, reason = _try(folder, scratch / "rows.jsonl", logits)
        return Outcome(model_type, served and result != SCALES_ITSELF, result, reason)
    except UnsupportedError as error:
        reason = str(error).replace(str(folder / "model"), "It")
        return Outcome(model_type, served and "no KV cache" not in error.fix, REFUSED, reason)
    finally:
        shutil.rmtree(folder / "output", ignore_errors=True)


def _try(folder: Path, data: Path, logits: torch.Tensor | str) -> tuple[str, str]:
    """`logits` are transformers' own, or why it has none."""
    model, options = folder / "model", {"data": data, "device": "cpu"}
    if not (cache := kvcalib.verify(model, static=True).engines["vllm"].kv_cache_dtype).is_fp8:
        return SCALES_ITSELF, cache
    # A row at a time, as transformers ran them: an indexer breaks its ties by a batch's length.
    ours = torch.cat([runner_logits(model, [row]) for row in ROWS[::3]])
    if isinstance(logits, str):
        return UNTRIED, f"transformers cannot run it on text: {logits}"
    logits = torch.cat(logits.split(list(map(len, ROWS)))[::3])
    if not (error := (ours - logits).norm() / logits.norm()) < _TOLERANCE:
        return FAULT, f"the logits differ from transformers' by {error:.2g}"
    result, reason = CALIBRATED, ""
    try:
        model = kvcalib.calibrate(model, folder / "output", no_verify=True, **options).output
    except UnsupportedError as refusal:
        result, reason = AT_ONE, str(refusal).partition("vllm. ")[2]
    verdict = kvcalib.verify(model, max_kl=100, **options)  # random weights have any KL
    if lacking := [f.message for f in verdict.findings if f.code == Code.BACKEND_UNSUPPORTED]:
        return NO_BACKEND, lacking[0]
    if verdict.quality is None or any(f.code in _MISMATCHES for f in verdict.findings):
        return FAULT, " ".join(finding.message for finding in verdict.findings)
    return result, reason


def _is_registered(model_type: str) -> bool:
    return plain_name(CLASSES[model_type]) in _registry()


@cache
def _registry() -> set[str]:
    table = json.loads(surveys.releases()[-1].read_text())["own"]
    names = [name for alike in table["loaders"] for name in alike["architectures"]]
    return set(map(plain_name, [*names, *table["unconfirmed"]]))
