import bz2
import csv
import gzip
import io
import json
import logging
import lzma
import re
import subprocess
import sys
import tempfile

import pytest

from kvcalib.data.records import MAX_ROW
from kvcalib.errors import DataError
from tests.data.samples import zstd

datasets = pytest.importorskip("datasets")

LINES = ["007", "NA", "null", "1e5", "2024-01-01", "True", 'a, b; "c"', " é 字\t#", "text too"]
TEXTS = [*LINES, "two\n\nlines"]
ROWS = [{"id": n, "text": text} for n, text in enumerate(TEXTS)]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(header=("id", "text"), rows=None, **dialect):
    stream = io.StringIO()
    rows = [row.values() for row in ROWS] if rows is None else rows
    csv.writer(stream, **{"lineterminator": "\n"} | dialect).writerows([header, *rows])
    return stream.getvalue()


def windows(text):
    return "\ufeff" + text.replace("\n", "\r\n")


SAVED_AS = {
    "rows.jsonl.zst": zstd(JSONL.encode()),
    "two-frames.json.ZST": zstd(JSONL.encode()[:99]) + zstd(JSONL.encode()[99:]),
    "rows.csv.zst": zstd(windows(table()).encode()),
    "rows.jsonl.bz2": bz2.compress(JSONL.encode()),
    "rows.tsv.bz2": bz2.compress(table(delimiter="\t").encode()),
    "rows.jsonl.xz": lzma.compress(JSONL.encode()),
    "list.json.xz": lzma.compress(json.dumps(ROWS).encode()),
    "windows.jsonl": windows(JSONL),
    "upper.JSONL.GZ": gzip.compress(JSONL.encode()),
    "blanks.jsonl": JSONL.replace("\n", '\n\nnull\n{}\n{"id": 1, "text": null}\n{"text": " "}\n'),
    "case.ndjson": JSONL.replace('"text":', '"Text":'),
    "no-extension": JSONL,
    "lines.json": JSONL,
    "list.JSON": windows("\n" + json.dumps([None, *ROWS], indent=2)),
    "strings.json.gz": gzip.compress(json.dumps(TEXTS).encode()),
    "plain.csv": table(),
    "windows.CSV": windows(table()),
    "semicolons.csv": table(delimiter=";"),
    "declared.csv": "sep=;\n" + table(delimiter=";"),
    "tabs.csv": table(delimiter="\t"),
    "tabs.tsv": table(delimiter="\t"),
    "quoted.csv": table(("ID", "Text "), quoting=csv.QUOTE_ALL),
    "blanks.csv": "\n,\n" + table(rows=[r for row in ROWS for r in (row.values(), [], ["", ""])]),
    "one-column.csv": table(["text"], [[text] for text in TEXTS]),
    ".odd [1] *.csv": table(),
    "zipped.csv.gz": gzip.compress(windows(table()).encode()),
    "quoted.csv.gz": gzip.compress(windows(table(quoting=csv.QUOTE_ALL)).encode()),
    "zipped.CSV.GZ": gzip.compress(table().encode()),
}


@pytest.mark.parametrize("name", SAVED_AS)
def test_a_file_as_people_save_it_gives_the_clean_rows(name, read, save, texts):
    rows = read(save(SAVED_AS[name], name))
    assert sorted(texts(rows)) == sorted(f"<s>{text}" for text in TEXTS)
    assert rows.sha256() == read(save(JSONL)).sha256()


