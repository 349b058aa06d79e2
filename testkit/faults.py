"""Plant a seeded fault in a model or in its server, and run the default check on it.

A fault's true KL comes from stock transformers, on outside text several times the size of the
check's, at the positions that the fault touches. It is harmful if that is over twice the limit.

Bad scales are written into a checkpoint. The other faults are planted twice: in a server, and in
the measured check's own fp8 streams. There they are hidden from the probes of the attention path,
which would find them all, so that only the gates on the KL can. Faults that start late in a
generation are planted only in a server. To be quick, most servers recite outside text where they
are asked to sample; a third of the sound ones do sample.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from random import Random
from typing import Any, NamedTuple
from unittest import mock

import torch
import transformers
from safetensors.torch import load_file, save_file

import kvcalib
from kvcalib.evaluation import figures, simulator
from kvcalib.evaluation.server.gaps import share_of_limit
from kvcalib.evaluation.simulator import streams
from kvcalib.options import MAX_KL
from kvcalib.runtime.attention import Attention
from testkit.engines.faulty_model import Model
from testkit.engines.faulty_server import live_check, scales_of, true_kl
from testkit.engines.server_faults import MAKERS, SOUND, Fault
from testkit.texts import cut, outside_texts, save_rows

Row = dict[str, Any]

CONTEXT = 2048  # at most
SCALE_FAULTS = ("a head's scale", "a layer's scale")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_SCALE_SHARD = "model-kv-scales.safetensors"


@dataclass(frozen=True)
class Subject:
    """A model, calibrated twice. `rows` of each outside text give a fault's true KL."""

    name: str
    per_tensor: Path
    per_head: Path
    dtype: str
    rows: int = 16
    max_kl: float = MAX_KL
    allow: tuple[str, ...] = ()

    @staticmethod
    def prepare(model: str, scratch: Path, dtype: str, **settings: Any) -> "Subject":
        name = Path(model).name
        folders = [scratch / f"{name}-{granularity}" for granularity in ("tensor", "head")]
        for folder, granularity in zip(folders, ("tensor", "head"), strict=True):
            options = {"granularity": granularity, "dtype": dtype, "force": True, "no_verify": True}
            kvcalib.calibrate(model, folder, **options)
        return Subject(name, *folders, dtype, **settings)

    @property
    def flags(self) -> dict[str, Any]:
        """The dtype is chosen for its low noise, and may not be the one that is served."""
        usual = {"dtype": self.dtype, "allow": ["dtype-untested", *self.allow], "device": DEVICE}
        return usual | {"max_kl": self.max_kl, "context": self.length}

    @cached_property
    def length(self) -> int:
        config = transformers.AutoConfig.from_pretrained(self.per_tensor)
        return min(CONTEXT, config.max_position_embeddings)


class Checked(NamedTuple):
    """`largest_excess` is over any run of positions. It fails above `figures.MOST_EXCESS`."""

    result: kvcalib.Result
    largest_excess: int | None = None


def plant(subject: Subject, kind: str, strength: float, seed: int) -> list[Row]:
    """One row for each place where this fault is planted."""
    model, rows = _model(subject), _outside_rows(subject)
    # Advice is slow, and no part of the verdict.
    with mock.patch.object(simulator, "advise", return_value=None):
        if kind in SCALE_FAULTS:
            checkpoint, name = _with_bad_scale(subject, kind, strength, seed)
            fault, checks = SOUND, {"checkpoint": _measure(checkpoint, subject.flags)}
        else:
            checkpoint = subject.per_tensor
            fault = MAKERS[kind](model.shape(subject.length), strength, seed)
            name, checks = fault.name, {"server": Checked(_live_alone(subject, fault))}
            if not (fault.keeps_first or fault.after):  # which our streams cannot express
                with planted(fault):
                    checks["cache"] = _measure(checkpoint, subject.flags)
    kl = true_kl(model, scales_of(checkpoint), fault, rows, rows_at_once=2)
    return [_row(subject, place, kind, name, kl, checked) for place, checked in checks.items()]


def run_sound(subject: Subject, seed: int) -> list[Row]:
    """Scales from one seed, text and length, checked on another; every third through a server."""
    random, texts = Random(seed), outside_texts()
    tokenizer = transformers.AutoTokenizer.from_pretrained(subject.per_tensor)
    lengths = [n for n in (256, 512, 1024, 2048) if n <= subject.length]
    length, checkpoint = (
        random.choice(lengths),
        subject.per_tensor.with_name(f"sound-{subject.name}-{seed}"),
    )
    sources = []
    for part in ("calibration", "check"):
        text = random.choice([None, *texts])
        rows = text and cut(tokenizer, texts[text][random.randrange(20_000) :], 16, length)
        file = checkpoint.with_name(f"{checkpoint.name}-{part}-{text}.jsonl")
        sources.append({"data": rows and save_rows(file, rows), "max_length": length, "seed": seed})
    options = {"dtype": subject.dtype, "force": True, "no_verify": True}
    kvcalib.calibrate(subject.per_tensor, checkpoint, **options, **sources[0])
    place, flags = "server" if seed % 3 == 0 else "checkpoint", subject.flags | sources[1]
    flags["context"] = length
    if place == "server":
        model = copy(_model(subject))
        model.scripts = () if seed % 9 == 0 else model.scripts
        checked = Checked(live_check(checkpoint, model, **flags))
    else:
        checked = _measure(checkpoint, flags)
    result = checked.result
    return [_row(subject, place, "sound", result.subject.data, result.quality.kl, checked)]


