"""A fit holds up to its context: printed commands stay within it, and longer launches fail."""

import pytest

import kvcalib
from kvcalib.checkpoint.contents import open_checkpoint
from kvcalib.checkpoint.decoder import FITTED_CONTEXT
from kvcalib.checkpoint.edit import with_fitted_context
from kvcalib.cli import main
from kvcalib.engines.length import check_served_length
from kvcalib.errors import CheckpointError
from testkit.models import checkpoints as ck
from testkit.models.tiny import edit_json
from tests.support.runs import codes

FLAGS = {"vllm": "--max-model-len", "sglang": "--context-length", "trtllm": "--max_seq_len"}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}
LLAMA3 = {"rope_type": "llama3", "factor": 32.0, "original_max_position_embeddings": 512}
UNPROVEN = ("--static", "--allow", "fit-unproven")  # these checkpoints only claim a fit


def fitted(tmp_path, tokens=2048, context=8192, **keys):
    folder = ck.make_checkpoint(tmp_path / "fitted")
    keys |= {FITTED_CONTEXT: tokens, "max_position_embeddings": context}
    edit_json(folder / "config.json", lambda config: config.update(keys))
    return folder


def is_beyond(folder, **flags):
    findings = kvcalib.verify(folder, static=True, **flags).findings
    return ("beyond-fitted-context", "error") in {(f.code, f.severity) for f in findings}


def command(folder, engine="vllm"):
    return kvcalib.verify(folder, static=True, engine=engine).engines[engine].serve_command


@pytest.mark.parametrize("value", [0, -1, "2048", 2048.0, True, None, [2048]], ids=repr)
def test_a_malformed_fitted_context_is_refused(tmp_path, value):
    with pytest.raises(CheckpointError, match=FITTED_CONTEXT):
        kvcalib.verify(fitted(tmp_path, value), static=True)


def test_a_second_fit_keeps_the_shorter_context(tmp_path):
    plain = open_checkpoint(ck.make_checkpoint(tmp_path / "model"))
    once = with_fitted_context(plain, 100)
    assert (plain.decoder.fitted_context, once.config[FITTED_CONTEXT]) == (None, 100)
    assert [with_fitted_context(once, n).decoder.fitted_context for n in (50, 200)] == [50, 100]


def test_apply_keeps_the_models_fitted_context(tmp_path):
    source = ck.make_checkpoint(tmp_path / "source")
    result = kvcalib.apply(source, fitted(tmp_path), tmp_path / "out")
    assert open_checkpoint(tmp_path / "out").decoder.fitted_context == 2048
    assert not codes(result) and result.engines["vllm"].serve_command.endswith(
        "--max-model-len 2048"
    )


@pytest.mark.parametrize("engine", FLAGS)
@pytest.mark.parametrize(
    ("config", "longer"),
    [
        ({}, True),
        ({"context": None}, True),
        ({"context": 2048, "rope_scaling": YARN}, True),
        ({"context": 2048, "rope_parameters": {"rope_type": "linear", "factor": 2}}, True),
        ({"context": 2048, "rope_parameters": {"full_attention": YARN}}, True),
        ({"context": 2048, "model_max_length": 4096}, True),
        ({"context": 2048}, False),
        ({"context": 1024}, False),
        ({"context": 2048, "rope_scaling": LLAMA3}, False),
        (
            {"context": 2048, "rope_scaling": YARN | {"original_max_position_embeddings": 512}},
            False,
        ),
    ],
    ids=str,
)
def test_a_context_longer_than_the_fit_must_be_capped(tmp_path, engine, config, longer):
    folder = fitted(tmp_path, **config)
    printed = command(folder, engine)
    assert printed.endswith(f"{FLAGS[engine]} 2048") if longer else FLAGS[engine] not in printed
    assert not is_beyond(folder, engine=engine)
    assert is_beyond(folder, engine=engine, engine_args=["--port", "8000"]) == longer


@pytest.mark.parametrize("engine", FLAGS)
def test_a_launch_line_may_allow_the_fitted_context_and_no_more(tmp_path, engine):
    folder = fitted(tmp_path)
    lines = ([FLAGS[engine], length] for length in (1024, 2048, 2049))
    assert [is_beyond(folder, engine=engine, engine_args=w) for w in lines] == [False, False, True]


@pytest.mark.parametrize(
    ("line", "status"),
    [
        ("", 0),
        ("--max-length 2048 -- --max-model-len 2K", 0),
        ("--max-length 2049", 1),
        ("--", 1),
        ("-- --max-model-len 8192", 1),
        ("-- --max-model-len auto", 1),
        ("-- --max-model-len 2K --max_model_len=8k", 1),
    ],
)
def test_the_command_line_fails_beyond_the_fit(tmp_path, capfd, line, status):
    assert main.run(["verify", str(fitted(tmp_path)), *UNPROVEN, *line.split()]) == status
    assert ("beyond-fitted-context" in capfd.readouterr().out) == bool(status)


def test_a_servers_published_length_is_held_to_the_fit(tmp_path):
    decoder = open_checkpoint(fitted(tmp_path)).decoder
    plain = open_checkpoint(ck.make_checkpoint(tmp_path / "plain")).decoder
    (finding,) = check_served_length(decoder, 2049, "sglang")
    assert finding.code == "beyond-fitted-context" and "--context-length 2048" in finding.fix
    assert check_served_length(decoder, 2049)
    assert not check_served_length(decoder, 2048) and not check_served_length(decoder, None)
    assert not check_served_length(plain, 10**6)