@pytest.mark.parametrize(
    ("name", "content", "lines"),
    [
        ("windows.TXT", windows("\n\n".join(LINES)), LINES),
        ("zipped.txt.gz", gzip.compress(windows("\n".join(LINES)).encode()), LINES),
        ("bare.csv", "text\n" + "\n".join(LINES), LINES),
        ("commas.csv", "text\na, b\nc, d\n", ["a, b", "c, d"]),
        ("numbers.csv", "id,text\n1,007\n2,1.50\n", ["007", "1.50"]),
        ("spaced.csv", 'id, text\n1, "a, b"\n', ["a, b"]),
        ("indented.csv", 'text,"a, b"\n  x,1\n', ["  x"]),
        ("dates.json", '[{"text": "2024-01-01"}]', ["2024-01-01"]),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_text_is_never_reinterpreted(name, content, lines, read, save, texts):
    assert sorted(texts(read(save(content, name)))) == sorted(f"<s>{line}" for line in lines)


REFUSED = {
    "title.csv": ("Export of May\n" + table(), "title row"),
    "title-one-column.csv": ("Prompts\ntext\nhello\n", "title row"),
    "title.jsonl": ("Export of May\nBy hand\n" + JSONL, "line 1 is not JSON.*title"),
    "tall-header.csv": ('text,"a\nb",c\nx,y,z\n', "header does not end"),
    "headless.csv": ("hello\nthere\n", "add a header"),
    "long-rows.csv": ("id,text\n1,a,b\n2,c,d\n", "Expected 2 fields in line 2"),
    **{
        f"long-row-{n}.csv": ("id,text\n" + "1,a\n" * n + "2,c,d\n3,e\n", "Expected 2 fields")
        for n in (254, 255, 256)
    },
    "short-row.csv": ("text,id\na,1\nTotal: 1\n", "row 3 has 1 of the header's 2"),
    "open-quote.csv": ('id,text\n1,"a\n2,b\n', "unexpected end of data"),
    "stray-quote.tsv": ('id\ttext\n1\t"Go," she said\n', "double its quotes"),
    "joined.csv": (table() * 2, "repeats the header"),
    "twice.csv": ("text,Text\na,b\n", "same column twice"),
    "twice.jsonl": ('{"text": "a", "text": "b"}', "'text' is given twice"),
    "latin.csv": (("text\n" + "a\n" * 9000 + "é\n").encode("cp1252"), "not UTF-8"),
    "latin.txt": (("a\n" * 9000 + "é\n").encode("cp1252"), "not UTF-8"),
    "wide.jsonl": (JSONL.encode("utf-16"), "not UTF-8"),
    "wide.txt": ("hello".encode("utf-16-le"), "not UTF-8"),
    "rows.txt": (JSONL, "holds JSON rows"),
    "cut.jsonl.gz": (gzip.compress(JSONL.encode())[:-20], "whole"),
    "cut.csv.gz": (gzip.compress(table().encode())[:-20], "ended before"),
    "cut.jsonl.zst": (zstd(JSONL.encode())[:-20], "whole"),
    "cut.jsonl.bz2": (bz2.compress(JSONL.encode())[:-20], "whole"),
    "cut.jsonl.xz": (lzma.compress(JSONL.encode())[:-20], "whole"),
    **{f"plain.jsonl.{kind}": (JSONL, "whole") for kind in ("gz", "zst", "bz2", "xz")},
    "compressed.jsonl": (zstd(JSONL.encode()), "must end in one of .gz"),
    "cut.parquet": (b"PAR1", "whole"),
    "cut.json": (json.dumps(ROWS)[:-5], "not JSON"),
    "wrapped.json": (json.dumps({"data": ROWS}, indent=1), "only data"),
    "deep.jsonl": ("[" * 100_000, "not JSON"),
    "empty.csv": ("", "is empty"),
    "empty.txt": ("", "is empty"),
    "empty.json": ("[]", "is empty"),
    "header.csv": ("text\n", "is empty"),
    "blank.csv": ("id,text\n1,\n\n", "only blank rows"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_is_broken_or_ambiguous_is_named(name, read, save):
    content, cause = REFUSED[name]
    with pytest.raises(DataError, match=re.escape(name)) as caught:
        read(save(content, name))
    assert re.search(cause, f"{caught.value} {caught.value.fix}")


def test_arrow_formats_and_folders_give_the_same_sample(tmp_path, read, save):
    rows = datasets.Dataset.from_list([*ROWS[:3], {"id": 0, "text": None}, *ROWS[3:]])
    rows.to_parquet(tmp_path / "rows.PARQUET")
    rows.with_format("numpy", columns=["id"]).save_to_disk(tmp_path / "saved")
    datasets.DatasetDict(test=rows.take(1), train=rows).save_to_disk(tmp_path / "splits")
    save(ROWS[:2], "folder/a.jsonl")
    save(table(rows=[row.values() for row in ROWS[2:5]]), "folder/b/b.csv")
    datasets.Dataset.from_list(ROWS[5:]).to_parquet(tmp_path / "folder/c.parquet")
    save("# About", "folder/README.md")
    clean = read(save(ROWS), samples=6).sha256()
    for name in ("rows.PARQUET", "saved", "splits", "folder"):
        assert read(tmp_path / name, samples=6).sha256() == clean, name


def test_nested_rows_survive_parquet_and_csv(tmp_path, read, save):
    chats = [[{"role": "user", "content": "a"}], [{"role": "user", "content": "b", "name": "n"}]]
    for column, values in {"messages": chats, "input_ids": [[1, 2], [3]]}.items():
        rows = [{column: value} for value in values]
        datasets.Dataset.from_list(rows).to_parquet(tmp_path / "rows.parquet")
        cells = save(table([column], [[json.dumps(value)] for value in values]), "rows.csv")
        clean = read(save(rows)).sha256()
        assert read(tmp_path / "rows.parquet").sha256() == read(cells).sha256() == clean


@pytest.mark.parametrize("feature", [datasets.Json(), datasets.List(datasets.Json())], ids=str)
def test_json_values_in_parquet_are_parsed(feature, tmp_path, read, save):
    parts = [{"type": "text", "text": "b"}]
    rows = [{"messages": [{"role": "user", "content": said}]} for said in ("a", parts)]
    features = datasets.Features(messages=feature)
    datasets.Dataset.from_list(rows, features).to_parquet(tmp_path / "rows.parquet")
    assert read(tmp_path / "rows.parquet").sha256() == read(save(rows)).sha256()


@pytest.mark.parametrize("pattern", ["**", "**/*.jsonl*", "*", "[ab]*", "../set [[]1]/**/?.json*"])
def test_a_pattern_reads_its_files_once_and_in_order(pattern, read, save):
    save(ROWS[6:], "set [1]/b/c.jsonl")
    save(zstd(JSONL.encode().splitlines(keepends=True)[5]), "set [1]/b/a.jsonl.zst")
    save("# About", "set [1]/README.md")
    folder = save(ROWS[:5], "set [1]/a.jsonl").parent
    rows = read(f"{folder}/{pattern}", samples=6)
    assert rows.sha256() == read(save(ROWS), samples=6).sha256()
    assert rows.origin == pattern.split("/")[-1]


def test_a_file_named_like_a_pattern_wins(read, save, texts):
    save([{"text": "matched"}], "a1.jsonl")
    assert texts(read(save([{"text": "literal"}], "a[1].jsonl"))) == ["<s>literal"]


def test_a_pattern_may_be_relative_and_must_match(tmp_path, monkeypatch, read, save, refusal):
    monkeypatch.chdir(tmp_path)
    save(ROWS)
    assert len(read("*.jsonl").rows) == len(ROWS)
    assert "No data file matches org/*.csv" in refusal("org/*.csv")


def test_a_folder_leaves_out_no_file_silently(save, refusal):
    save(ROWS, "folder/a.jsonl")
    assert "b.xlsx is in none of the formats" in refusal(save("", "folder/b.xlsx").parent)


@pytest.mark.parametrize("name", ["long.csv", "long.txt", "long.jsonl"])
def test_a_megabyte_row_is_normal_and_the_limit_is_named(name, read, save, refusal):
    form = {"long.csv": "text\n%s", "long.txt": "%s", "long.jsonl": '{"text": "%s"}'}[name]
    assert read(save(form % ("word " * 210_000), name)).cut == 1
    message = refusal(save(form % ("a" * (MAX_ROW + 1)), name))
    assert "limit" in message and str(MAX_ROW) in message.replace(",", "")


def test_reading_prints_nothing_and_leaves_nothing(
    tmp_path, monkeypatch, capfd, read, save, refusal
):
    def state():
        level = logging.getLogger("datasets").level
        return level, datasets.is_progress_bar_enabled(), csv.field_size_limit()

    scratch = tmp_path / "scratch"
    scratch.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", scratch)
    monkeypatch.setattr(datasets.load, "increase_load_count", pytest.fail)
    before = state()
    capfd.readouterr()
    assert len(read(save(SAVED_AS["zipped.csv.gz"], "rows.csv.gz")).rows) == len(ROWS)
    assert "Expected" in refusal(save("id,text\n1,a,b\n", "bad.csv"))
    assert "not JSON" in refusal(save("messages\nhello\n", "bad.csv"))
    assert (state(), list(scratch.iterdir()), capfd.readouterr()) == (before, [], ("", ""))


def test_json_needs_neither_datasets_nor_torch(save):
    script = (
        "import sys, kvcalib.data.select; from kvcalib.data.read import read_records as read;"
        "print(len(list(read(sys.argv[1]))), {'datasets', 'torch'} & sys.modules.keys())"
    )
    path = save(SAVED_AS["upper.JSONL.GZ"], "upper.JSONL.GZ")
    assert subprocess.check_output([sys.executable, "-c", script, path], text=True) == "10 set()\n"


def test_without_datasets_only_its_formats_are_refused(monkeypatch, tmp_path, read, save, refusal):
    datasets.Dataset.from_list(ROWS).to_parquet(tmp_path / "rows.parquet")
    datasets.Dataset.from_list(ROWS).save_to_disk(tmp_path / "saved")
    monkeypatch.setitem(sys.modules, "datasets", None)
    assert read().rows and read(save(ROWS)).rows
    assert read(save(table(), "rows.csv")).rows and read(tmp_path / "rows.parquet").rows
    assert "pip install datasets" in refusal(tmp_path / "saved")
    assert "pip install datasets" in refusal("hf:org/set")
