import json
import random

import pytest

import kvcalib
from kvcalib.commands.recipe import check_tokens, load_recipe, recipe_json, shipped_recipes
from kvcalib.errors import OptionError
from kvcalib.options import Recipe
from testkit.models.checkpoints import base_model

SHIPPED = {
    "best": Recipe(align=True),
    "default": Recipe(),
    "fit": Recipe(fit=True),
    "long-context": Recipe(samples=32, max_length=32768),
    "per-head": Recipe(granularity="head"),
    "portable": Recipe(engine=("vllm", "sglang")),
    "quick": Recipe(samples=6, max_length=256, headroom=4),
}


@pytest.mark.parametrize("name", sorted(SHIPPED.keys() | shipped_recipes().keys()))
def test_a_shipped_recipe_loads_and_shows_its_command(name):
    assert load_recipe(name, {}) == SHIPPED[name]
    assert "kvcalib calibrate MODEL" in shipped_recipes()[name]


CLEAN = "samples: 10\nmax_length: 64\nheadroom: 1.5\nengine: [vllm, sglang]\n"
RECORD = {
    "format_version": 1,
    "recipe": recipe_json(Recipe(headroom=3)),
    "compute_dtype": "bfloat16",
    "tokens": {"rows": 20, "sha256": "abc"},
}


@pytest.fixture
def load(tmp_path):
    def load(content, name="recipe.yaml", **overrides):
        content = json.dumps(content) if isinstance(content, dict) else content
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return load_recipe(tmp_path / name, overrides)

    return load


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n\r\n"),
        "---\n" + CLEAN.replace("_", "-") + "seed:\n",
        CLEAN.replace("10", "010"),
        CLEAN.encode("utf-16"),
    ],
)
def test_a_recipe_as_people_save_it(content, load):
    assert load(content) == Recipe(
        samples=10, max_length=64, headroom=1.5, engine=("vllm", "sglang")
    )


def test_flags_win_unless_unset(load):
    recipe = load("samples: 10\nseed: 3\nalign: true", samples=None, seed=0, align=False)
    assert recipe == Recipe(samples=10)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("headrom: 2", "'headrom'. Did you mean headroom?"),
        ("Samples: 2", "Did you mean samples?"),
        ("quant_stage:\n  quant_modifiers:\n    GPTQModifier: {}", "for llm-compressor"),
        (
            "s:\n  m:\n    AWQModifier:\n      a: !!python/tuple [1]",
            "`kvcalib calibrate ITS_OUTPUT -o",
        ),
        ("recorded: 2", "unknown option"),
        ("seed: 1\nseed: 2", "'seed' is given twice"),
        ("max_length: 1\nmax-length: 2", "'max-length' is given twice"),
        ("samples: 1.024", "whole number"),
        ("samples: 1:30", "1:30"),
        ("headroom: 2,5", "'2,5'"),
        ("headroom: " + "9" * 400, "a number"),
        ("align: 'no'", "true or false"),
        ("granularity: channel", "tensor, head"),
        ("data: ''", "a name"),
        ("data: &a [x]\nengine: *a", "alias"),
        ("seed: !!bool x", "tag"),
        ("data: " + "[" * 30_000, "deeper than the limit of 8"),
        ("#" * 65_537, "limit of 65,536 bytes"),
        ("seed: 1\n---\nseed: 2", "single document"),
        ("My recipe\nseed: 1", "line 2"),
        ("seed: 1\nsamples:\xa02\n", "Line 2 has a no-break space"),
        ("samples:\xa02", "Line 1 has a no-break space"),
        ("seed: 1\nengine:\n\xa0\xa0- vllm\n", "Line 3 has a no-break space"),
        ("# é".encode("cp1252"), "not UTF-8"),
        ("", "no options"),
    ],
    ids=lambda value: repr(value)[:24],
)
def test_a_wrong_recipe_is_named(content, cause, load):
    with pytest.raises(OptionError, match=r"recipe\.yaml") as caught:
        load(content)
    assert cause in f"{caught.value} {caught.value.fix}"


def test_a_mistyped_name_gets_a_suggestion():
    with pytest.raises(OptionError) as caught:
        load_recipe("per_head", {})
    assert "Did you mean per-head?" in caught.value.fix


