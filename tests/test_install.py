"""The package as users get it: from a wheel and from a git URL, away from the checkout."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
SOURCES = {"kvcalib": "kvcalib", "cli": "kvcalib/cli", "recipes": "kvcalib/recipes"}


def call(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def pip(command, *arguments):
    return call(
        sys.executable, "-m", "pip", command, "--no-deps", "--no-build-isolation", *arguments
    )


def from_wheel(project):
    pip("wheel", "--wheel-dir", project / "dist", project)
    return next((project / "dist").glob("*.whl"))


def from_git(project):
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.com")
    for command in (("init",), ("add", "."), (*identity, "commit", "-m", "Test")):
        call("git", *command, cwd=project)
    return f"git+{project.as_uri()}"


@pytest.mark.parametrize("package", [from_wheel, from_git])
def test_an_installed_copy_is_whole_and_runs_the_main_job(tiny_llama, tmp_path, package):
    project, site = tmp_path / "project", tmp_path / "site"
    for folder in SOURCES:
        shutil.copytree(
            ROOT / folder, project / folder, ignore=shutil.ignore_patterns("__pycache__")
        )
    for file in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / file, project)
    expected = {
        Path(target, file.relative_to(project / folder))
        for folder, target in SOURCES.items()
        for file in (project / folder).rglob("*.*")
    }
    pip("install", "--no-compile", "--target", site, package(project))
    assert {file.relative_to(site) for file in (site / "kvcalib").rglob("*.*")} == expected
    assert {entry.name.partition("-")[0] for entry in site.iterdir()} == {"bin", "kvcalib"}

    away = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    assert str(site) in call(
        sys.executable, "-c", "import kvcalib; print(kvcalib.__file__)", **away
    )
    job = ("calibrate", tiny_llama, "-o", "out", "--recipe", "quick", "--context", 128, "--json")
    job += ("--allow", "nonsense-model")  # its weights are random
    report = json.loads(call(site / "bin" / "kvcalib", *job, "--report", "out.html", **away))
    assert report["ok"] and report["quality"]["tokens"] > 0
    assert "<svg" in (tmp_path / "out.html").read_text()
