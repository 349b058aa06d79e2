"""The composed text that tests recall, and the packing of short rows."""

import re
from itertools import pairwise

import numpy as np
import pytest

from kvcalib.checkpoint.contents import open_checkpoint
from kvcalib.data.encode import Encoder
from kvcalib.data.novelty import distinct_tokens
from kvcalib.data.positions import packed
from kvcalib.data.recall import KINDS, compose
from kvcalib.results import Limits

PLAIN = "{{ bos_token }}{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"
CALLS = "{% for c in m.tool_calls %}<call>{{ c.function | tojson }}{% endfor %}{% endfor %}"
STRICT = "{{ raise_exception('no') if messages | selectattr('role', 'eq', 'tool') | list }}"
TEMPLATES = {
    "none": None,
    "drops calls": PLAIN,
    "refuses tools": STRICT + PLAIN,
    "refuses all": "{{ raise_exception('no') }}",
    "marks the last turn": PLAIN.replace("{{ m.content", "{{ '<last>' if loop.last }}{{ m.content"),
    "takes tools": PLAIN.replace("{% endfor %}", CALLS),
}


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_row_is_one_conversation_of_every_kind_with_any_template(name, with_template):
    encoder = with_template(TEMPLATES[name])
    row = compose(encoder, 8192)
    text = encoder.tokenizer.decode(row.ids)
    assert len(row.ids) == 8192 and text.rfind("<s>") == 0
    assert not re.search("Hello|kvcalib|<last>", text)
    assert ("<call>" in text) == ("<tool>" in text) == (name == "takes tools")
    assert (row.spans[0][0], row.spans[-1][1]) == (0, 8192)
    assert all(one[1] == other[0] for one, other in pairwise(row.spans))
    assert {kind for *_, kind in row.spans} == set(KINDS)
    for start, end, kind in row.spans[:-1]:
        own = encoder.tokenizer.decode(row.ids[start:end])
        assert ('"arguments"' in own, "order book" in own) == (kind == KINDS[2], kind == KINDS[1])


@pytest.mark.parametrize("length", [1, 100, 3000])
def test_a_row_is_the_start_of_a_longer_one_and_another_seed_gives_new_text(length, encoder):
    row, longer = (compose(encoder, n, seed=3).ids for n in (length, 4000))
    assert row.tolist() == longer[:length].tolist()
    assert distinct_tokens([longer, compose(encoder, 4000).ids]) > 1.4 * distinct_tokens([longer])


def recalled(ids, run):
    """Each position whose last `run` tokens came before, and the distance to the nearest copy."""
    last = {}
    for at in range(run, len(ids)):
        key = ids[at - run : at].tobytes()
        if key in last:
            yield at, at - last[key]
        last[key] = at


@pytest.mark.hub
def test_every_kind_recalls_from_every_distance_and_every_band_from_far_back():
    encoder = Encoder(open_checkpoint("HuggingFaceTB/SmolLM2-135M-Instruct"))
    row = compose(encoder, 131_072)
    assert distinct_tokens([row.ids[:8192]]) > 2 * Limits.distinct_tokens
    kinds = np.concatenate([[kind] * (end - start) for start, end, kind in row.spans])
    at, distance = np.array(list(recalled(row.ids, 16))).T
    for kind in KINDS:
        own = distance[kinds[at] == kind]
        assert np.histogram(own, 2 ** np.arange(9, 18))[0].min() > 100 and own.max() > 100_000
    far = at[distance > at / 2]
    assert np.histogram(far, np.arange(4096, 131_073, 4096))[0].min() > 20


def test_an_invoice_has_the_values_of_an_earlier_order_and_its_customer(encoder):
    text = encoder.tokenizer.decode(compose(encoder, 36_000).ids)
    invoices = list(
        re.finditer(
            r"invoice (\d+) (\w+ \w+) (\w+) (\w+) (\w+ \w+) (\w+) (\w+ \w+) is on file", text
        )
    )
    for invoice in invoices:
        order, name, month, seller, item, city, street = invoice.groups()
        assert f"order {name} {city} {item} {month} {seller} {order}" in text[: invoice.start()]
        assert f"customer {name} {street} {city}" in text[: invoice.start()]
    assert len(invoices) > 10


def test_short_rows_are_packed_to_a_length_and_each_long_one_opens_as_a_row_does():
    texts = [("ab"[n % 2], np.arange(10 * n, 10 * n + 4, dtype=np.int32)) for n in range(4)]
    whole, rest = packed(texts, 10)
    assert whole.ids.tolist() == [0, 1, 2, 3, 10, 11, 12, 13, 20, 21]
    assert whole.spans == ((0, 4, "a"), (4, 8, "b"), (8, 10, "a"))
    assert (rest.ids.tolist(), rest.spans) == ([30, 31, 32, 33], ((0, 4, "b"),))
    assert [len(row.ids) for row in packed(texts, 8)] == [8, 8]