def test_data_is_taken_from_the_recipes_folder_but_a_flag_is_not(load, tmp_path):
    (tmp_path / "sets").mkdir()
    content = "data: [a.csv, sets/b, /c.txt, org/set:en]"
    assert load(content).data == (
        f"{tmp_path}/a.csv",
        f"{tmp_path}/sets/b",
        "/c.txt",
        "hf:org/set:en",
    )
    assert load(content, data="a.csv").data == ("a.csv",)


def test_a_record_is_a_recipe_through_apply_too(load):
    recipe = load(RECORD, "kvcalib.json")
    assert (recipe.headroom, recipe.dtype, recipe.recorded.builtin_rows) == (3, "bfloat16", 20)
    assert load({"format_version": 1, "calibration": RECORD}, "kvcalib.json") == recipe
    assert load(RECORD, "kvcalib.json", samples=30).recorded.builtin_rows is None
    with pytest.raises(OptionError, match="no calibration"):
        load({"format_version": 1, "calibration": None}, "kvcalib.json")


def test_a_record_keeps_hub_data_and_asks_for_local_data(load):
    def with_data(*data):
        return RECORD | {"recipe": {"data": data}}

    assert load(with_data("hf:org/set"), "kvcalib.json").data == ("hf:org/set",)
    with pytest.raises(OptionError, match=r"hf:org/set, a\.csv, and keeps no paths"):
        load(with_data("hf:org/set", "a.csv"), "kvcalib.json")
    assert load(with_data("a.csv"), "kvcalib.json", data="b.csv").data == ("b.csv",)


def test_other_tokens_than_the_records_are_a_warning(load):
    recipe = load(RECORD, "kvcalib.json")
    assert check_tokens(recipe, "abc") == check_tokens(Recipe(), "xyz") == []
    assert [(f.code, f.severity) for f in check_tokens(recipe, "xyz")] == [
        ("tokens-differ", "warning")
    ]


def test_an_output_reproduces_its_scales(tmp_path):
    def scales(name, **options):
        kvcalib.calibrate(
            base_model("llama"), tmp_path / name, device="cpu", no_verify=True, **options
        )
        return json.loads((tmp_path / name / "kvcalib.json").read_text())["layers"]

    data = tmp_path / "rows.jsonl"
    data.write_text("".join(json.dumps({"text": f"row {n**3}"}) + "\n" for n in range(40)))
    first = scales("first", data=data, samples=3, seed=5, headroom=3)
    assert scales("again", recipe=tmp_path / "first", data=data) == first
    assert scales("other", recipe=tmp_path / "first/kvcalib.json", data=data, seed=6) != first


def test_no_damage_to_a_recipe_gives_a_traceback(load):
    pieces = [*"[]{}:,-?&*!|>'\"#%@=~\\\n\t\0 0", "<<: ", "!!set ", "2024-13-45", ".nan", "1e999"]
    pieces += [
        '"\\0"',
        '"\\ud800"',
        '"\\UFFFFFFFF"',
        "null",
        "true",
        "[[]]",
        "{}",
        "hf:",
        "x" * 300,
    ]
    seeds = [(CLEAN + "data: [a.csv, org/set]\n", "recipe.yaml"), (json.dumps(RECORD), "r.json")]
    draw, loaded = random.Random(0), 0
    for _ in range(1000):
        text, name = draw.choice(seeds)
        for _ in range(draw.randint(1, 3)):
            start = draw.randrange(len(text))
            text = text[:start] + draw.choice(pieces) + text[start + draw.choice((0, 1, 4)) :]
        if draw.random() < 0.3:
            text, name = f"{draw.choice([*RECORD['recipe']])}: {draw.choice(pieces)}", "recipe.yaml"
        try:
            json.dumps(recipe_json(load(text, name)), allow_nan=False)
            loaded += 1
        except OptionError as error:
            assert error.fix, text
    assert 25 < loaded < 500


def test_turning_a_recipe_s_fit_off_drops_its_context(tmp_path):
    (tmp_path / "fit.yaml").write_text("fit: true\ncontext: 2048\n")
    assert load_recipe(tmp_path / "fit.yaml", {"fit": False}) == Recipe()
    assert load_recipe(tmp_path / "fit.yaml", {}).context == 2048
