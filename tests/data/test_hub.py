"""A stand-in hub: the real `load_dataset` streams a local folder laid out as a repository."""

import pytest

from kvcalib.commands.recipe import load_recipe, recipe_json
from kvcalib.data.sources import resolve

datasets = pytest.importorskip("datasets")

CARD = """---
configs:
- config_name: en
  default: true
  data_files:
  - {split: train, path: train.jsonl}
  - {split: test, path: test.jsonl}
- config_name: big
  data_files:
  - {split: only, path: [big.jsonl, broken.jsonl]}
---
"""


@pytest.fixture(autouse=True)
def calls(monkeypatch, save):
    folder, load, calls = save(CARD, "repo/README.md").parent, datasets.load_dataset, []
    save([{"text": "from train"}], "repo/train.jsonl")
    save([{"text": "from test"}], "repo/test.jsonl")
    save([{"text": str(n)} for n in range(2000)], "repo/big.jsonl")
    save("{ broken", "repo/broken.jsonl")

    def load_dataset(repository, config, *, revision, **options):
        calls.append((repository, revision, options["streaming"]))
        if repository != "org/set":
            raise ConnectionError(f"Couldn't reach {repository}")
        return load(str(folder), config, **options)

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    return calls


@pytest.mark.parametrize(
    ("source", "split", "revision"),
    [
        ("org/set", "train", None),
        ("hf:org/set:en:test@v1", "test", "v1"),
        ("org/set::test", "test", None),
    ],
)
def test_config_split_and_revision(source, split, revision, calls, read, texts):
    assert texts(read(source)) == [f"<s>from {split}"]
    assert calls == [("org/set", revision, True)]


def test_the_stream_is_left_before_its_end(read, refusal, save):
    head = save([{"text": str(n)} for n in range(1000)])
    assert read("org/set:big", samples=8).sha256() == read(head, samples=8).sha256()
    assert "Cannot read hf:org/set:big" in refusal("org/set:big", samples=512)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("org/set:fr", "'en', 'big'"),
        ("org/set:en:dev", "'train', 'test'"),
        ("org/gone", "HF_TOKEN"),
        ("hf:set", "OWNER/NAME"),
    ],
)
def test_failures_are_explained(source, cause, refusal):
    assert cause in refusal(source)


@pytest.mark.parametrize("source", ["data/rows.jsonl", "repo/rows", "rows", "./org/set"])
def test_a_mistyped_path_is_not_sent_to_the_hub(source, calls, refusal, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    assert "No such file" in refusal(source)
    assert not calls


def test_a_record_keeps_hub_ids_and_no_paths(tmp_path):
    recipe = load_recipe(None, {"data": ["org/set:en", tmp_path / "a.csv"]})
    assert recipe_json(recipe)["data"] == ["hf:org/set:en", "a.csv"]
    assert resolve("hf:repo/rows", tmp_path) == "hf:repo/rows"
