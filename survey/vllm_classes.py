"""Ask vLLM's loader about one architecture, and then hold kvcalib's prediction to its answer."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from kvcalib import KvcalibError
from kvcalib.checkpoint import names
from kvcalib.checkpoint.contents import Checkpoint, open_checkpoint
from kvcalib.engines.vllm.backends import needs_of
from kvcalib.engines.vllm.release import Architecture
from kvcalib.prediction import Prediction

from .loader import Loader
from .probes import COMPRESSED, Unsurveyed, outcome, probe, reason, scales_of

Report = dict[str, Any]

# Names are tried in turn, until one holds. Each format's own comes first.
SPELLINGS = {
    COMPRESSED: (names.ON_MODULE, names.ON_CHILD, names.ON_PROJECTION),
    "fp8": (names.ON_MODULE, names.ON_CHILD, names.ON_PROJECTION),
    "modelopt": (names.ON_PROJECTION, names.ON_MODULE, names.ON_CHILD),
    "quark": (names.AS_OUTPUT, names.ON_MODULE, names.ON_CHILD),
}


@dataclass
class Subject:
    """A tiny model, and the flags with which it loads."""

    loader: Loader
    source: Checkpoint
    flags: dict[str, object] = field(default_factory=dict)

    def load(self, folder: object, cache: str = "fp8", **more: object) -> Report:
        job = {"checkpoint": str(folder), "kv_cache_dtype": cache} | self.flags | more
        report = self.loader(job)
        numbered = ((re.search(r"\d+", name), layer) for name, layer in report["layers"].items())
        return report | {"by_layer": {int(n[0]): layer for n, layer in numbered if n}}

    def ask(self, method: str, spelling: dict[str, str], **more: Any) -> Report:
        with probe(self.source, method, spelling) as folder:
            return self.load(folder, **more)


def survey_class(loader: Loader, folder: Path, model_impl: str) -> tuple[dict[str, Any], Subject]:
    try:
        subject = Subject(loader, open_checkpoint(folder), {"model_impl": model_impl})
        layers = subject.source.decoder.attention.keys()
    except KvcalibError:
        raise Unsurveyed("kvcalib finds no decoder with a KV cache in it") from None
    plain, traits = subject.load(folder), set()
    if not plain["loaded"] and "vision" in str(subject.source.config):
        traits |= {"flat-tower"} if "embeddings" in plain["error"] else set()
        subject.flags["language_model_only"] = True
        plain = subject.load(folder)
    if not plain["loaded"]:
        raise Unsurveyed(f"its tiny model does not load: {reason(plain['error'])}")
    if plain["by_layer"].keys() != layers or len(plain["layers"]) != len(layers):
        raise Unsurveyed("kvcalib finds other attention layers in it than vLLM builds")
    traits |= set(_traits(subject, plain))
    methods = SPELLINGS if model_impl == "auto" else [COMPRESSED]
    scales = {method: _outcomes(subject, method, traits) for method in methods}
    entry = {"scales": {m: seen for m, seen in scales.items() if seen}, "traits": sorted(traits)}
    return entry, subject


def _traits(subject: Subject, plain: Report) -> Iterator[str]:
    source, asked = subject.source, plain["questions"]
    if plain["hybrid"] or len(source.decoder.attention) < source.decoder.num_layers:
        yield "hybrid"
    expands = source.decoder.is_mla and asked and not any(q["use_mla"] for q in asked)
    architecture = Architecture(traits=frozenset(["expands-latent"] * bool(expands)))
    yield from architecture.traits
    needs = needs_of(source, architecture, "language_model_only" in subject.flags)
    expected = {
        "head_size": needs.head_size,
        "use_mla": needs.kind != "full",
        "use_sparse": needs.kind == "sparse",
        "has_sink": "sinks" in needs.features,
        "use_mm_prefix": "images" in needs.features,
        "backend": None,
    }
    stand_ins = {layer["backend"] for layer in plain["layers"].values()}
    if not asked or any(q != expected for q in asked) or stand_ins - {"TRITON_ATTN", "TRITON_MLA"}:
        yield "own-backend"
    windowed = [n for n, layer in plain["by_layer"].items() if layer["sliding_window"]]
    if sorted(windowed) != source.decoder.windowed:
        yield "own-windows"


def _outcomes(subject: Subject, method: str, traits: set[str]) -> dict[str, str]:
    """Empty if the format's config stops this model even without scales."""
    seen: dict[str, str | None] = {}
    meant, every_name = scales_of(subject.source), subject.flags["model_impl"] == "auto"
    # compressed-tensors holds its scales in any cache, so one load also shows what `auto` gives.
    cache = "auto" if method == COMPRESSED else "fp8"
    for whole in SPELLINGS[method]:
        spelling = {kind: name for kind, name in whole.items() if name not in seen}
        report = subject.ask(method, spelling, cache=cache)
        if not report["loaded"] and "q" in spelling:
            query = spelling.pop("q")
            report = subject.ask(method, spelling, cache=cache)
            seen |= {query: "stops"} if report["loaded"] else {}
        if not report["loaded"]:
            seen[spelling["k"]] = "stops"
            continue
        held = {
            kind: outcome(
                {n: layer[f"{kind}_scale"][0] for n, layer in report["by_layer"].items()},
                meant,
                kind,
            )
            for kind in spelling
        }
        seen[spelling["k"]] = held["k"] if held["k"] == held["v"] else None
        seen |= {spelling["q"]: held["q"]} if "q" in spelling else {}
        if cache == "auto" and not _caches(report) <= {"fp8", "fp8_e4m3"}:
            traits.add("needs-flag")
        if held["k"] == "holds" and not (method == COMPRESSED and every_name):
            break
    if set(seen.values()) == {"stops"} and not subject.ask(method, {})["loaded"]:
        if method == COMPRESSED:
            return {spelling["k"]: "stops" for spelling in SPELLINGS[method]}
        traits |= {"plain-modelopt"} if method == "modelopt" else set()
        return {}
    return {name: result for name, result in seen.items() if result}


def _caches(report: Report) -> set[str]:
    return {layer["kv_cache_dtype"] for layer in report["layers"].values()}


def disagreement(subject: Subject, loader: Loader, folder: object, ours: Prediction) -> str | None:
    """Between the loader and a prediction, for the command that kvcalib prints."""
    flag = "fp8" if "--kv-cache-dtype" in ours.command.arguments() else "auto"
    report = replace(subject, loader=loader).load(folder, flag)
    if report["loaded"] != ours.loads:
        return f"it {'loads' if report['loaded'] else 'stops'}: {reason(report['error'] or '')}"
    if not _caches(report) <= {"fp8", "fp8_e4m3", "fp8_ds_mla"}:
        return "it leaves a cache in 16 bits"
    kinds = [f"{kind}_scale" for kind in "kvq"]
    predicted = {used.layer: [list(getattr(used, kind)) for kind in kinds] for used in ours.layers}
    held = {n: [layer[kind] for kind in kinds] for n, layer in report["by_layer"].items()}
    return None if predicted == held else "it holds other scales"
