"""`--run` and `--server` on the real SGLang, which serves on a CPU with torch_native."""

import shutil
from unittest import mock

import pytest

import kvcalib
from kvcalib.evaluation import generations, process
from kvcalib.evaluation.process import ask as ask_engine
from kvcalib.evaluation.server import ask as ask_server
from testkit.engines.sglang import serving
from testkit.models.tiny import save_model
from tests.oracles.sglang.interpreter import ON_CPU, interpreter
from tests.support.runs import (
    WAIVED,
    all_codes,
    calibrated,
    codes,
    finding,
    rescaled,
    scale_weights,
    write_rows,
    written_scales,
)

pytestmark = pytest.mark.slow

CONTEXT = 640  # room for a note to retrieve, in several pieces of a prompt
LINE = [*ON_CPU, "--kv-cache-dtype", "fp8_e4m3", "--context-length", str(CONTEXT)]


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    return interpreter(tmp_path_factory.mktemp("sglang") / "python")


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory, python):
    """Larger weights than usual, so that it has opinions to lose."""
    folder = tmp_path_factory.mktemp("served")
    source = save_model(folder / "model", initializer_range=0.09, max_position_embeddings=CONTEXT)
    return calibrated(source, folder / "out")


@pytest.fixture
def verify(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(generations, "NEW_TOKENS", 24)
    monkeypatch.setattr(ask_engine, "_MOST_DECODES", 128)
    monkeypatch.setattr(ask_server, "NEW_TOKENS", 8)
    monkeypatch.setattr(ask_server, "_CUTS_A_BAND", 32)
    data = write_rows(tmp_path / "rows.jsonl", [CONTEXT] * 2)
    usual = {"engine": "sglang", "data": data, "device": "cpu", "engine_args": LINE, **WAIVED}
    return lambda judged=checkpoint, **options: kvcalib.verify(judged, **usual | options)


def test_run_reads_the_scales_that_are_held_and_measures_a_backend_that_ignores_them(
    verify, python, checkpoint
):
    with mock.patch.object(process, "as_seen", wraps=process.as_seen) as as_seen:
        line = [*LINE, "--enable-trace", "--speculative-algorithm", "NGRAM"]
        result = verify(run=True, engine_python=python, task=["retrieval"], engine_args=line)
    *_, seen, in_16_bits = as_seen.call_args.args
    held = [layer.scales.of(kind)[0] for layer in seen.layers for kind in "kv"]
    written = sorted(written_scales(checkpoint).items())
    assert held == [scale for name, (scale,) in written if not name.endswith("q_scale")]
    assert (seen.cache, in_16_bits.cache, seen.max_length) == ("fp8_e4m3", "bfloat16", CONTEXT)

    engine, observed = result.engines["sglang"], result.observation
    assert (engine.observed, engine.version, engine.backend) == (True, "1.0.1", "torch_native")
    assert "scales-ignored" in all_codes(result) and "prediction-differs" not in all_codes(result)
    assert observed.kl == pytest.approx(result.quality.kl, rel=0.15)
    assert observed.kl_decode == pytest.approx(result.quality.kl_decode, rel=0.3)
    assert (observed.longest_position, observed.generated_tokens) == (CONTEXT - 1, 4 * 24)
    assert "--enable-trace, --speculative-algorithm." in finding(result, "run-differs").message
    assert "--speculative-algorithm" in finding(result, "unmodelled-flag").message
    assert result.tasks and not codes(result) & {"engine-failure", "engine-kl"}


def test_run_gives_the_error_that_stopped_a_scheduler(verify, python, checkpoint, tmp_path):
    only_v = rescaled(checkpoint, tmp_path / "only-v", None, "k_scale")
    result = verify(only_v, run=True, engine_python=python)
    assert "does not start: AssertionError" in finding(result, "engine-failure").message


def test_a_sound_server_passes_to_its_full_length_and_other_weights_fail(
    verify, python, checkpoint, tmp_path
):
    other = shutil.copytree(checkpoint.with_name("model"), tmp_path / "other")
    scale_weights(other, {"1.self_attn.k_proj.weight": 2})
    with serving(python, tmp_path, ["--model-path", checkpoint, *LINE]) as url:
        result = verify(server=url)
        wrong = verify(calibrated(other, tmp_path / "out"), server=url)
    info, said = result.server_info, finding(result, "server-sound").message
    assert (info.engine, info.version, info.cache_dtype) == ("sglang", "1.0.1", "fp8_e4m3")
    assert not all_codes(result) & {"server-differs", "length-untested"}
    assert "mild fault" not in said and "server-mismatch" in codes(wrong)
