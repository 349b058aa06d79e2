"""The benchmarks' tiny models, and a way to edit a saved model's JSON."""

import json
from pathlib import Path

from benchmarks.tiny_models import SIZES, edit_tensors, save_model, save_tokenizer

__all__ = ["SIZES", "edit_json", "edit_tensors", "save_model", "save_tokenizer"]


def edit_json(file, change):
    document = json.loads(Path(file).read_text())
    change(document)
    Path(file).write_text(json.dumps(document))
