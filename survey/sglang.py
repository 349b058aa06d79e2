"""Survey SGLang's model classes, as far as they are built on a CPU."""

from pathlib import Path
from typing import Any

from kvcalib import KvcalibError
from kvcalib.checkpoint.contents import Checkpoint, open_checkpoint
from kvcalib.checkpoint.formats import compressed_tensors
from kvcalib.engines import static_check
from kvcalib.engines.launch import Launch
from kvcalib.engines.sglang import surveyed
from kvcalib.engines.sglang.v1_0 import SGLANG_1_0

from .loader import Loader, run_module, with_loaders
from .probes import (
    COMPRESSED,
    Unsurveyed,
    grouped,
    outcome,
    own_output,
    probe,
    reason,
    scales_of,
    write_table,
)

_FP8 = ("--kv-cache-dtype", "fp8_e4m3")


def survey(python: Path, scratch: Path, loaders: list[Loader]) -> dict[str, Any]:
    registry = [loader("every-model") for loader in loaders][-1]["architectures"]
    unbuilt = run_module(python, "survey.build", scratch / "models", given=" ".join(registry))
    entries, sources = {}, {}
    unconfirmed = {name: why for name, why in unbuilt.items() if why}

    def one(loader: Loader, name: str) -> None:
        try:
            source = open_checkpoint(scratch / "models" / name)
            entries[name], sources[name] = _entry(loader, source), source
        except KvcalibError:
            unconfirmed[name] = "kvcalib finds no decoder with a KV cache in it"
        except Unsurveyed as why:
            unconfirmed[name] = str(why)

    def save() -> dict[str, Any]:
        own = {"loaders": grouped(entries), "unconfirmed": dict(sorted(unconfirmed.items()))}
        write_table(surveyed.FILE, table := {"version": SGLANG_1_0.version, "own": own})
        surveyed.surveyed_loaders.cache_clear()
        return table

    with_loaders(loaders, one, [name for name in registry if not unbuilt[name]])
    save()
    faults = zip(sources, with_loaders(loaders, _confirm, list(sources.values())), strict=True)
    unconfirmed |= {name: f"against the prediction, {fault}" for name, fault in faults if fault}
    return save()


def _entry(loader: Loader, source: Checkpoint) -> dict[str, Any]:
    layers, meant = source.decoder.attention.keys(), scales_of(source)
    plain = loader(["--model-path", source.name, *_FP8])
    if not plain["loads"]:
        raise Unsurveyed(f"its tiny model does not load: {reason(plain['error'])}")
    if set(map(int, plain["scales"][0])) != layers:
        raise Unsurveyed("kvcalib finds other attention layers in it than SGLang builds")
    traits, seen = {"reads-file"} if plain["reads_file"] else set(), {}
    for spelling in compressed_tensors.FORMAT.spellings:
        with probe(source, COMPRESSED, {kind: spelling[kind] for kind in "kv"}) as folder:
            report = loader(["--model-path", str(folder)])
        if not report["loads"]:
            seen[spelling["k"]] = "stops"
            continue
        traits |= {"needs-flag"} if report["kv_cache_dtype"] != "fp8_e4m3" else set()
        held = {int(layer): pair for layer, pair in report["scales"][0].items()}
        k, v = (outcome({n: held[n][i] for n in held}, meant, kind) for i, kind in enumerate("kv"))
        if k is None or k != v:
            raise Unsurveyed("only some of its layers hold their scales")
        seen[spelling["k"]] = k
    with probe(source, COMPRESSED, {"q": "q_scale"}) as folder:
        seen["q_scale"] = "drops" if loader(["--model-path", str(folder)])["loads"] else "stops"
    return {"scales": seen, "traits": sorted(traits)}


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
