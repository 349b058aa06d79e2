import shutil

import pytest

from kvcalib.checkpoint.contents import open_checkpoint
from kvcalib.data.encode import Encoder
from tests.support.checkpoints import base_model
from tests.support.models import save_tokenizer

USER, ASSISTANT = {"role": "user", "content": "a\nb"}, {"role": "assistant", "content": "c"}
PARTS = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
TOOLS = (
    "{{ tools | tojson }}{% for m in messages %}[{{ m.role }}]{{ m.content }}"
    "{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments | tojson }}"
    "{% endfor %}{% endfor %}"
)


@pytest.fixture
def with_template(tmp_path):
    def with_template(template):
        folder = tmp_path / "model"
        shutil.copytree(base_model("llama"), folder, ignore=shutil.ignore_patterns("*.jinja"))
        save_tokenizer(folder, template)
        return Encoder(open_checkpoint(folder))

    return with_template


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
        ({"text": 7}, "not text"),
        ({"text": ["a"]}, "not text"),
        ({"text": "\ud83d"}, "surrogate"),
        ({"body": "a"}, "--text-column"),
        ({"prompt": "a"}, "--text-column"),
        ({"messages": ["a"]}, "not an object"),
        ({"messages": [{"role": "narrator", "content": "a"}]}, "narrator"),
        ({"messages": [{"role": "user", "text": "a"}]}, "no content, only text"),
        ({"messages": [USER | {"content": [{"type": "image_url"}]}]}, "image_url"),
        ({"messages": [ASSISTANT | {"tool_calls": [1]}]}, "tool call"),
    ],
)
def test_a_wrong_row_is_named_by_its_line(row, cause, save, refusal):
    message = refusal(save([{"text": "fine"}, row]))
    assert "rows.jsonl, line 2" in message and cause in message
