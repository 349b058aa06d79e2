"""Survey one release of vLLM: its selector on each GPU, its classes, and how it reads configs."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from kvcalib.checkpoint import names
from kvcalib.checkpoint.contents import open_checkpoint
from kvcalib.checkpoint.formats import quant_method
from kvcalib.engines import static_check
from kvcalib.engines.launch import Launch, minor_of
from kvcalib.engines.line import with_line
from kvcalib.engines.vllm import surveys
from kvcalib.engines.vllm.weights import activation_of
from kvcalib.findings import passes
from kvcalib.options import GPUS
from testkit.engines import vllm_cases

from .loader import WORKERS, Loader, run_module, with_loaders
from .probes import COMPRESSED, grouped, own_output, probe, remove, scales_of, write_table
from .vllm_classes import Subject, Unsurveyed, disagreement, survey_class

Table = dict[str, Any]

_CLASSES = {"own": "auto", "transformers": "transformers"}
_OWN_NAMES = {
    COMPRESSED: names.ON_MODULE,
    "fp8": names.ON_MODULE,
    "modelopt": names.ON_PROJECTION,
    "quark": names.AS_OUTPUT,
}


def survey(python: Path, scratch: Path, loaders: list[Loader]) -> Table:
    table: Table = run_module(python, "survey.about")
    registry = table.pop("registry").split()
    models = scratch / "models"
    unbuilt = run_module(python, "survey.build", models, given=" ".join(registry))
    subjects = {}
    folders = [models / name for name in registry if not unbuilt[name]]
    with ThreadPoolExecutor(WORKERS) as pool:
        answers = pool.map(lambda gpu: run_module(python, "survey.backends", gpu), GPUS)
        parser = pool.submit(run_module, python, "survey.flags", "vllm")
        tables = {}
        for classes, model_impl in _CLASSES.items():
            tables[classes], subjects[classes] = _classes(loaders, folders, model_impl)
        gpus = dict(zip(GPUS, answers, strict=True))
    table |= {key: " ".join(gpus["h100"][key]) for key in ("caches", "backends")}
    table["gpus"] = {
        gpu: {key: own[key] for key in ("order", "takes")} for gpu, own in gpus.items()
    }
    table |= {"parser": parser.result(), **tables}
    activations = {
        name: activation_of(each.source) for name, each in sorted(subjects["own"].items())
    }
    table["activations"] = {k: v for k, v in activations.items() if v not in (None, "silu")}
    table["own"]["unconfirmed"] |= {name: why for name, why in unbuilt.items() if why}
    table |= {"doubles_on_rocm": _doubled(subjects["own"]["LlamaForCausalLM"]), "doubts": {}}

    # From here on kvcalib predicts from the table, and the loader checks it.
    _save(table)
    engine = f"vllm=={table['version']}"
    for classes, own in subjects.items():
        faults = with_loaders(loaders, lambda at, s: _confirm(at, s, engine), list(own.values()))
        table[classes]["unconfirmed"] |= {
            name: f"against the prediction, {fault}"
            for name, fault in zip(own, faults, strict=True)
            if fault
        }
        table[classes]["unconfirmed"] = dict(sorted(table[classes]["unconfirmed"].items()))
    table["doubts"] = _doubts(loaders, scratch / "cases", engine)
    _save(table)
    return table


def _save(table: Table) -> None:
    name = ".".join(map(str, minor_of(table["version"])))
    write_table(surveys.FOLDER / f"{name}.json", table)
    surveys.releases.cache_clear()
    surveys.read_release.cache_clear()


def _classes(
    loaders: list[Loader], folders: list[Path], model_impl: str
) -> tuple[Table, dict[str, Subject]]:
    entries, subjects, unconfirmed = {}, {}, {}

    def one(loader: Loader, folder: Path) -> None:
        try:
            entries[folder.name], subjects[folder.name] = survey_class(loader, folder, model_impl)
        except Unsurveyed as why:
            unconfirmed[folder.name] = str(why)

    with_loaders(loaders, one, folders)
    return {"loaders": grouped(entries), "unconfirmed": unconfirmed}, subjects


def _doubled(llama: Subject) -> list[str]:
    """The formats whose scales the loader doubles where fp8 is e4m3fnuz."""
    stored = scales_of(llama.source)[0]["k"]
    reports = {m: llama.ask(m, spelling, fnuz=True) for m, spelling in _OWN_NAMES.items()}
    held = {m: report["by_layer"].get(0, {}).get("k_scale") for m, report in reports.items()}
    return [method for method in held if held[method] == [2 * stored]]


def _confirm(loader: Loader, subject: Subject, engine: str) -> str | None:
    """On kvcalib's own output or, where it writes none, on the source."""
    source = subject.source
    if subject.flags["model_impl"] == "transformers":
        words = ["--kv-cache-dtype", "fp8", "--model-impl", "transformers"]
        words += ["--language-model-only"] * ("language_model_only" in subject.flags)
        with probe(source, COMPRESSED, names.ON_MODULE) as folder:
            judgement = static_check(
                open_checkpoint(folder), [engine], with_line(Launch(), [engine], words)
            )
            return disagreement(subject, loader, folder, judgement.predictions["vllm"])
    with own_output(source, engine) as result:
        if result:
            return disagreement(subject, loader, result.output, result.engines["vllm"])
    ours = static_check(source, [engine], Launch()).predictions["vllm"]
    return disagreement(subject, loader, source.name, ours)


def _doubts(loaders: list[Loader], scratch: Path, engine: str) -> dict[str, str]:
    """The formats in which a Llama passes with no guess, and the loader does otherwise."""
    cases = [c for c in vllm_cases.all_cases() if (c.family, c.tp) == ("llama", 1)]
    remove(scratch)
    passed = {}
    for case in cases:
        vllm_cases.build(case, folder := scratch / str(case))
        checkpoint = open_checkpoint(folder)
        judgement = static_check(checkpoint, [engine], Launch(kv_cache_dtype=case.flag))
        if passes(judgement.findings) and not (ours := judgement.predictions["vllm"]).guesses:
            passed[case] = quant_method(checkpoint), ours

    def agrees(loader: Loader, case: vllm_cases.Case) -> bool:
        report = loader({"checkpoint": str(scratch / str(case)), "kv_cache_dtype": case.flag})
        ours = {
            used.layer: {f"{kind}_scale": list(used.of(kind)) for kind in "kvq"}
            for used in passed[case][1].layers
        }
        is_fp8 = all("fp8" in layer["kv_cache_dtype"] for layer in report["layers"].values())
        return is_fp8 and vllm_cases.loaded_scales(report) == ours

    doubts: dict[str, list[str]] = {}
    for case, agreed in zip(passed, with_loaders(loaders, agrees, list(passed)), strict=True):
        if not agreed:
            doubts.setdefault(passed[case][0], []).append(str(case))
    return {method: " ".join(some) for method, some in doubts.items()}
