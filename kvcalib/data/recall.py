"""Held-out rows of any length, in which the model has to recall what it read far back.

A quantised cache copies a lone passage well. It fails where a value has to be picked from many
look-alikes, so this text is dense with those. A row is one long conversation that takes turns at
three kinds of text, each of which uses earlier text again, from any distance.
"""

import json
import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import count
from string import Template
from typing import Any, TypeVar

from .content import Content
from .encode import Encoder
from .messages import Chat, Message
from .phrases import Phrase, material, paragraph
from .positions import Packed, packed
from .rows import Row

KINDS = ("near copies", "linked records", "tool calls")

# These set the difficulty, with the `records` in corpus/recall.yaml. docs/data.md has the figures.
_FAR = 0.7  # the share of references that go anywhere before; the others favour recent text
_COPIES = 0.55  # the share of documents that are near copies
_EDITED = 0.05  # the share of its values that a near copy changes
_SENTENCES, _LINES, _CELLS = 3, 8, 8  # in a document. More sentences make it easier
_RECORDS, _CALLS = 16, 1  # in one turn at each kind

_WHERE = "The built-in text"
_CUT = "<kvcalib-cut>"
T = TypeVar("T")


def compose(encoder: Encoder, length: int, seed: int = 0) -> Packed:
    """Exactly `length` tokens, of the KINDS: the start of any longer row with this seed."""
    turns = _Conversation(random.Random(seed), _takes_tool_calls(encoder)).turns(first=seed)
    texts = ((kind, _tokens(encoder, turn, opens=n == 0)) for n, (kind, turn) in enumerate(turns))
    return next(packed(texts, length))


class _Conversation:
    """Writes the conversation, and remembers what it has said."""

    def __init__(self, generator: random.Random, native_calls: bool) -> None:
        self._random, self._native_calls = generator, native_calls
        self._documents: list[tuple[Phrase, Phrase, list[Phrase]]] = []
        self._things: dict[str, list[dict[str, str]]] = defaultdict(list)

    def turns(self, first: int) -> Iterator[tuple[str, list[Message]]]:
        """Rows open with different kinds, so that even short ones have all three among them."""
        writers = (self._document, self._records, self._tool_calls)
        for turn in count(first):
            yield KINDS[turn % len(KINDS)], writers[turn % len(KINDS)]()

    def _document(self) -> list[Message]:
        """A near copy has a few other values, and its table's lines in another order."""
        if self._documents and self._random.random() < _COPIES:
            title, text, table = self._earlier(self._documents)
            text, *table = (each.edited(_EDITED, self._random) for each in (text, *table))
            self._random.shuffle(table)
        else:
            form = self._random.choice(material()["documents"])
            title, line = Phrase.of(form["title"], self._random), " ".join([form["cell"]] * _CELLS)
            text = paragraph(_SENTENCES, self._random)
            table = [Phrase.of(line, self._random) for _ in range(_LINES)]
        self._documents.append((title, text, table))
        return _exchange(f'Bring "{title}" up to date.', "\n- ".join(map(str, (text, *table))))

    def _records(self) -> list[Message]:
        steps = (self._step("records") for _ in range(_RECORDS))
        lines = ([step["makes"], *_only(step["shows"], thing).values()] for step, thing in steps)
        return _exchange(
            "List the next entries in the order book.", "\n".join(map(" ".join, lines))
        )

    def _tool_calls(self) -> list[Message]:
        messages = []
        for step, thing in (self._step("tools") for _ in range(_CALLS)):
            ask, answer = (Template(step[key]).substitute(thing) for key in ("ask", "answer"))
            call = {"name": step["tool"], "arguments": _only(step["arguments"], thing)}
            result = json.dumps(_only(step["shows"], thing))
            call_id = f"call{self._random.randrange(10**5):05}"  # Mistral's have nine characters
            if self._native_calls:
                messages += _tool_exchange(ask, call_id, call, result, answer)
            else:
                messages += _exchange(ask, json.dumps(call)) + _exchange(result, answer)
        return messages

    def _step(self, section: str) -> tuple[Any, dict[str, str]]:
        """One that can be taken now, and the thing that it makes."""
        possible = [s for s in material()[section] if "needs" not in s or self._things[s["needs"]]]
        step = self._random.choice(possible)
        thing = dict(self._earlier(self._things[step["needs"]])) if "needs" in step else {}
        thing |= {key: str(Phrase.of(each, self._random)) for key, each in step["fields"].items()}
        self._things[step["makes"]].append(thing)
        return step, thing

    def _earlier(self, items: Sequence[T]) -> T:
        """Any item alike, or else each doubling of the distance alike."""
        if self._random.random() < _FAR:
            return self._random.choice(items)
        return items[-int(len(items) ** self._random.random())]


def _only(keys: Sequence[str], thing: dict[str, str]) -> dict[str, str]:
    return {key: thing[key] for key in keys}


def _exchange(ask: str, answer: str) -> list[Message]:
    return [{"role": "user", "content": ask}, {"role": "assistant", "content": answer}]


def _tool_exchange(ask: str, call_id: str, call: Any, result: str, answer: str) -> list[Message]:
    calls = [{"id": call_id, "type": "function", "function": call}]
    return [
        {"role": "user", "content": ask},
        {"role": "assistant", "content": "", "tool_calls": calls},
        {"role": "tool", "tool_call_id": call_id, "name": call["name"], "content": result},
        {"role": "assistant", "content": answer},
    ]


def _takes_tool_calls(encoder: Encoder) -> bool:
    """If the template would drop or refuse them, they are written as plain messages."""
    messages = _tool_exchange("Ask", "call00000", {"name": "tool", "arguments": {}}, "{}", "Done")
    return not encoder.left_out(Content(_WHERE, _amid(messages)))


def _amid(messages: list[Message]) -> Chat:
    """Templates treat the first and last turns apart, so these go between others, with cuts."""
    first, *rest = messages
    other = _exchange(f"{_CUT}Hello", "Hello")
    marked = [*other, first | {"content": _CUT + first["content"]}, *rest, *other, *other]
    return Chat(marked, [], is_pair=False)


def _tokens(encoder: Encoder, messages: list[Message], opens: bool) -> Row:
    """From the first word of these messages up to that of the next one."""
    text, templated = encoder.chat_text(_WHERE, _amid(messages), plain_chat=True)
    opening, _, own, *_ = text.replace(f" {_CUT}", f"{_CUT} ").split(_CUT)
    return encoder.tokenise(_WHERE, opening * opens + own, special=opens and not templated)
