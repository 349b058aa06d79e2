"""One short chat, and ways to store it."""

import csv
import io
import json

import pyarrow

USER, ASSISTANT = {"role": "user", "content": "a\nb"}, {"role": "assistant", "content": "c"}
CHAT = "<s>[user] a\nb\n[assistant] c\n"  # as the tiny models' template writes the two
BATCH = {"custom_id": "1", "method": "POST", "url": "/v1/..."}


def as_csv(row):
    stream = io.StringIO()
    cells = [value if isinstance(value, str) else json.dumps(value) for value in row.values()]
    csv.writer(stream).writerows([row, cells])
    return stream.getvalue()


def zstd(content):
    return pyarrow.compress(content, "zstd", asbytes=True)
