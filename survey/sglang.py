"""Survey SGLang's model classes, as far as they are built on a CPU."""

import re
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from kvcalib import KvcalibError
from kvcalib.checkpoint.contents import Checkpoint, open_checkpoint
from kvcalib.checkpoint.filenames import INDEX, SGLANG_SCALES
from kvcalib.engines import static_check
from kvcalib.engines.launch import Launch
from kvcalib.engines.sglang.launch import SCALE_FILE_FLAG
from kvcalib.engines.sglang.release import OTHER_NAME, SGLANG_1_0, SURVEY, surveyed_loaders
from kvcalib.engines.sglang.scale_file import scale_files
from kvcalib.scales import LayerScales
from testkit.engines import sglang_cases as cases
from testkit.models.checkpoints import write_json
from testkit.models.quantise import FORMS, Form, fp8, quantise
from testkit.models.tiny import edit_json

from .loader import Loader, run_module, with_loaders
from .probes import (
    COMPRESSED,
    Unsurveyed,
    grouped,
    outcome,
    own_output,
    probe,
    reason,
    remove,
    scales_of,
    write_table,
)

_FP8 = ("--kv-cache-dtype", "fp8_e4m3")
# K's names, each tried with V's, and then the names that no class holds.
_CACHE_NAMES = (
    "k_scale",
    "k_proj.k_scale",
    "attn.k_scale",
    "qkv_proj.k_scale",
    "kv_scale",
    "k_proj.output_scale",
    "attn_mqa.k_scale",
)
_OTHER_NAMES = (
    "q_scale",
    "attn.q_scale",
    "q_proj.output_scale",
    "prob_output_scale",
    "k_proj.k_bias",
    OTHER_NAME,
)
_OUTSIDE_TOWERS = "^(?!.*(visual|vision|audio))"
# A tiny model's experts are narrower than the usual block.
_SMALL_BLOCKS = Form(
    FORMS["fp8-block"].config | {"weight_block_size": [16, 16]},
    partial(fp8, tile=(16, 16), role="weight_scale_inv"),
)


def survey(python: Path, scratch: Path, loaders: list[Loader]) -> dict[str, Any]:
    registry = [loader("every-model") for loader in loaders][-1]["architectures"]
    unbuilt = run_module(python, "survey.build", scratch / "models", given=" ".join(registry))
    flags = run_module(python, "survey.flags", "sglang")
    entries, sources = {}, {}
    unconfirmed = {name: why for name, why in unbuilt.items() if why}

    def one(loader: Loader, name: str) -> None:
        try:
            source = _source(loader, scratch, name)
            entries[name], sources[name] = survey_class(loader, source), source
        except KvcalibError:
            unconfirmed[name] = "kvcalib finds no decoder with a KV cache in it"
        except Unsurveyed as why:
            unconfirmed[name] = str(why)

    def save() -> dict[str, Any]:
        own = {"loaders": grouped(entries), "unconfirmed": dict(sorted(unconfirmed.items()))}
        write_table(SURVEY, table := {"version": SGLANG_1_0.version, "flags": flags, "own": own})
        surveyed_loaders.cache_clear()
        return table

    with_loaders(loaders, one, [name for name in registry if not unbuilt[name]])
    save()
    faults = zip(sources, with_loaders(loaders, _confirm, list(sources.values())), strict=True)
    unconfirmed |= {name: f"against the prediction, {fault}" for name, fault in faults if fault}
    return save()


def _source(loader: Loader, scratch: Path, name: str) -> Checkpoint:
    """Where the tiny model lacks a published key, the differential test's own model serves."""
    folder = scratch / "models" / name
    is_tested = name in SGLANG_1_0.tested_architectures
    if is_tested and not loader(["--model-path", str(folder), *_FP8])["loads"]:
        return small_model(name, scratch / "cases" / name)
    return open_checkpoint(folder)


def small_model(name: str, folder: Path) -> Checkpoint:
    remove(folder)
    own = next(key for key, model in cases.MODELS.items() if model.architecture == name)
    cases.build(cases.Case(own, "plain", "none"), folder)
    (folder / "model-1.safetensors").rename(folder / "model.safetensors")
    (folder / INDEX).unlink()
    return open_checkpoint(folder)


