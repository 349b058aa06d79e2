"""Fill released/ by running a release itself, which is taken from this clone's history.

    python -m tests.compatibility.record 41b5889|5f57274

Run it only to record a new job. Never edit released/ to make a test pass.
"""

import contextlib
import dataclasses
import inspect
import json
import re
import shutil
import subprocess
import sys
import tempfile
from importlib import import_module
from pathlib import Path

import torch
import typer
from safetensors.torch import load_file, save_file

FUNCTIONS = {
    "kvcalib": ("calibrate", "verify", "apply"),
    "kvcalib.attention": ("kernel_for", "paged_attention", "write_cache"),
    "kvcalib.attention.reference": ("paged_attention", "write_cache"),
}


def install_release(release, scratch):
    """Put the release ahead of the working tree on this process's path."""
    source, site = scratch / "release", scratch / "site"
    subprocess.run(["git", "archive", "-o", scratch / "release.tar", release], check=True)
    shutil.unpack_archive(scratch / "release.tar", source)
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-build-isolation"]
    subprocess.run([*pip, "--target", site, source], check=True)
    sys.path.insert(0, str(site))
    assert Path(import_module("kvcalib").__file__).is_relative_to(site)
    return source


def interface(source):
    kvcalib = import_module("kvcalib")
    errors = inspect.getmembers(import_module("kvcalib.errors"), inspect.isclass)
    commands = typer.main.get_command(import_module("kvcalib.cli.main").app).commands
    page = (source / "docs/findings.md").read_text()
    return {
        "exports": {name: import_module(name).__all__ for name in ("kvcalib", "kvcalib.attention")},
        "functions": {
            f"{module}.{name}": parameters(getattr(import_module(module), name))
            for module, names in FUNCTIONS.items()
            for name in names
        },
        "fields": {
            name: [field.name for field in dataclasses.fields(getattr(kvcalib, name))]
            for name in kvcalib.__all__
            if dataclasses.is_dataclass(getattr(kvcalib, name))
        },
        "errors": {name: error.code for name, error in errors if issubclass(error, Exception)},
        "flags": {name: flags(command) for name, command in commands.items()},
        "finding_codes": re.findall(r"^\| `([^`]+)` \|", page, re.MULTILINE),
    }


def parameters(function):
    every = inspect.signature(function).parameters.values()
    optional = [p for p in every if p.default is not p.empty]
    return {
        "positional": [p.name for p in every if p.kind is p.POSITIONAL_OR_KEYWORD],
        "keyword": [p.name for p in every if p.kind is p.KEYWORD_ONLY],
        "optional": [p.name for p in optional],
        "defaults": {p.name: p.default for p in optional if not callable(p.default)},
    }


def flags(command):
    spellings = (name for p in command.params for name in (*p.opts, *p.secondary_opts))
    return [name for name in spellings if name.startswith("-")]


def as_qwen3(base, folder):
    """The base fixture's weights as a Qwen3, which SGLang gives scales only through a side file."""
    shutil.copytree(base, folder)
    shards = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
    (folder / "model.safetensors").rename(folder / shards[0])
    names = [f"model.layers.{i}.self_attn.{kind}_norm.weight" for i in (0, 1) for kind in "qk"]
    norms = {name: torch.ones(32, dtype=torch.bfloat16) for name in names}
    save_file(norms, folder / shards[1], metadata={"format": "pt"})
    weight_map = {name: shard for shard in shards for name in load_file(folder / shard)}
    index = {"metadata": {}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    config = json.loads((folder / "config.json").read_text())
    config |= {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3"}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def write_outputs(jobs):
    """Write each output in the current folder, and return the engines that each was written for."""
    kvcalib, short = jobs.kvcalib, jobs.SHORT | {"no_verify": True}
    qwen3 = as_qwen3(jobs.BASE, Path("qwen3"))
    results = [
        kvcalib.calibrate(jobs.BASE, "search", **short),
        kvcalib.calibrate(jobs.BASE, "amax", method="amax", headroom=1.5, seed=3, **short),
        kvcalib.calibrate(jobs.BASE, "per-head", granularity="head", **short),
        kvcalib.calibrate(jobs.BASE, "align", align=True, **short),
        kvcalib.calibrate(qwen3, "side-file", engine=jobs.ENGINES, **short),
        kvcalib.apply("search", jobs.CHECKPOINTS / "llmc-fp8-weights", "apply"),
    ]
    return {result.output.name: list(result.engines) for result in results}


def write_later_outputs(jobs):
    """What 5f57274 added: fingerprints, verdicts, cards, hashes of rows, and fits."""
    data = jobs.write_rows(Path("patients.jsonl"), seed=0)
    jobs.kvcalib.calibrate(jobs.BASE, "checked", data=data, **jobs.SHORT)
    jobs.kvcalib.apply("checked", jobs.BASE, "checked-apply")
    jobs.kvcalib.calibrate(jobs.BASE, "fit", fit=True, **jobs.SHORT)
    return ["checked", "checked-apply", "fit"]


def keep_output(jobs, name, engines):
    """Copy an output into released/, but for the files that a fixture already has."""
    fixtures = {file.read_bytes(): file for file in sorted(jobs.CHECKPOINTS.glob("*/*"))[::-1]}
    kept, fixture_files = shutil.copytree(name, jobs.RELEASED / "outputs" / name), {}
    for file in sorted(kept.iterdir()):
        if twin := fixtures.get(file.read_bytes()):
            fixture_files[file.name] = str(twin.relative_to(jobs.CHECKPOINTS))
            file.unlink()
    return {
        "fixture_files": fixture_files,
        "verdicts": {engine: jobs.static_verdict(name, engine) for engine in engines},
        "kl": jobs.measured(name, Path()).quality.kl,
    }


def record(release, source):
    jobs = import_module("tests.compatibility.jobs")

    def save(name, document):
        # One line for each list of plain values keeps the files short.
        text = json.dumps(document, indent=1)
        text = re.sub(r"\[\n[^][{}]*\]", lambda match: json.dumps(json.loads(match[0])), text)
        (jobs.RELEASED / f"{name}.json").write_text(text.replace(str(jobs.BASE), "base") + "\n")

    if release == "5f57274":
        outputs = write_later_outputs(jobs)
        save(
            "outputs",
            jobs.recorded("outputs") | {n: keep_output(jobs, n, ["vllm"]) for n in outputs},
        )
        return
    shutil.rmtree(jobs.RELEASED, ignore_errors=True)
    only_yaml = shutil.ignore_patterns("*.py", "__pycache__")
    shutil.copytree(source / "recipes", jobs.RELEASED / "recipes", ignore=only_yaml)
    save("interface", interface(source))
    save("outputs", {name: keep_output(jobs, name, e) for name, e in write_outputs(jobs).items()})
    recipes = sorted((jobs.RELEASED / "recipes").iterdir())
    save("recipes", {file.stem: jobs.recipe_in_effect(file, Path(file.name)) for file in recipes})
    results = jobs.results_of_each_kind("search", Path())
    save("results", {name: result.to_json() for name, result in results.items()})
    verdicts = {
        name: {e: jobs.static_verdict(jobs.CHECKPOINTS / name, e) for e in jobs.ENGINES}
        for name in jobs.PEERS
    }
    save("verdicts", verdicts)
    folders = {name: Path(tempfile.mkdtemp(dir=".")) for name in jobs.MODELS}
    save("scales", {name: jobs.calibrated_scales(name, folder) for name, folder in folders.items()})


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        source = install_release(sys.argv[1], Path(scratch))
        with contextlib.chdir(scratch):
            record(sys.argv[1], source)
