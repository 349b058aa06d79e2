"""An output can be published: nothing in it names or confirms the user's data."""

import hashlib
import json
import shutil

import numpy as np
import pytest

import kvcalib
from tests.support import runs


@pytest.fixture(scope="module")
def run(tiny_llama, tmp_path_factory):
    """A checked output, and its two sources of rows. The second lies in the model's folder."""
    root = tmp_path_factory.mktemp("private")
    model = shutil.copytree(tiny_llama, root / "model")
    data = [root / "oncology.jsonl", model / "oncology-too.jsonl"]
    for seed, file in enumerate(data):
        runs.write_rows(file, [40] * 12, seed)
    options = {"samples": 20, "seed": 3, "max_length": 32, "method": "amax", "device": "cpu"}
    return kvcalib.calibrate(model, root / "out", data=data, **options).output, data


@pytest.mark.slow
def test_an_output_names_no_data_and_confirms_no_row(run, tiny_llama, tmp_path):
    output, data = run
    rows = [json.loads(line)["input_ids"] for file in data for line in file.open()]
    ids = [np.array(row[:32], "<i4").tobytes() for row in rows]
    guesses = [
        hashlib.sha256(size + row).hexdigest()[:8] for row in ids for size in (b"", b" \0\0\0")
    ]
    for folder in (output, kvcalib.apply(output, tiny_llama, tmp_path / "moved").output):
        whole = b"".join(file.name.encode() + file.read_bytes() for file in folder.iterdir())
        private = ("oncology", str(output.parent), *guesses)
        assert [word for word in private if word.encode() in whole] == []


@pytest.mark.parametrize(("order", "used"), [([0, 1], 20), ([1, 0], 20), ([0], 10), ([1], 10)])
def test_calibration_rows_are_recognised_in_any_of_their_files(run, order, used):
    output, data = run
    result = runs.verified(output, data=[data[n] for n in order], samples=24, seed=7, max_length=40)
    assert runs.finding(result, "calibration-rows").message.endswith(f"left out: {used}.")


def test_a_source_of_a_few_rows_gets_no_digest_of_its_own(tiny_llama, tmp_path):
    data = [runs.write_rows(tmp_path / f"{n}.jsonl", [8] * n, n) for n in (1, 9)]
    output = runs.calibrated(tiny_llama, tmp_path / "out", data=data, samples=10)
    small, large = json.loads((output / "kvcalib.json").read_text())["tokens"]["sources"]
    assert small is None and large["rows"] == 9


def test_the_record_holds_no_path_secret_or_text(tiny_llama, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_confidential")
    data, recipe = tmp_path / "rows.jsonl", tmp_path / "recipe.json"
    data.write_text(json.dumps({"text": "a confidential sentence about a patient"}))
    recipe.write_text(json.dumps({"data": [str(data)]}))
    first = runs.calibrated(tiny_llama, tmp_path / "first", recipe=recipe)
    for output in (first, kvcalib.apply(first, tiny_llama, tmp_path / "second").output):
        text = (output / "kvcalib.json").read_text()
        assert "sha256" in text and not any(w in text for w in ("confidential", "/", "rows.jsonl"))


def test_data_under_the_name_of_a_models_file_is_not_copied(tiny_llama, tmp_path):
    data = shutil.copytree(tiny_llama, tmp_path / "model") / "NOTICE.txt"
    data.write_text("a private row")
    assert not (runs.calibrated(data.parent, tmp_path / "out", data=data) / data.name).exists()
