"""Data as users give it, through the command line and the Python calls."""

import bz2
import gzip
import json
import lzma

import pytest

import kvcalib
from kvcalib.cli import main
from kvcalib.errors import OptionError
from testkit.models.checkpoints import base_model
from tests.data.samples import ASSISTANT, BATCH, CHAT, USER, as_csv, zstd

ROW = {"messages": [USER, ASSISTANT]}
LINE = json.dumps(ROW).encode() + b"\n"
CHAT_TOKENS = len(CHAT.replace("<s>", "?"))  # a BOS, and then one token a byte
ROWS = [{"text": f"row {n**3}"} for n in range(40)] + [ROW]
SMALL = {"device": "cpu", "samples": 5}


@pytest.fixture
def dry_run(tmp_path, capfd):
    def dry_run(data, *flags, model=None):
        command = ["calibrate", model or base_model("llama"), "-o", tmp_path / "out", "--json"]
        capfd.readouterr()
        status = main.run(list(map(str, [*command, "--dry-run", "--data", data, *flags])))
        result = json.loads(capfd.readouterr().out)
        assert status == 0, result["findings"]
        return result

    return dry_run


@pytest.fixture
def plan(dry_run):
    return lambda *arguments, **options: dry_run(*arguments, **options)["plan"]


FILES = {
    "chat.csv": (as_csv({"chat": ROW["messages"]}), "chat"),
    "messages.csv": (as_csv(ROW), None),
    "answer-beside.jsonl": ([{"messages": [USER], "response": "c"}], None),
    "answer-beside.csv": (as_csv({"chat": [USER], "output": "c"}), "chat"),
    "batch.jsonl": ([BATCH | {"body": ROW}], None),
    "batch-by-path.jsonl": ([BATCH | {"body": ROW}], "body.messages"),
    "log.jsonl": ([{"calls": [{"request": ROW}]}], "calls.0.request.messages"),
    "rows.jsonl.zst": (zstd(LINE), None),
    "rows.jsonl.bz2": (bz2.compress(LINE), None),
    "rows.jsonl.xz": (lzma.compress(LINE), None),
    "chat.csv.gz": (gzip.compress(as_csv({"chat": ROW["messages"]}).encode()), "chat"),
}


@pytest.mark.parametrize("name", FILES)
def test_the_command_finds_the_whole_chat(name, plan, save):
    content, column = FILES[name]
    planned = plan(save(content, name), *(["--text-column", column] if column else []))
    assert planned["data"] == f"{CHAT_TOKENS} tokens in 1 rows of {name}"


@pytest.mark.parametrize(
    ("row", "lost"),
    [
        ({"messages": [USER], "response": "c"}, []),
        (ROW | {"response": "other"}, ["answers"]),
        (ROW | {"tools": [{"name": "f"}]}, ["tools"]),
        ({"messages": [USER, ASSISTANT | {"tool_calls": [{"name": "f"}]}]}, ["tool calls"]),
    ],
)
def test_the_command_warns_of_what_the_model_never_sees(row, lost, dry_run, save):
    result = dry_run(save([ROW, row]))
    warnings = [f for f in result["findings"] if f["code"] == "content-left-out"]
    assert [f["severity"] for f in warnings] == ["warning"] * len(lost)
    for kind, warning in zip(lost, warnings, strict=True):
        assert kind in warning["message"] and f"1 with {kind} left out" in result["plan"]["data"]


def test_the_command_reads_a_pattern(plan, save, tmp_path):
    save(LINE, "part-0.jsonl")
    save(zstd(LINE * 2), "part-1.jsonl.zst")
    save(LINE, "other.jsonl")
    planned = plan(tmp_path / "part-*")
    assert (planned["rows"], planned["tokens"]) == (3, 3 * CHAT_TOKENS)


def test_the_command_cuts_a_long_chat(plan, save):
    path = save([{"messages": [USER | {"content": "word " * 200_000}]}])
    assert plan(path, "--max-length", 64)["data"].startswith("64 tokens in 1 rows")


def test_a_template_only_in_its_json_file_is_used_and_kept(with_template, plan, save, tmp_path):
    document = json.dumps({"chat_template": "json:{{ messages[0].content }}"})
    with_template(None, {"chat_template.json": document})
    model, path = tmp_path / "model", save([ROW])
    assert plan(path, model=model)["tokens"] == len("json:a\nb")
    kvcalib.calibrate(model, tmp_path / "kept", data=path, no_verify=True, **SMALL)
    assert plan(path, model=tmp_path / "kept")["tokens"] == len("json:a\nb")


def as_dataset(rows):
    return pytest.importorskip("datasets").Dataset.from_list(
        [{"text": None, "messages": None} | row for row in rows]
    )


IN_MEMORY = {
    "list": list,
    "tuple": tuple,
    "Dataset": as_dataset,
    "list of one Dataset": lambda rows: [as_dataset(rows)],
}


@pytest.fixture
def record(tmp_path):
    def record(name, **options):
        kvcalib.calibrate(base_model("llama"), tmp_path / name, no_verify=True, **SMALL | options)
        return json.loads((tmp_path / name / "kvcalib.json").read_text())

    return record


@pytest.mark.parametrize("form", IN_MEMORY)
def test_rows_in_memory_give_the_scales_of_their_file(form, record, save):
    given, saved = record("given", data=IN_MEMORY[form](ROWS)), record("saved", data=save(ROWS))
    assert given["tokens"]["sha256"] == saved["tokens"]["sha256"]
    assert given["layers"] == saved["layers"]
    assert given["recipe"]["data"] == ["rows in memory"]


def test_a_run_on_rows_in_memory_is_repeated_with_those_rows(record, tmp_path):
    first = record("first", data=ROWS, seed=3)
    assert record("again", recipe=tmp_path / "first", data=ROWS)["layers"] == first["layers"]
    with pytest.raises(OptionError, match="rows in memory"):
        record("without", recipe=tmp_path / "first")


@pytest.mark.parametrize("form", ["list", "Dataset"])
def test_verify_measures_rows_in_memory_as_their_file(form, sound, save):
    given = kvcalib.verify(sound, data=IN_MEMORY[form](ROWS), **SMALL).quality
    saved = kvcalib.verify(sound, data=save(ROWS), **SMALL).quality
    assert (given.tokens, given.kl) == (saved.tokens, saved.kl)
