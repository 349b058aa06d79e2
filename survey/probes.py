"""Checkpoints that put one question each to a loader: this name, in this format."""

import json
import math
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path

import kvcalib
from kvcalib.checkpoint.contents import Checkpoint
from kvcalib.checkpoint.formats import compressed_tensors
from testkit.models import checkpoints

COMPRESSED = compressed_tensors.FORMAT.name
Scales = dict[int, dict[str, float]]


class Unsurveyed(Exception):
    """Why an architecture has no entry."""


def scales_of(source: Checkpoint, kinds: str = "qkv") -> Scales:
    """All unequal, and exact in bfloat16. A layer that shares a cache has its owner's."""
    decoder, first = source.decoder, {"q": 3 / 64, "k": 5 / 64, "v": 7 / 256}
    return {
        layer: {
            kind: first[kind] * (1 + decoder.kv_sharing.get(layer, layer) / 4) for kind in kinds
        }
        for layer in decoder.attention
    }


@contextmanager
def probe(
    source: Checkpoint, method: str, names: Mapping[str, str], others: Mapping[str, float] = {}
) -> Iterator[Path]:
    """The weights stay unquantised, and the config exempts them all. `others` has more suffixes,
    each with its value in every layer."""
    decoder = source.decoder
    tensors = {
        f"{decoder.attention[layer]}.{names[kind]}": [value]
        for layer, values in scales_of(source, "".join(names)).items()
        for kind, value in values.items()
    }
    tensors |= {
        f"{m}.{name}": [others[name]] for m in decoder.attention.values() for name in others
    }
    modules = {m for w in source.weights for m in accumulate(w.split(".")[:-1], "{}.{}".format)}
    if method == COMPRESSED:
        declared = compressed_tensors.FORMAT.declare(source, False)
        form = declared.config["quantization_config"], None
    else:
        form = checkpoints.formats(sorted(modules))[method]
    if method == "quark":  # some releases take an excluded embedding for a linear layer
        form = form[0] | {"exclude": [r"re:(?!.*(\.attn|embed\w*|wte)$).+"]}, None
    with tempfile.TemporaryDirectory(dir=Path(source.name).parent) as scratch:
        yield checkpoints.make_checkpoint(
            Path(scratch, "probe"), form=form, scales=tensors, base=source.name
        )


@contextmanager
def own_output(source: Checkpoint, engine: str) -> Iterator[kvcalib.Result | None]:
    """What kvcalib writes for this engine, or None if it refuses."""
    with probe(source, COMPRESSED, {kind: f"{kind}_scale" for kind in "qkv"}) as scaled:
        try:
            yield kvcalib.apply(scaled, source.name, scaled.with_name("output"), engine=engine)
        except kvcalib.KvcalibError:
            yield None


def outcome(held: Mapping[int, float], meant: Scales, kind: str) -> str | None:
    """None if some layers hold their scale, and others do not."""
    if all(math.isclose(held[layer], values[kind]) for layer, values in meant.items()):
        return "holds"
    return "drops" if set(held.values()) == {1.0} else None


def reason(error: str) -> str:
    """The first sentence, which is the same on any machine."""
    return re.sub(r"/[\w./-]+/", "", " ".join(error.split())).partition(". ")[0][:120]


def grouped(entries: Mapping[str, dict]) -> list[dict]:
    """Architectures that behave alike share an entry, the largest group first."""
    groups: dict[str, list[str]] = {}
    for name, entry in sorted(entries.items()):
        groups.setdefault(json.dumps(entry, sort_keys=True), []).append(name)
    ordered = sorted(groups.items(), key=lambda pair: (-len(pair[1]), pair[0]))
    return [json.loads(entry) | {"architectures": names} for entry, names in ordered]


def write_table(file: Path, table: dict) -> None:
    file.write_text(f"{_spelled(table, '')}\n")


def _spelled(value: object, indent: str) -> str:
    """JSON with one fact a line, so that a diff can be read."""
    flat, deeper = json.dumps(value), f"{indent} "
    is_rule = type(value) is list and len(value) == 3 and str(value[2])[0].isdigit()
    if type(value) not in (dict, list) or len(flat) < 160 or is_rule:
        return flat
    if type(value) is dict:
        lines = [f"{json.dumps(key)}: {_spelled(item, deeper)}" for key, item in value.items()]
    else:
        lines = [_spelled(item, deeper) for item in value]
    return f"{flat[0]}\n{deeper}" + f",\n{deeper}".join(lines) + f"\n{indent}{flat[-1]}"


def remove(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
