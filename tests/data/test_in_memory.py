import copy

import numpy as np
import pytest

from kvcalib.data.held_out import rows_to_verify_on
from kvcalib.data.sample import draw
from kvcalib.data.sources import local_paths, public_name, resolve
from kvcalib.errors import KvcalibError
from kvcalib.options import DataOptions

datasets = pytest.importorskip("datasets")


def row(n):
    return [
        {"text": f"text {n}", "messages": None},
        {"text": None, "messages": [{"role": "user", "content": f"chat {n}"}]},
        {"text": " ", "messages": None},
    ][n % 3]


ROWS = [row(n) for n in range(2000)]
FORMS = {
    "list": lambda rows: rows.to_list(),
    "Dataset": lambda rows: rows,
    "formatted": lambda rows: rows.with_format("numpy"),
    "transformed": lambda rows: rows.rename_column("text", "raw").with_transform(
        lambda batch: {"text": batch["raw"], "messages": batch["messages"]}
    ),
    "DatasetDict": lambda rows: datasets.DatasetDict(test=rows.take(1), train=rows),
    "IterableDataset": lambda rows: rows.to_iterable_dataset(),
    "mapped stream": lambda rows: rows.to_iterable_dataset().map(lambda row: row),
    "IterableDatasetDict": lambda rows: datasets.IterableDatasetDict(a=rows.to_iterable_dataset()),
}


def options(*data):
    return DataOptions(samples=8).model_copy(update={"data": tuple(map(resolve, data))})


@pytest.mark.parametrize("form", FORMS)
def test_rows_in_memory_give_the_sample_of_their_file(form, encoder, save):
    source = FORMS[form](datasets.Dataset.from_list(ROWS))
    rows = rows_to_verify_on(encoder, options(source), False, 64)
    saved = rows_to_verify_on(encoder, options(str(save(ROWS))), False, 64)
    assert (rows.sha256(), rows.skipped) == (saved.sha256(), saved.skipped)
    assert rows.origin == public_name(source) == "rows in memory"
    assert local_paths(source) == []


def test_arrays_and_tuples_are_lists():
    rows = [{"input_ids": np.array([1, 2, 0]), "attention_mask": (1, np.int64(1), 0)}]
    assert draw(options(rows))[0][0].content.value.tolist() == [1, 2]


def test_the_callers_rows_are_not_changed(encoder):
    rows = [{"messages": [{"role": "user", "content": "a"}], "system": "s", "response": "b"}]
    before = copy.deepcopy(rows)
    assert rows_to_verify_on(encoder, options(rows), False, 64).tokens > 3
    assert rows == before


def test_rows_in_memory_take_turns_with_files(save):
    drawn, _ = draw(options(ROWS, str(save(ROWS))))
    assert [public_name(row.source) for row in drawn] == ["rows in memory", "rows.jsonl"] * 4


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ({"text": "secret"}, "data is dict"),
        (iter(ROWS), "data is list_iterator"),
        (b"secret", "data is bytes"),
        ([{"text": "a"}, "secret"], "row 2 is str, not a dictionary"),
        ([], "is empty"),
        ([{"words": "secret"}], "row 1 has no known column"),
        (datasets.DatasetDict(a=datasets.Dataset.from_list(ROWS), b=None), "no train split"),
    ],
)
def test_other_objects_are_refused_without_their_content(source, cause):
    with pytest.raises(KvcalibError, match=cause) as caught:
        draw(options(source))
    assert "secret" not in str(caught.value)
