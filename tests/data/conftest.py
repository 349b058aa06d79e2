import json
import shutil

import pytest

from kvcalib.checkpoint.contents import open_checkpoint
from kvcalib.commands.recipe import load_recipe
from kvcalib.data.encode import Encoder
from kvcalib.data.select import calibration_rows
from kvcalib.errors import KvcalibError
from testkit.models.checkpoints import base_model
from testkit.models.tiny import save_tokenizer


@pytest.fixture(scope="session")
def encoder():
    """One token a byte after a BOS, 264 ids, and a context of 512."""
    return Encoder(open_checkpoint(base_model("llama")))


@pytest.fixture
def with_template(tmp_path):
    def with_template(template, files=()):
        folder = tmp_path / "model"
        shutil.copytree(base_model("llama"), folder, ignore=shutil.ignore_patterns("*.jinja"))
        save_tokenizer(folder, template)
        for name, text in dict(files).items():
            (folder / name).write_text(text)
        return Encoder(open_checkpoint(folder))

    return with_template


@pytest.fixture
def read(encoder):
    def read(*data, encoder=encoder, **options):
        return calibration_rows(encoder, load_recipe(None, {"data": data} | options), False)[0]

    return read


@pytest.fixture
def texts(encoder):
    return lambda rows: [encoder.tokenizer.decode(row.tolist()) for row in rows.rows]


@pytest.fixture
def refusal(read):
    def refusal(*data, **options):
        with pytest.raises(KvcalibError) as caught:
            read(*data, **options)
        return f"{caught.value} {caught.value.fix}"

    return refusal


@pytest.fixture
def save(tmp_path):
    """Bytes or text as they are; a list as JSON Lines."""

    def save(content, name="rows.jsonl"):
        if isinstance(content, list):
            content = "".join(json.dumps(row) + "\n" for row in content)
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save
