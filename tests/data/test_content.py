import json

import pyarrow.parquet
import pytest

from tests.data.samples import ASSISTANT, BATCH, CHAT, USER, as_csv

PARTS = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
TOOLS = (
    "{{ tools | tojson }}{% for m in messages %}[{{ m.role }}]{{ m.content }}"
    "{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments | tojson }}"
    "{% endfor %}{% endfor %}"
)


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [USER, ASSISTANT], "text": None},
        {"messages": [USER | {"content": PARTS}, ASSISTANT | {"tool_calls": None}]},
        {"conversations": [{"from": "human", "value": "a\nb"}, {"from": "gpt", "value": "c"}]},
        {"prompt": "a\nb", "response": "c"},
        {"prompt": [USER], "completion": [ASSISTANT]},
        {"instruction": "a\nb", "input": "", "output": "c"},
        {"Question": "a\nb", "Answer": "c"},
        {"text": "<s>[user] a\nb\n[assistant] c\n"},
    ],
)
def test_each_shape_gives_the_templated_chat_with_one_bos(row, read, save, texts):
    assert texts(read(save([row]))) == ["<s>[user] a\nb\n[assistant] c\n"]


def test_a_pair_keeps_its_system_prompt_and_context(read, save, texts):
    row = {"system": "s", "instruction": "i", "input": "x", "output": "o"}
    assert texts(read(save([row]))) == ["<s>[system] s\n[user] i\n\nx\n[assistant] o\n"]


@pytest.mark.parametrize(
    ("value", "text"), [("a", "<s>a"), ([USER], "<s>[user] a\nb\n"), ([256, 257], "<s></s>")]
)
def test_text_column_wins(value, text, read, save, texts):
    assert texts(read(save([{"text": "no", "Body": value}]), text_column="body")) == [text]


@pytest.mark.parametrize(
    "call",
    [
        {
            "role": "assistant",
            "content": None,
            "tool_calls": [{"function": {"name": "f", "arguments": '{"x": 1}'}}],
        },
        {"role": "assistant", "tool_calls": [{"name": "f", "arguments": {"x": 1}}]},
        {"from": "function_call", "value": '{"name": "f", "arguments": {"x": 1}}'},
    ],
)
def test_tools_and_calls_reach_the_template(call, with_template, read, save, texts):
    row = {"tools": '[{"name": "f"}]', "messages": [USER, call, {"role": "tool", "content": "2"}]}
    assert texts(read(save([row]), encoder=with_template(TOOLS))) == [
        '[{"name": "f"}][user]a\nb[assistant]f{"x": 1}[tool]2'
    ]


def test_parquet_adds_no_nulls_to_tool_calls(with_template, read, save, tmp_path):
    datasets = pytest.importorskip("datasets")
    calls = [[{"name": "f", "arguments": {key: 1}}] for key in "xy"]
    rows = [{"messages": [ASSISTANT | {"tool_calls": call}]} for call in calls]
    datasets.Dataset.from_list(rows).to_parquet(path := tmp_path / "rows.parquet")
    encoder = with_template(TOOLS)
    assert read(path, encoder=encoder).sha256() == read(save(rows), encoder=encoder).sha256()


@pytest.mark.parametrize(
    ("template", "text"),
    [
        (
            "{% for m in messages %}>{% for p in m.content %}{{ p.text }}{% endfor %}{% endfor %}",
            ">a\nb",
        ),
        ("{{ strftime_now('%d %b %Y') }} {{ messages[0].content }}", "01 Jan 2025 a\nb"),
    ],
    ids=["takes only parts", "prints the date"],
)
def test_unusual_templates(template, text, with_template, read, save, texts):
    assert texts(read(save([{"messages": [USER]}]), encoder=with_template(template))) == [text]


@pytest.mark.parametrize(
    ("template", "cause"), [("{{ raise_exception('no users') }}", "no users"), (">", "leaves out")]
)
def test_a_template_that_loses_the_row_is_named(template, cause, with_template, save, refusal):
    assert cause in refusal(save([{"messages": [USER]}]), encoder=with_template(template))


def test_a_model_without_a_chat_template(with_template, read, save, refusal, texts):
    encoder = with_template(None)
    assert "no chat template" in refusal(save([{"messages": [USER]}]), encoder=encoder)
    assert texts(read(save([{"prompt": "a", "response": "b"}]), encoder=encoder)) == ["<s>a\n\nb"]
    assert any("User: " in text for text in texts(read(encoder=encoder)))


