import cProfile
import json
import pstats
import tracemalloc
from collections import Counter
from dataclasses import replace
from importlib.resources import files

import pytest

import kvcalib
from kvcalib.checkpoint.contents import open_checkpoint
from kvcalib.commands.recipe import load_recipe, recipe_json
from kvcalib.data.encode import Encoder
from kvcalib.data.held_out import rows_to_prove_on, rows_to_verify_on
from kvcalib.data.select import calibration_rows
from kvcalib.errors import DataError
from kvcalib.options import Recipe
from testkit.models.checkpoints import base_model
from testkit.models.tiny import save_model


def numbered(count, tag=0):
    return [{"input_ids": [tag, *divmod(n, 256)]} for n in range(count)]


def numbers(rows):
    return [int(row[1]) * 256 + int(row[2]) for row in rows.rows]


def both_parts(encoder, recipe, on_gpu=False, reach=64):
    rows, spare = calibration_rows(encoder, recipe, on_gpu, spare=64)
    return rows, rows_to_prove_on(encoder, recipe, rows, spare, on_gpu, reach)


def test_the_sample_is_seeded_and_spans_the_file(read, save):
    path = save(numbered(4000))
    sample = numbers(read(path, samples=400))
    assert sample == numbers(read(path, samples=400)) != numbers(read(path, samples=400, seed=1))
    assert len(set(sample)) == 400
    assert min(Counter(n // 1000 for n in sample)[quarter] for quarter in range(4)) > 70


def test_sources_share_equally_until_one_runs_out(read, save):
    sizes = {"a": 3000, "b": 60, "c": 10}
    paths = [save(numbered(size, ord(name)), name) for name, size in sizes.items()]
    rows = read(*paths, samples=100)
    assert Counter(chr(row[0]) for row in rows.rows) == {"a": 45, "b": 45, "c": 10}
    assert rows.origin == "a (45), b (45), c (10)"


def test_held_out_rows_are_others_and_do_not_move_the_sample(encoder, read, save):
    path = save(numbered(60))
    recipe = Recipe(data=path, samples=40)
    rows, held_out = both_parts(encoder, recipe)
    own = sum(spans[0][2] == "rows.jsonl" for spans in held_out.spans)
    rest = replace(held_out, rows=held_out.rows[:own])
    assert len(rest.rows) == 16 and not set(numbers(rows)) & set(numbers(rest))
    assert rows.sha256() == read(path, samples=40).sha256()
    later = rows_to_verify_on(encoder, Recipe(data=path, samples=16), False, 3)
    assert len(later.rows) == 16 and not set(numbers(rows)) & set(numbers(later))


def test_a_copy_of_a_calibration_row_is_not_held_out(encoder, save):
    recipe = Recipe(data=save(numbered(30)), samples=4, max_length=2)
    assert both_parts(encoder, recipe)[1].origin == "the built-in held-out text"


def test_rows_used_skipped_and_cut_are_counted(read, save):
    rows = read(save([{"text": "a" * 9}, None, {"text": ""}, {"text": "abc"}]), max_length=4)
    assert str(rows) == "8 tokens in 2 rows of rows.jsonl (2 skipped as blank, 1 cut short)"


def test_a_length_beyond_the_context(read, save, refusal):
    path = save([{"input_ids": [1] * 131_072}])
    assert read(path).longest == 512
    assert "context of 512" in refusal(path, max_length=513)


@pytest.mark.parametrize(("content", "cause"), [("", "empty"), ('\n{"text": " "}\n', "only blank")])
def test_no_rows_stop_the_run_with_nothing_written(content, cause, save, tmp_path):
    path = save(content)
    with pytest.raises(DataError, match=cause):
        kvcalib.calibrate(base_model("llama"), tmp_path / "out", data=path, device="cpu")
    assert list(tmp_path.iterdir()) == [path]


def test_a_million_ids_are_read_without_a_call_for_each(read, save, tmp_path):
    model = save_model(tmp_path / "model", max_position_embeddings=2048)
    encoder = Encoder(open_checkpoint(model))
    path = save((json.dumps({"input_ids": list(range(256)) * 8}) + "\n") * 512)
    with cProfile.Profile() as profile:
        assert read(path, encoder=encoder).tokens == 512 * 2048
    assert pstats.Stats(profile).total_calls < 512 * 2048 / 10


def test_memory_does_not_grow_with_the_file(read, save):
    def peak(rows):
        path = save((json.dumps({"text": "word " * 400}) + "\n") * rows)
        tracemalloc.start()
        try:
            read(path, samples=32)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(1)  # loads the tokenizer
    assert peak(4000) < 1.2 * peak(400)


def test_the_corpus_is_varied_and_its_halves_share_no_text():
    passages = []
    for part in ("calibration", "heldout"):
        text = (files("kvcalib.data") / "corpus" / f"{part}.jsonl").read_text("utf-8")
        rows = [json.loads(line) for line in text.split("\n") if line]
        assert {r["kind"] for r in rows} == {
            "prose",
            "chat",
            "code",
            "math",
            "json",
            "multilingual",
        }
        said = [r.get("text") or " ".join(m["content"] for m in r["messages"]) for r in rows]
        assert len(set(said)) == len(said)
        words = " ".join(said).split()
        passages.append({tuple(words[n : n + 12]) for n in range(len(words) - 11)})
    assert not passages[0] & passages[1]


@pytest.mark.hub
def test_the_corpus_is_large_enough():
    encoder = Encoder(open_checkpoint("HuggingFaceTB/SmolLM2-135M-Instruct"))
    rows, held_out = both_parts(encoder, Recipe(), on_gpu=True, reach=8192)
    assert rows.tokens >= 30_000 and held_out.distinct_tokens >= 30_000
    assert [len(row) for row in held_out.rows].count(8192) == 4


@pytest.mark.hub
@pytest.mark.parametrize("lead", ["", " " * 40_000], ids=["dense", "few tokens in its start"])
def test_a_long_text_starts_with_the_tokens_of_the_whole(lead, read, save):
    encoder = Encoder(open_checkpoint("HuggingFaceTB/SmolLM2-135M-Instruct"))
    text = lead + (files("kvcalib.data") / "corpus" / "heldout.jsonl").read_text("utf-8")
    rows = read(save([{"text": text}]), encoder=encoder)
    assert (rows.rows[0].tolist(), rows.cut) == (encoder.tokenizer(text)["input_ids"][:2048], 1)


@pytest.mark.parametrize("recorded_on_gpu", [True, False])
def test_a_record_gives_its_rows_on_another_device(recorded_on_gpu, save, tmp_path):
    model = save_model(tmp_path / "model", max_position_embeddings=2048)
    encoder = Encoder(open_checkpoint(model))

    def rows(recipe, on_gpu):
        return calibration_rows(encoder, recipe, on_gpu)[0]

    first = rows(Recipe(), recorded_on_gpu)
    tokens = {"rows": len(first.rows), "sha256": first.sha256()}
    record = {"format_version": 1, "recipe": recipe_json(Recipe()), "tokens": tokens}
    again = load_recipe(save(json.dumps(record), "kvcalib.json"), {})
    assert rows(Recipe(), not recorded_on_gpu).sha256() != first.sha256()
    assert rows(again, not recorded_on_gpu).sha256() == first.sha256()