def survey_class(loader: Loader, source: Checkpoint) -> dict[str, Any]:
    layers = source.decoder.attention.keys()
    plain = loader(["--model-path", source.name, *_FP8])
    if not plain["loads"]:
        raise Unsurveyed(f"its tiny model does not load: {reason(plain['error'])}")
    if set(map(int, plain["scales"][0])) != layers:
        raise Unsurveyed("kvcalib finds other attention layers in it than SGLang builds")
    traits, seen = (
        {"reads-file"} if plain["reads_file"] and _reads_file(loader, source) else set(),
        {},
    )
    for name in _CACHE_NAMES:
        seen[name], cache = _outcome(loader, source, name)
        traits |= {"needs-flag"} if cache not in (None, "fp8_e4m3") else set()
    stops = _stopping(loader, source, COMPRESSED, _OTHER_NAMES)
    seen |= {name: "stops" if name in stops else "drops" for name in _OTHER_NAMES}
    if "q_scale" in stops and not _stopping(loader, source, COMPRESSED, ["q_scale"], 1.0):
        traits.add("forgives-one")
    held = next((name for name in seen if seen[name] == "holds"), None)
    is_wrapped = "text_config" in source.config
    if held and is_wrapped and _outcome(loader, source, held, nested=True)[0] != "holds":
        traits.add("flat-config")
    if renames_scales(loader, source):
        traits.add("renames-scales")
    bare = _stopping(loader, source, "none", [*seen])
    return {"scales": seen, "stops_bare": bare, "traits": sorted(traits)}


def renames_scales(loader: Loader, source: Checkpoint) -> bool:
    """Then no tensor reaches the scales of block-FP8 weights."""
    with tempfile.TemporaryDirectory(dir=Path(source.name).parent) as scratch:
        with np.errstate(invalid="ignore"):  # its weights are all zero
            folder = quantise(source.name, scratch, _SMALL_BLOCKS, only=_OUTSIDE_TOWERS).folder
        unset = loader(["--model-path", str(folder), *_FP8]).get("unset", ())
    return any(re.search(rf"{_OUTSIDE_TOWERS}.*\.qkv_proj\.weight_scale_inv", n) for n in unset)


def _reads_file(loader: Loader, source: Checkpoint) -> bool:
    """A class may inherit `load_kv_cache_scales` for a model that cannot follow it."""
    scales = [LayerScales(layer, (0.5,), (0.5,)) for layer in source.decoder.attention]
    with probe(source, "none", {}) as folder:
        write_json(
            file := folder / "scales.json", scale_files(source.decoder, scales)[SGLANG_SCALES[1]]
        )
        report = loader(["--model-path", str(folder), *_FP8, SCALE_FILE_FLAG, str(file)])
    return report["loads"] and all(pair == [0.5, 0.5] for pair in report["scales"][0].values())


def _outcome(
    loader: Loader, source: Checkpoint, name: str, nested: bool = False
) -> tuple[str, str | None]:
    """What becomes of K's and V's scales under this name, and the cache that `auto` gives."""

    def nest(config: dict[str, Any]) -> None:
        config["text_config"]["quantization_config"] = config.pop("quantization_config")

    spelling = {"k": name} | ({} if name == "kv_scale" else {"v": name.replace("k_", "v_")})
    with probe(source, COMPRESSED, spelling) as folder:
        if nested:
            edit_json(folder / "config.json", nest)
        report = loader(["--model-path", str(folder)])
    if not report["loads"]:
        return "stops", None
    held, meant = {int(n): pair for n, pair in report["scales"][0].items()}, scales_of(source)
    outcomes = {
        outcome({n: held[n][i] for n in held}, meant, kind) for i, kind in enumerate(spelling)
    }
    if None in outcomes or len(outcomes) > 1:
        raise Unsurveyed("only some of its layers hold their scales")
    return outcomes.pop(), report["kv_cache_dtype"]


def _stopping(
    loader: Loader, source: Checkpoint, method: str, names: Sequence[str], value: float = 0.5
) -> list[str]:
    """The names that it raises on. Most classes take them all, which one load shows."""
    with probe(source, method, {}, dict.fromkeys(names, value)) as folder:
        if loader(["--model-path", str(folder)])["loads"]:
            return []
    return [name for name in names if len(names) == 1 or _stopping(loader, source, method, [name])]


def _confirm(loader: Loader, source: Checkpoint) -> str | None:
    """The printed command, on kvcalib's own output or, where it writes none, on the source."""
    with own_output(source, "sglang") as result:
        engines = (
            result.engines if result else static_check(source, ["sglang"], Launch()).predictions
        )
        ours = engines["sglang"]
        report = loader(["--model-path", ours.command.model, *ours.command.arguments()])
    if report["loads"] != ours.loads:
        return f"it {'loads' if report['loads'] else 'stops'}: {reason(report['error'] or '')}"
    if not ours.loads or (source.decoder.is_mla and ours.scale_route == "ignored"):
        return None  # MLA's default backend ignores whatever the loader holds
    predicted = {str(used.layer): [*used.k_scale, *used.v_scale] for used in ours.layers}
    if report["kv_cache_dtype"] != ours.kv_cache_dtype:
        return f"its cache is {report['kv_cache_dtype']}"
    return None if predicted == report["scales"][0] else "it holds other scales"