def test_ids_are_used_as_given_less_their_padding(read, save):
    masked = [
        {"input_ids": [999, 1, 2], "attention_mask": [0, 1, 1]},
        {"input_ids": [3, 0, 0], "attention_mask": [1, 1, 0]},
        {"input_ids": [0], "attention_mask": [0]},
        {"input_ids": [256, 256, 263], "text": "unused"},
    ]
    rows = read(save(masked))
    assert sorted(row.tolist() for row in rows.rows) == [[1, 2], [3, 0], [256, 256, 263]]
    assert rows.skipped == 1


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"input_ids": [1, 264]}, "264 is not one of the model's 264"),
        ({"input_ids": [-100]}, "-100 is not one of"),
        ({"input_ids": [2**32 + 1]}, "too large"),
        ({"input_ids": [1, 1.5]}, "1.5 in input_ids"),
        ({"input_ids": [1, True]}, "True in input_ids"),
        ({"input_ids": [[1, 2]]}, "flat list"),
        ({"input_ids": [1, 2], "attention_mask": [1]}, "attention_mask"),
        ({"input_ids": [1, 2], "attention_mask": [1, "0"]}, "attention_mask"),
        ({"input_ids": [1, 2], "attention_mask": [1, None]}, "attention_mask holds None"),
        ({"input_ids": [1], "attention_mask": [1, 0]}, "attention_mask is 2 long, not 1"),
        ({"text": 7}, "not text"),
        ({"text": ["a"]}, "not text"),
        ({"text": "\ud83d"}, "surrogate"),
        ({"body": "a"}, "--text-column"),
        ({"prompt": "a"}, "--text-column"),
        ({"messages": ["a"]}, "not an object"),
        ({"messages": [{"role": "narrator", "content": "a"}]}, "narrator"),
        ({"messages": [{"role": "user", "text": "a"}]}, "no content, only text"),
        ({"messages": [USER | {"content": [7]}]}, "not text: 7"),
        ({"messages": [ASSISTANT | {"tool_calls": [1]}]}, "tool call"),
    ],
)
def test_a_wrong_row_is_named_by_its_line(row, cause, save, refusal):
    message = refusal(save([{"text": "fine"}, row]))
    assert "rows.jsonl, line 2" in message and cause in message


@pytest.fixture(params=["jsonl", "csv", "parquet"])
def stored(request, save, tmp_path):
    """One row in each format."""

    def stored(row):
        if request.param != "parquet":
            return save(as_csv(row) if request.param == "csv" else [row], f"rows.{request.param}")
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / "rows.parquet")
        return tmp_path / "rows.parquet"

    return stored


SYSTEM = {"role": "system", "content": "s"}
WITH_SYSTEM = CHAT.replace("<s>", "<s>[system] s\n")


@pytest.mark.parametrize(
    ("row", "column", "text"),
    [
        ({"chat": [USER, ASSISTANT]}, "chat", CHAT),
        ({"chat": " " + json.dumps([USER, ASSISTANT], indent=1)}, "chat", CHAT),
        ({"chat": [{"value": "a", "from": "human"}]}, "chat", "<s>[user] a\n"),
        ({"ids": [256, 257]}, "ids", "<s></s>"),
        ({"note": '[{"from": "Paris"}]'}, "note", '<s>[{"from": "Paris"}]'),
        ({"note": "[1] See above", "chosen": str([USER])}, "note", "<s>[1] See above"),
        ({"prompt": [USER], "completion": [ASSISTANT]}, None, CHAT),
        ({"messages": [USER], "response": "c"}, None, CHAT),
        ({"messages": [USER], "completion": [ASSISTANT]}, None, CHAT),
        ({"messages": [USER], "chosen": [ASSISTANT], "rejected": "no"}, None, CHAT),
        ({"chat": [USER], "output": "c"}, "chat", CHAT),
        ({"messages": [USER, ASSISTANT], "response": "c"}, None, CHAT),
        ({"messages": [SYSTEM], "prompt": "a\nb", "answer": "c"}, None, WITH_SYSTEM),
        (
            {"history": [["a\nb", "c"]], "instruction": "d", "output": "e"},
            None,
            CHAT + "[user] d\n[assistant] e\n",
        ),
        ({"a": {"B": {"chat": [USER, ASSISTANT]}}, "system": "s"}, "a.b.chat", WITH_SYSTEM),
        ({"a": {"messages": [USER], "system": "s"}, "response": "c"}, "a.messages", WITH_SYSTEM),
        ({"response": {"choices": [{"text": "x"}]}}, "response.choices.0.text", "<s>x"),
        ({"a.b": "literal", "a": {"b": "nested"}}, "a.b", "<s>literal"),
        ({"a.b": {"c.d": "x"}}, "a.b.c.d", "<s>x"),
        (BATCH | {"body": {"model": "m", "messages": [USER, ASSISTANT]}}, None, CHAT),
        (BATCH | {"body": {"messages": [USER, ASSISTANT]}}, "body.messages", CHAT),
        (BATCH | {"body": {"model": "m", "prompt": "x"}}, None, "<s>x"),
        (BATCH | {"body": {"input": [USER, ASSISTANT]}}, None, CHAT),
        (
            BATCH | {"body": {"input": "x", "instructions": "s"}},
            None,
            "<s>[system] s\n[user] x\n",
        ),
        ({"text": "own", "body": {"prompt": "x"}}, None, "<s>own"),
    ],
)
def test_content_is_found_in_any_format(row, column, text, stored, read, texts):
    assert texts(read(stored(row), text_column=column)) == [text]


