"""The lines in the engines' own recipes get the right verdict, and few of them a doubt."""

import os
import shlex
from contextlib import closing
from functools import cache
from pathlib import Path

import pytest
import yaml

import kvcalib
from survey.loader import Loader
from tests.engines.recipe_models import save_source, with_scales
from tests.oracles.vllm import vllm_errors
from tests.support.runs import codes

RECIPES = yaml.safe_load(Path(__file__).with_name("recipe_lines.yaml").read_text())
# The loaders' environments lack torchvision, mistral_common and a GPU's formats.
NOT_INSTALLED = ("failed to be inspected", "ModuleNotFoundError", "quantization method: mxfp4")
every_case = pytest.mark.skipif(
    os.environ.get("KVCALIB_DIFFERENTIAL") != "all", reason="KVCALIB_DIFFERENTIAL is not `all`"
)


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    """A recipe's checkpoint, and the words of its line."""
    source = cache(lambda name: save_source(tmp_path_factory.mktemp("source"), name))
    model = cache(lambda name, to: with_scales(source(name), tmp_path_factory.mktemp(to), to))

    def of(engine, recipe):
        folder, words = model(recipe["model"], engine), shlex.split(recipe["line"])
        if "config" in recipe:
            file = tmp_path_factory.mktemp("config") / "serve.yaml"
            file.write_text(yaml.safe_dump(recipe["config"]))
            words += ["--config", str(file)]
        cache_flag = ["--kv-cache-dtype", "fp8" if engine == "vllm" else "fp8_e4m3"]
        return str(folder), [*cache_flag, *words]

    return of


@pytest.mark.parametrize(
    ("engine", "recipe"),
    [(engine, recipe) for engine in RECIPES for recipe in RECIPES[engine]],
    ids=lambda value: Path(value["from"]).stem if isinstance(value, dict) else value,
)
def test_it_gets_these_errors_and_doubts_and_no_other(launch, engine, recipe, monkeypatch):
    monkeypatch.setenv(recipe.get("environment", "UNUSED"), "1")
    folder, words = launch(engine, recipe)
    target = {"engine": engine, "gpu": recipe.get("gpu", "h100")}
    result = kvcalib.verify(folder, static=True, engine_args=words, **target)
    assert codes(result) | codes(result, "doubt") == set(recipe.get("codes", ()))


def disagreements(recipes, errors):
    return [
        (recipe["line"], error)
        for recipe, error in zip(recipes, errors, strict=True)
        if bool(error) != ("load-failure" in recipe.get("codes", ()))
        and not any(lack in str(error) for lack in NOT_INSTALLED)
    ]


@every_case
@pytest.mark.slow
@pytest.mark.parametrize("variable", [None, "VLLM_ALLOW_LONG_MAX_MODEL_LEN"])
def test_the_real_vllm_stops_on_the_same_ones(launch, variable, monkeypatch):
    monkeypatch.setenv(variable or "UNUSED", "1")
    recipes = [recipe for recipe in RECIPES["vllm"] if recipe.get("environment") == variable]
    launches = [launch("vllm", recipe) for recipe in recipes]
    errors = vllm_errors([folder, *words] for folder, words in launches)
    assert disagreements(recipes, errors) == []


@every_case
@pytest.mark.slow
def test_the_real_sglang_stops_on_the_same_ones(launch, tmp_path):
    if not (python := os.environ.get("KVCALIB_SGLANG_PYTHON")):
        pytest.skip("KVCALIB_SGLANG_PYTHON is not set")
    recipes = [recipe for recipe in RECIPES["sglang"] if "draft-model-path" not in recipe["line"]]
    launches = [launch("sglang", recipe) for recipe in recipes]
    with closing(Loader(Path(python), "sglang", tmp_path / "log")) as real:
        errors = [real({"config": ["--model-path", folder, *words]}) for folder, words in launches]
    assert disagreements(recipes, errors) == []
