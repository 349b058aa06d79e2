"""What `served` and `scales` share: the launches to compare, the text, and the table.

Both score each token. The table gives the mean, in thousandths, for each length of row and each
text: over all of it, by kind, and by band of positions. `quotes` are the long outside rows again,
with passages quoted from earlier in them, and only those passages count.
"""

import argparse
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import kvcalib
from kvcalib.cache_format import TARGET_CACHES
from kvcalib.checkpoint.contents import Checkpoint, open_checkpoint
from kvcalib.data.encode import Encoder
from kvcalib.data.held_out import HeldOut, rows_to_verify_on
from kvcalib.data.positions import with_quotes
from kvcalib.data.rows import Row
from kvcalib.engines.vllm.launch import model_dtype_of
from kvcalib.options import DataOptions
from kvcalib.prediction import Prediction
from testkit.texts import cut, outside_texts

from .table import write_csv

_BANDS = (0, *(256 << doubling for doubling in range(10)))
_TOKENS_A_DRAW = 128  # neighbours' errors go together, so noise is judged between such blocks

Scores = NDArray[np.floating[Any]]  # for each token but a row's first, with the rows end to end


class Sample(NamedTuple):
    """A row, in the group for `length`. Each token has a kind, or "" if it does not count."""

    length: int
    text: str
    ids: Row
    kinds: NDArray[np.str_]


def parser_for(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description.partition("\n")[0])
    parser.add_argument("source", help="errors are measured from this, with a 16-bit cache")
    parser.add_argument("checkpoints", nargs="+", help="the others are compared with the first")
    parser.add_argument("--cache", choices=TARGET_CACHES, default="fp8")
    parser.add_argument("--lengths", type=int, nargs="+", default=[1024, 8000])
    parser.add_argument("--rows", type=int, default=12, help="of each text; a third, if long")
    parser.add_argument("--csv", type=Path)
    return parser