def test_outside_csv_a_string_of_numbers_is_text(read, save, texts):
    assert texts(read(save([{"a": "[1, 2]"}]), text_column="a")) == ["<s>[1, 2]"]


@pytest.mark.parametrize("cell", [str([USER]), json.dumps([USER])[:-1]], ids=["Python's", "cut"])
def test_messages_that_are_not_json_are_never_taken_for_prose(cell, save, refusal):
    assert "chat is not JSON" in refusal(save(as_csv({"chat": cell}), "a.csv"), text_column="chat")
    assert "prompt is not JSON" in refusal(save(as_csv({"prompt": cell, "output": "c"}), "b.csv"))


@pytest.mark.parametrize(
    ("path", "cause"),
    [("a.c", "a has no c column, only b"), ("a.b.c", "b has no c"), ("x.b", " x.b")],
)
def test_a_wrong_path_is_named(path, cause, stored, refusal):
    assert cause in refusal(stored({"a": {"b": 1}}), text_column=path)


def test_a_null_on_the_path_is_a_blank_row(read, save, tmp_path):
    rows = [{"a": None, "id": 1}, {"a": {"b": None, "c": 1}}, {"a": {"b": "x"}}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "rows.parquet")
    for path in (save(rows), tmp_path / "rows.parquet"):
        assert str(read(path, text_column="a.b")).endswith("(2 skipped as blank)")


@pytest.mark.parametrize(
    "tools",
    [{"tools": [{"type": "function", "function": {"name": "f"}}]}, {"functions": [{"name": "f"}]}],
)
def test_a_batch_request_keeps_its_tools(tools, with_template, read, save, texts):
    path = save([BATCH | {"body": {"messages": [USER]} | tools}])
    assert texts(read(path, encoder=with_template(TOOLS))) == [
        '[{"type": "function", "function": {"name": "f"}}][user]a\nb'
    ]


@pytest.mark.parametrize(
    ("row", "text"),
    [
        ({"messages": [USER, ASSISTANT | {"reasoning": "r"}]}, "a\nbrc"),
        ({"messages": [USER, ASSISTANT | {"thinking": "r"}]}, "a\nbrc"),
        ({"question": "a", "reasoning": "r", "answer": "c"}, "arc"),
        ({"question": "a", "reasoning": "off", "answer": "c"}, "ac"),
        ({"messages": [USER, {"role": "assistant", "content": None, "refusal": "no"}]}, "a\nbno"),
    ],
)
def test_reasoning_and_refusals_reach_the_template(row, text, with_template, read, save, texts):
    template = "{% for m in messages %}{{ m.reasoning_content }}{{ m.content }}{% endfor %}"
    assert texts(read(save([row]), encoder=with_template(template))) == [text]


@pytest.mark.parametrize("file", ["chat_template.json", "processor_config.json"])
@pytest.mark.parametrize(
    ("own", "text"), [(None, "json:a\nb"), ("own:{{ messages[0].content }}", "own:a\nb")]
)
def test_a_processors_template_serves_a_tokenizer_without_one(
    file, own, text, with_template, read, save, texts
):
    document = json.dumps({"chat_template": "json:{{ messages[0].content }}"})
    encoder = with_template(own, {file: document})
    assert texts(read(save([{"messages": [USER]}]), encoder=encoder)) == [text]


def test_a_broken_template_file_stops_only_chats(with_template, read, save, refusal):
    encoder = with_template(None, {"chat_template.json": "{"})
    assert "chat_template.json" in refusal(save([{"messages": [USER]}]), encoder=encoder)
    assert read(save([{"text": "a"}]), encoder=encoder).tokens == 2
