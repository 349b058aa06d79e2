"""Ask vLLM's loader about one architecture, and then hold kvcalib's prediction to its answer."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, get_args

from kvcalib import KvcalibError
from kvcalib.checkpoint import names
from kvcalib.checkpoint.contents import Checkpoint, open_checkpoint
from kvcalib.engines.vllm.backends import needs_of
from kvcalib.engines.vllm.loading import parameter_of
from kvcalib.engines.vllm.release import Architecture, Outcome, Place, Setup
from kvcalib.prediction import Prediction

from .loader import Loader
from .probes import COMPRESSED, Unsurveyed, probe, reason

Report = dict[str, Any]

# The config that each question is put under, by its name in the test kit.
FORMS = {
    COMPRESSED: COMPRESSED,
    "fp8": "fp8",
    "modelopt": "modelopt",
    "quark": "quark",
    Setup.EXCLUDED: "quark-excluded",
    Setup.WEIGHTS_ONLY: "awq",
    Setup.NO_CONFIG: "none",
}
# Each name that some tool writes under an attention module. V's are tried with K's.
SUFFIXES = """
    k_scale attn.k_scale k_proj.k_scale qkv_proj.k_scale qkqkv_proj.k_scale k_proj.output_scale
    k_cache.scale kv_scale q_scale attn.q_scale q_proj.q_scale q_proj.output_scale q.scale
    prob_scale attn.prob_scale prob_output_scale k_zero_point q_zero_point attn.k_zero_point
    attn.q_zero_point k_proj.k_bias
""".split()  # noqa: SIM905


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
    setups = FORMS if model_impl == "auto" else [COMPRESSED]
    scales = {setup: _outcomes(subject, setup, traits) for setup in setups}
    entry = {"scales": {s: seen for s, seen in scales.items() if seen}, "traits": sorted(traits)}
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


def _outcomes(subject: Subject, setup: str, traits: set[str]) -> dict[Outcome, str]:
    """The names that meet each end. Empty if the config stops this model even without scales."""
    probes = _probes(subject.source)
    # compressed-tensors holds its scales in any cache, so one load also shows what `auto` gives.
    cache = "auto" if setup == COMPRESSED else "fp8"
    report = subject.ask(FORMS[setup], {}, cache=cache, probes=probes)
    if not report["loaded"]:
        traits |= {"plain-modelopt"} if setup == "modelopt" else set()
        return {"stops": " ".join(_asked(probes))} if setup == COMPRESSED else {}
    if cache == "auto" and not _caches(report) <= {"fp8", "fp8_e4m3"}:
        traits.add("needs-flag")
    seen: dict[str, set[Outcome | None]] = {name: set() for name in _asked(probes)}
    for name in probes:
        seen[names.as_k(name)].add(_outcome(name, report))
    alike = {
        end: " ".join(name for name, ends in seen.items() if ends == {end})
        for end in sorted(get_args(Outcome))
    }
    return {end: some for end, some in alike.items() if some}


def _probes(source: Checkpoint) -> dict[str, list[str]]:
    """The tensors that put each question, in every attention layer."""
    modules = source.decoder.attention
    suffixes = [*SUFFIXES, *(re.sub(r"\bk_", "v_", suffix) for suffix in SUFFIXES)]
    probes = {suffix: [f"{module}.{suffix}" for module in modules.values()] for suffix in suffixes}
    layer, module = max(modules.items())
    stem, _, leaf = module.rpartition(f".{layer}.")
    return probes | {
        Place.OTHER_NAME: [f"{module}.other.k_scale"],
        Place.OTHER_MODULE: [f"{stem}.{layer}.other.k_scale"],
        Place.OTHER_LAYER: [f"{stem}.999.{leaf}.k_scale"],
        Place.OTHER_PREFIX: [f"other.{module}.k_scale"],
    }


def _asked(probes: dict[str, list[str]]) -> list[str]:
    return list(dict.fromkeys(map(names.as_k, probes)))


def _outcome(name: str, report: Report) -> Outcome | None:
    """None if it fills only some layers, or another parameter than its name says."""
    if (filled := report["filled"][name]) is None:
        return "stops"
    if not filled:
        return "drops"
    scale = names.parse_scale_name(f"0.attention.{name}")
    layers, parameter = report["layers"].values(), scale and parameter_of(scale.role)
    if scale and scale.role == "offset":
        return "holds" if len(filled) == len(layers) else None
    if [path.rpartition(".")[2] for path in filled] != [parameter] * len(layers):
        return None
    unused = {layer.get(parameter) == [1.0] for layer in layers}
    return None if len(unused) > 1 else "drops" if unused.pop() else "holds"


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
