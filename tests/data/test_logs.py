"""Logs as people save them give the tokens of the same chats under `messages`."""

import csv
import io
import json
import random

import pyarrow.parquet
import pytest

from kvcalib.data.sample import draw
from kvcalib.options import DataOptions
from tests.data.samples import ASSISTANT, USER

EVERYTHING = (
    "{{ tools | tojson }}{% for m in messages %}[{{ m.role }}{{ m.tool_call_id }}]"
    "{{ m.reasoning }}|{{ m.content }}{% for c in m.tool_calls %}{{ c | tojson }}{% endfor %}"
    "{% endfor %}"
)
SCHEMA = {"type": "object"}
CALL = {"id": "t1", "type": "function", "function": {"name": "f", "arguments": '{"x": 1}'}}
AGENT = {
    "tools": [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}],
    "messages": [
        {"role": "system", "content": "s"},
        USER,
        {"role": "assistant", "content": "hm", "reasoning": "r", "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "t1", "content": "2"},
        {"role": "user", "content": "and?"},
        {"role": "assistant", "content": "c", "tool_calls": [CALL]},
    ],
}


def block(kind, **fields):
    return {"type": kind, **fields}


USE = block("tool_use", id="t1", name="f", input={"x": 1})
RESULT = block("tool_result", tool_use_id="t1", content=[block("text", text="2")])
THOUGHT = block("thinking", thinking="r", signature="z")
ANTHROPIC = {
    "system": [block("text", text="s")],
    "tools": [{"name": "f", "input_schema": SCHEMA}],
    "messages": [
        USER,
        {"role": "assistant", "content": [THOUGHT, block("text", text="hm"), USE]},
        {"role": "user", "content": [RESULT, block("text", text="and?")]},
        {"role": "assistant", "content": [block("text", text="c"), USE]},
    ],
}


def asked(chat):
    return chat | {"model": "m", "messages": chat["messages"][:-1]}


CHOICES = {"id": "r1", "choices": [{"index": 0, "message": AGENT["messages"][-1]}]}
LOGGED = {"request": asked(AGENT), "response": CHOICES}


@pytest.fixture(params=["jsonl", "csv", "parquet"])
def stored(request, save, tmp_path):
    def stored(rows):
        names = list(dict.fromkeys(name for row in rows for name in row))
        if request.param == "jsonl":
            return save(rows, "log.jsonl")
        cells = [
            {k: v if isinstance(v, str) else json.dumps(v) for k, v in row.items()} for row in rows
        ]
        if request.param == "parquet":
            table = pyarrow.table({name: [row.get(name) for row in cells] for name in names})
            pyarrow.parquet.write_table(table, tmp_path / "log.parquet")
            return tmp_path / "log.parquet"
        writer = csv.DictWriter(stream := io.StringIO(), names)
        writer.writeheader()
        writer.writerows(cells)
        return save(stream.getvalue(), "log.csv")

    return stored


@pytest.fixture
def shown(with_template, read, texts):
    encoder = with_template(EVERYTHING)

    def shown(path, **options):
        rows = read(path, encoder=encoder, **options)
        return texts(rows), rows.left_out

    return shown


@pytest.mark.parametrize(
    ("row", "column"),
    [
        (LOGGED, None),
        (LOGGED, "request.messages"),
        (asked(AGENT) | {"response": CHOICES}, None),
        ({"request": {"url": "/v1", "body": asked(AGENT)}, "response": {"body": CHOICES}}, None),
        ({"request": asked(ANTHROPIC), "response": ANTHROPIC["messages"][-1]}, None),
        ({"custom_id": "1", "params": ANTHROPIC}, None),
    ],
)
def test_a_request_and_its_response_are_one_chat(row, column, stored, shown, save):
    assert shown(stored([row]), text_column=column) == shown(save([AGENT]))


def test_anthropics_blocks_are_calls_results_and_reasoning(shown, save):
    (text,), left_out = shown(save([ANTHROPIC], "a.jsonl"))
    assert ([text], left_out) == shown(save([AGENT])) and "[toolt1]|2" in text and not left_out


def test_the_responses_api_gives_the_same_chat(shown, save):
    call = block("function_call", call_id="t1", name="f", arguments='{"x": 1}')
    items = [USER, call, block("function_call_output", call_id="t1", output="2")]
    answer = block("message", role="assistant", content=[block("output_text", text="c")])
    response = {"object": "response", "output": [block("reasoning", summary=[]), answer]}
    log = save([{"request": {"input": items}, "response": response}], "a.jsonl")
    chat = [USER, {"role": "assistant", "tool_calls": [CALL]}, AGENT["messages"][3], ASSISTANT]
    assert shown(log) == shown(save([{"messages": chat}]))


def test_a_completion_continues_its_prompt(shown, save):
    row = {"request": {"prompt": "a"}, "response": {"choices": [{"text": " b"}]}}
    assert shown(save([row])) == (["<s>a b"], {})


@pytest.mark.parametrize("said", ["content", "text"])
@pytest.mark.parametrize("order", ["stored", "turn", "created_at"])
def test_rows_of_one_message_are_joined(said, order, stored, shown, save):
    chats = [[{"role": "user", "content": f"q{n}"}, *AGENT["messages"][2:] * 3] for n in range(5)]
    rows = [
        {"conversation_id": n, said: m["content"]}
        | {key: value for key, value in m.items() if key != "content"}
        | {"turn": {"turn": at}, "created_at": {"created_at": f"2025-01-01T10:{at:02}"}}.get(
            order, {}
        )
        for at in range(len(chats[0]))
        for n, m in enumerate(chat[at] for chat in chats)
    ]
    if order != "stored":
        rows[5:] = random.Random(0).sample(rows[5:], len(rows) - 5)
    assert shown(stored(rows), samples=3) == shown(
        save([{"messages": c} for c in chats]), samples=3
    )


def test_a_message_without_its_conversation_is_refused(save, refusal):
    rows = [USER | {"conversation_id": 1}, ASSISTANT | {"conversation_id": None}]
    assert "line 2 has no conversation_id" in refusal(save(rows))


@pytest.mark.parametrize(
    ("kind", "named"),
    [("image_url", "images"), ("input_audio", "audio"), ("document", "parts that are not text")],
)
def test_the_text_beside_other_parts_is_used_and_they_are_named(kind, named, shown, save):
    mixed = USER | {"content": [block(kind, url="x"), block("text", text=USER["content"])]}
    plain, _ = shown(save([{"messages": [USER, ASSISTANT]}]))
    assert shown(save([{"messages": [mixed, ASSISTANT]}])) == (plain, {named: 1})


LINES = [json.dumps({"text": f"é{n}"}, ensure_ascii=False).encode() + b"\n" for n in range(30)]


@pytest.mark.parametrize("at", [0, 11, 30])
@pytest.mark.parametrize("line", [LINES[0][:9], LINES[0][:11], b"INFO restarted", b"404", b"\0\0"])
def test_a_torn_or_stray_line_is_left_out_and_counted(at, line, read, save):
    path = save(b"".join([*LINES[:at], line + b"\n" * (at < 30), *LINES[at:]]), "log.jsonl")
    assert read(path, samples=9).sha256() == read(save(b"".join(LINES)), samples=9).sha256()
    assert "(1 left out as not JSON)" in str(read(path))
    drawn, skipped = draw(DataOptions(data=path))
    assert (drawn[0].unreadable, skipped) == (1, 0)


def test_a_file_with_many_such_lines_is_refused(save, refusal):
    assert "line 31 is not JSON" in refusal(save(b"".join(LINES) + b"words\n" * 4))