def summary(rows: list[Row], max_kl: float = MAX_KL) -> dict[str, list[int]]:
    """For each class of run: how many the check stopped, and how many there were.

    A fault is stopped only by FAILED, and a sound run by anything but PASSED.
    """

    def class_of(row: Row) -> str:
        if row["kind"] == "sound":
            return "sound"
        times = row["kl"] / max_kl
        return "harmful" if not times <= 2 else "over the limit" if times > 1 else "within it"

    classes = ("harmful", "over the limit", "within it", "sound")
    members = {name: [row for row in rows if class_of(row) == name] for name in classes}
    return {name: [sum(map(_is_stopped, some)), len(some)] for name, some in members.items()}


def _is_stopped(row: Row) -> bool:
    return row["verdict"] != "PASSED" if row["kind"] == "sound" else row["verdict"] == "FAILED"


def _measure(checkpoint: Path, flags: dict[str, Any]) -> Checked:
    real, limit = figures.Parts.bad_bands, flags["max_kl"]
    with mock.patch.object(figures.Parts, "bad_bands", autospec=True, side_effect=real) as spy:
        result = kvcalib.verify(checkpoint, **flags)
    judged = spy.call_args_list[0].args[0]
    excess, _, _ = max(map(figures._largest_run, judged._excess_by_position(limit)))
    return Checked(result, round(excess / limit))


def _live_alone(subject: Subject, fault: Fault) -> kvcalib.Result:
    """The checkpoint is sound, so measuring it again would tell nothing."""
    with mock.patch.object(simulator, "score", lambda given, launches: launches):
        return live_check(subject.per_tensor, _model(subject), fault, **subject.flags)


@contextmanager
def planted(fault: Fault) -> Iterator[None]:
    real = streams._Probes.through

    def through(probes: Any, cache: Any, attention: Attention) -> torch.Tensor:
        k, v = (x.transpose(1, 2).to(torch.float32, copy=True) for x in (attention.k, attention.v))
        if fault.cache:
            k, v = fault.cache(attention.layer, k, v, torch.arange(k.shape[2], device=k.device))
        k, v = (x.transpose(1, 2).to(attention.k.dtype) for x in (k, v))
        variant = replace(attention.variant, window=fault.sees_last)
        return real(probes, cache, replace(attention, k=k, v=v, variant=variant))

    with mock.patch.object(streams._Probes, "through", through):
        yield


def _with_bad_scale(subject: Subject, kind: str, strength: float, seed: int) -> tuple[Path, str]:
    """Too small on even seeds, by up to 100 times; too large on odd ones, by up to 10 million."""
    random, shape = Random(f"{kind} {seed}"), _model(subject).shape(subject.length)
    layer, head, tensor = (
        random.randrange(shape.layers),
        random.randrange(shape.kv_heads),
        random.choice("kv"),
    )
    factor = 10 ** (3 + 4 * strength if seed % 2 else -0.4 - 1.6 * strength)
    folder = subject.per_head.with_name(
        f"{subject.name}-{SCALE_FAULTS.index(kind)}-{strength}-{seed}"
    )
    shutil.copytree(subject.per_head, folder, copy_function=os.link)
    scales = {name: x.clone() for name, x in load_file(folder / _SCALE_SHARD).items()}
    in_head = kind == SCALE_FAULTS[0]
    for name, scale in scales.items():
        if f".{layer}." in name and name.endswith(f"{tensor}_scale"):
            scale[head if in_head else slice(None)] *= factor
    (folder / _SCALE_SHARD).unlink()
    save_file(scales, folder / _SCALE_SHARD, {"format": "pt"})
    place = f"layer {layer}, head {head}" if in_head else f"layer {layer}"
    return folder, f"{place}: {tensor}_scale times {factor:.3g}"


def _row(subject: Subject, place: str, kind: str, name: str, kl: float, checked: Checked) -> Row:
    result = checked.result
    grave = {f.code for f in result.findings if f.severity in ("error", "doubt")}
    codes = " ".join(sorted(grave - set(result.allowed)))
    row = {"model": subject.name, "place": place, "kind": kind, "fault": name, "kl": round(kl, 4)}
    margins = {
        "passing_max_kl": result.quality and result.quality.passing_max_kl,
        "largest_excess": checked.largest_excess,
        "share_of_limit": result.server and round(max(map(share_of_limit, result.server)), 2),
    }
    return row | {"verdict": result.verdict, "codes": codes} | margins


@cache
def _model(subject: Subject) -> Model:
    return Model(subject.per_tensor, DEVICE, getattr(torch, subject.dtype), _outside_rows(subject))


@cache
def _outside_rows(subject: Subject) -> list[list[int]]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(subject.per_tensor)
    texts = outside_texts().values()
    return [row for text in texts for row in cut(tokenizer, text, subject.rows, subject.length)]
