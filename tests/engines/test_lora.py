"""An adapter that was trained on the source does not fit edited Q and K weights."""

import pytest

import kvcalib
from testkit.models import checkpoints as ck
from tests.engines.test_fitted_context import fitted
from tests.support.runs import all_codes, calibrated, finding

CODE = "lora-on-edited-weights"
LINES = {
    "vllm": "--enable-lora --max-lora-rank 64 --lora-modules sql=/adapters/a chat=org/b",
    "sglang": "--lora-paths sql=/adapters/a chat=org/b --max-loras-per-batch 2",
}


@pytest.fixture(scope="module")
def aligned(tiny_llama, tmp_path_factory):
    output = tmp_path_factory.mktemp("aligned") / "out"
    return calibrated(tiny_llama, output, method="search", align=True, engine=list(LINES))


def launched(folder, line, **flags):
    return kvcalib.verify(folder, static=True, engine_args=line.split(), **flags)


@pytest.mark.slow
@pytest.mark.parametrize("engine", LINES)
def test_the_finding_names_the_edit_and_the_adapters(aligned, tmp_path, engine):
    for folder, edit in ((aligned, "--align"), (fitted(tmp_path), "--fit")):
        message = finding(launched(folder, LINES[engine], engine=engine), CODE).message
        assert message.startswith(edit) and "(sql, chat)" in message and "/" not in message
    assert launched(aligned, LINES[engine], engine=engine).verdict == "UNCONFIRMED"
    assert launched(aligned, LINES[engine], engine=engine, allow=CODE).ok


def test_adapters_that_are_loaded_later_count_too(aligned):
    assert CODE in all_codes(launched(aligned, "--enable-lora"))
    assert launched(aligned, "--enable-lora --no-enable-lora").ok


@pytest.mark.parametrize("engine", LINES)
def test_unedited_weights_get_no_finding(tmp_path, engine):
    assert not launched(ck.make_checkpoint(tmp_path / "out"), LINES[engine], engine=engine).findings
