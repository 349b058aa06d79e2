import numpy as np
import pytest

from kvcalib.checkpoint.contents import open_checkpoint
from kvcalib.data.content import content_of
from kvcalib.data.encode import Encoder
from kvcalib.data.records import Record
from kvcalib.data.rows import Rows

USER, ASSISTANT = {"role": "user", "content": "find 4"}, {"role": "assistant", "content": "4"}
# The tool's name and the answer also stand in the prompt, so a search for them would mislead.
AGENT = {
    "tools": [{"type": "function", "function": {"name": "find"}}],
    "messages": [
        {"role": "system", "content": "find"},
        USER,
        {"role": "assistant", "tool_calls": [{"name": "find", "arguments": {}}]},
        {"role": "tool", "content": 'a "quoted"\nresult'},
        ASSISTANT | {"reasoning_content": "4"},
    ],
}
PRINTS = {
    "tools": "{% if loop.first %}{{ tools | tojson }}{% endif %}",
    "system messages": "{{ m.content if m.role == 'system' }}",
    "tool calls": "{% for c in m.tool_calls %}{{ c.function.name }}{% endfor %}",
    "tool results": "{% if m.role == 'tool' %}{{ m.content | tojson }}{% endif %}",
    "reasoning": "{{ m.reasoning_content }}",
    "answers": "{{ m.content if m.role == 'assistant' }}",
}


def left_out(encoder, row, text_column=None):
    return encoder.left_out(content_of(Record("row", row), text_column))


@pytest.mark.parametrize("dropped", [[], *([kind] for kind in PRINTS), list(PRINTS)], ids=str)
def test_what_a_template_drops_is_named_and_nothing_else(dropped, with_template):
    body = "".join(text for kind, text in PRINTS.items() if kind not in dropped)
    template = "{% for m in messages %}{{ m.content if m.role == 'user' }}" + body + "{% endfor %}"
    assert left_out(with_template(template), AGENT) == set(dropped)


@pytest.mark.parametrize(("thought", "lost"), [("hm", {"reasoning"}), ("\n", set())])
def test_reasoning_inside_an_answer(thought, lost, encoder, with_template):
    row = {"messages": [USER, ASSISTANT | {"content": f"<think>{thought}</think>4"}]}
    cuts = "{% for m in messages %}{{ m.content.split('</think>')[-1] }}{% endfor %}"
    assert (left_out(with_template(cuts), row), left_out(encoder, row)) == (lost, set())


def test_a_pair_without_a_template_loses_its_tools(with_template):
    row = {"prompt": "a", "response": "b", "tools": AGENT["tools"]}
    assert left_out(with_template(None), row) == {"tools"}


@pytest.mark.parametrize(
    ("row", "lost"),
    [
        ({"messages": [USER], "response": "other"}, set()),
        ({"messages": [USER, ASSISTANT], "prompt": "find 4", "answer": 4}, set()),
        ({"messages": [USER, ASSISTANT], "chosen": [USER, ASSISTANT]}, set()),
        ({"messages": [USER, ASSISTANT], "response": "other"}, {"answers"}),
        ({"messages": [USER], "answer": ["x", "y"]}, {"answers"}),
        ({"messages": [USER], "context": "other"}, {"prompts"}),
        ({"messages": [USER], "history": [["x", "y"]]}, {"earlier turns"}),
        ({"messages": AGENT["messages"][:2], "system": "other"}, {"system messages"}),
        ({"messages": [USER], "reasoning": {"effort": "low"}}, set()),
        ({"prompt": "a", "response": "b", "history": "[]"}, set()),
        ({"prompt": "a", "response": "b", "answer": "other"}, {"answers"}),
        ({"text": "Q: a A: b", "instruction": "a", "output": "b"}, set()),
        ({"text": "a", "response": "other"}, {"answers"}),
        ({"input_ids": [1], "response": "other"}, set()),
    ],
)
def test_a_column_that_the_row_does_not_hold_is_named(row, lost, encoder):
    assert left_out(encoder, row) == lost


def test_a_chosen_column_of_text_is_wanted_alone(encoder):
    assert not left_out(encoder, {"question": "a", "answer": "other"}, "question")


@pytest.mark.hub
def test_a_real_template_without_tools():
    encoder = Encoder(open_checkpoint("HuggingFaceTB/SmolLM2-135M-Instruct"))
    assert left_out(encoder, AGENT) == {"tools", "tool calls", "reasoning"}
    assert not left_out(encoder, {"messages": [USER, ASSISTANT]})


def test_rows_say_what_was_left_out():
    rows = Rows((np.zeros(3, np.int32),) * 2, "a", cut=1, left_out={"tools": 2, "answers": 1})
    assert str(rows) == (
        "6 tokens in 2 rows of a (1 cut short, 1 with answers left out, 2 with tools left out)"
    )