@dataclass
class Cases:
    options: argparse.Namespace
    gpu: str = "auto"
    table: list[dict[str, Any]] = field(default_factory=list)
    baseline: Scores | None = None

    @cached_property
    def source(self) -> Checkpoint:
        return open_checkpoint(self.options.source)

    @cached_property
    def context(self) -> int:
        """Room for the longest row, and the one token that an engine must generate."""
        wanted = max(self.options.lengths) + 1
        return int(min(wanted, self.source.decoder.context or wanted))

    @cached_property
    def launches(self) -> dict[str, Prediction]:
        """kvcalib's own command for each checkpoint, with a flag if that has another cache."""
        cache, found = self.options.cache, {}
        for checkpoint in self.options.checkpoints:
            for flag in (None, cache):
                flags = {"kv_cache_dtype": flag, "gpu": self.gpu, "context": self.context}
                launch = kvcalib.verify(checkpoint, static=True, **flags).engines["vllm"]
                if launch.loads and launch.kv_cache_dtype is TARGET_CACHES[cache]:
                    break
            else:
                raise SystemExit(f"{checkpoint}: {launch.findings[0].message}")
            found[checkpoint] = launch
        return found

    @property
    def dtype(self) -> str:
        """fp8 has a float16 model served in bfloat16, and its source then runs in that too."""
        first = next(iter(self.launches.values()))
        return model_dtype_of(self.source.decoder, first.command).value

    @cached_property
    def samples(self) -> list[Sample]:
        encoder, count = Encoder(self.source, False), self.options.rows
        short, *long = sorted({min(n, self.context - 1) for n in self.options.lengths})
        samples = [*_outside(encoder, short, count), *_built_in(encoder, short, count)]
        for length in long:
            rows = max(count // 3, 1)
            samples += _outside(encoder, length, rows)
            samples += _built_in(encoder, length, count, only_whole=True)
            samples += _quotes(list(_outside(encoder, length, min(rows, 2))))
        return samples

    @cached_property
    def rows(self) -> HeldOut:
        return HeldOut(tuple(sample.ids for sample in self.samples), "the benchmark's texts")

    def add(self, checkpoint: str, scores: Scores, beside: Mapping[str, Scores]) -> None:
        """Print one checkpoint's figures, and save the table so far."""
        first, self.baseline = self.baseline, scores if self.baseline is None else self.baseline
        case = {"source": Path(self.source.name).name, "cache": self.options.cache}
        case["checkpoint"] = Path(checkpoint).name
        rows = []
        for part, tokens in self._parts:
            means = {"error": scores, **beside}
            row = {name: round(1000 * float(x[tokens].mean()), 2) for name, x in means.items()}
            against = {} if first is None else _against(scores[tokens], first[tokens])
            rows.append(case | part | {"tokens": int(tokens.sum())} | row | against)
        for row in rows:
            if row["part"] == "all" or row.get("worse") == "yes":
                print(", ".join(f"{name} {value}" for name, value in row.items()), flush=True)
        if first is not None:
            verdicts = dict(Counter(row["worse"] for row in rows))
            print(f"Parts in which {checkpoint} is worse: {verdicts}", flush=True)
        self.table += [row | {"rows_sha256": self.rows.sha256()[:8]} for row in rows]
        if self.options.csv:
            write_csv(self.options.csv, self.table)

    @cached_property
    def _parts(self) -> list[tuple[dict[str, Any], NDArray[np.bool_]]]:
        samples, parts = self.samples, []
        kinds = np.concatenate([sample.kinds[1:] for sample in samples])
        places = np.concatenate([np.arange(len(sample.ids) - 1) for sample in samples])
        for length, text in dict.fromkeys(sample[:2] for sample in samples):
            is_own = [sample[:2] == (length, text) for sample in samples]
            own = np.repeat(is_own, [len(sample.ids) - 1 for sample in samples]) & (kinds != "")
            tests = {"all": own} | {kind: kinds == kind for kind in map(str, np.unique(kinds[own]))}
            for start, end in pairwise(_BANDS):
                tests[f"{start}-{min(end, length)}"] = (start <= places) & (places < end)
            group = {"length": length, "text": text}
            parts += [(group | {"part": name}, own & test) for name, test in tests.items()]
        return [(part, tokens) for part, tokens in parts if tokens.any()]


def _against(ours: Scores, first: Scores) -> dict[str, Any]:
    """`worse` is `yes` where the loss is over two standard errors, or is not a number."""
    blocks = np.array_split(ours - first, min(len(ours), max(len(ours) // _TOKENS_A_DRAW, 2)))
    loss = np.array([block.mean() for block in blocks])
    noise = 2 * loss.std() / max(len(loss) - 1, 1) ** 0.5
    worse = "no" if loss.mean() <= 0 else "within noise" if loss.mean() <= noise else "yes"
    return {"percent_less": round(100 * float(1 - ours.mean() / first.mean()), 1), "worse": worse}


def _outside(encoder: Encoder, length: int, rows: int) -> Iterator[Sample]:
    for kind, text in outside_texts().items():
        for ids in cut(encoder.tokenizer, text, rows, length):
            yield Sample(length, "outside", np.array(ids, np.int32), np.full(len(ids), kind))


def _built_in(
    encoder: Encoder, length: int, rows: int, only_whole: bool = False
) -> Iterator[Sample]:
    """What `verify` runs on a GPU."""
    text = rows_to_verify_on(encoder, DataOptions(samples=rows * 4 // 3), True, length)
    for ids, spans in zip(text.rows, text.spans, strict=True):
        if len(ids) == length or not only_whole:
            kinds = np.concatenate([np.full(end - start, kind) for start, end, kind in spans])
            yield Sample(length, "built in", ids, kinds)


def _quotes(samples: list[Sample]) -> Iterator[Sample]:
    random = np.random.default_rng(0)
    for length, _, ids, kinds in samples:
        quoting = with_quotes(ids, random)
        yield Sample(length, "quotes", quoting, np.where(quoting != ids, kinds, ""))
