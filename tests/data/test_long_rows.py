"""A row costs little more than its own text, however much of it is cut off."""

import json
import os
import random
import subprocess
import sys
from importlib.resources import files

import pytest

from kvcalib.checkpoint.contents import open_checkpoint
from kvcalib.data.content import content_of
from kvcalib.data.encode import Encoder
from kvcalib.data.records import Record

pytestmark = pytest.mark.hub

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROSE = (files("kvcalib.data") / "corpus" / "heldout.jsonl").read_text("utf-8")
# Prints the growth of the peak resident size, in MiB, once the tokenizer is loaded.
MEASURE = """
import re, resource, sys
from pathlib import Path
resource.setrlimit(resource.RLIMIT_AS, (4 * 10**9, 4 * 10**9))
from kvcalib.checkpoint.contents import open_checkpoint
from kvcalib.data.encode import Encoder
from kvcalib.data.sample import draw
from kvcalib.options import DataOptions

def mebibytes(name):
    return int(re.search(name + r":\\s*(\\d+)", Path("/proc/self/status").read_text())[1]) // 1024

encoder = Encoder(open_checkpoint(sys.argv[1]))
encoder.tokenizer("warm")
before = mebibytes("VmRSS")
for path in sys.argv[2:]:
    content = draw(DataOptions(data=path))[0][0].content
    assert len(encoder.encode_start(content, 64)) > 64
    encoder.left_out(content)
    del content
    print(mebibytes("VmHWM") - before)
"""


def turns(texts):
    return [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(texts)]


def shapes(text, size):
    pieces = [text[start : start + size] for start in range(0, len(text), size)]
    return {
        "text": {"text": text},
        "one message": {"messages": turns([text])},
        "many messages": {"messages": turns(pieces)},
        "pair": {"prompt": text[: len(text) // 2], "response": text[len(text) // 2 :]},
        "tools": {"messages": turns(["Hi! " * 99]), "tools": [{"name": "f", "description": text}]},
    }


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_30_mb_chat_takes_about_the_memory_of_text_under_a_4_gb_cap(save):
    rows = shapes("Some words of a long row. " * (29_000_000 // 26), 1000)
    paths = [save(json.dumps(row), f"{name}.jsonl") for name, row in rows.items()]
    # Each thread reserves address space, which would make the result depend on the cores.
    threads = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS"), "1")
    command = [sys.executable, "-c", MEASURE, MODEL, *paths]
    peaks = subprocess.check_output(command, text=True, env=os.environ | threads)
    text, *chats = map(int, peaks.split())
    assert len(chats) == 4 and max(chats) < text + 5 * 30  # the template's copies of the row


@pytest.mark.parametrize("seed", range(4))
def test_a_cut_row_starts_with_the_ids_of_the_whole(seed):
    encoder, choose = Encoder(open_checkpoint(MODEL)), random.Random(seed)
    text = " " * choose.choice([0, 20_000]) + PROSE[choose.randrange(20_000) :][:30_000]
    for row in shapes(text, choose.randint(20, 3000)).values():
        content, length = content_of(Record("row", row), None), choose.randint(1, 900)
        start, whole = encoder.encode_start(content, length), encoder.encode(content)
        assert start[: length + 1].tolist() == whole[: length + 1].tolist()
        assert len(start) < len(whole) or "tools" in row


def test_a_template_that_starts_with_the_end_of_the_chat(with_template):
    encoder = with_template("{% for m in messages | reverse %}{{ m.content }}{% endfor %}")
    content = content_of(Record("row", {"messages": turns(["a" * 50] * 9999 + ["last"])}), None)
    assert encoder.tokenizer.decode(encoder.encode_start(content, 4)[:4].tolist()) == "last"
