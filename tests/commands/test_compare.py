"""`compare`, on kvcalib's own path and on a stand-in for vLLM."""

import json
import shutil
from collections import Counter

import pytest

import kvcalib
from cli.main import run
from kvcalib.errors import OptionError
from kvcalib.report.document import render_page
from kvcalib.runtime.loader import WeightLoader
from tests.evaluation.test_run import Stage
from tests.support.runs import (
    QUICK,
    SHORT,
    WAIVED,
    all_codes,
    calibrated,
    codes,
    enough_rows,
    finding,
    rescaled,
    scale_weights,
    verified,
)

pytestmark = pytest.mark.slow

FEW = ["bfloat16", "fp8", "int4_per_token_head"]


def compared(checkpoint, **options):
    return kvcalib.compare(checkpoint, **SHORT | QUICK | WAIVED | options)


def by_name(result):
    return {candidate.name: candidate for candidate in result.candidates}


def left_out(result):
    found = (each for each in result.findings if each.code == "cache-left-out")
    return {each.message.partition(" is left out")[0]: each for each in found}


def test_one_read_of_each_layer_serves_every_candidate(sound, monkeypatch):
    reads, read = Counter(), WeightLoader.read

    def counted(loader, names):
        reads.update(names)
        return read(loader, names)

    monkeypatch.setattr(WeightLoader, "read", counted)
    result = compared(sound, skip_layer=[1])
    assert len(result.candidates) == 7 and len(reads) > 18 and set(reads.values()) == {1}


def test_each_row_is_what_verify_measures_of_its_command(sound):
    result = compared(sound)
    rows, scaled = by_name(result), verified(sound)
    assert result.ok and result.recommended is rows["fp8 with its scales"]
    assert result.quality == scaled.quality and rows["16 bits"].kl == 0
    assert rows["fp8 at 1.0"].kl == scaled.quality.kl_unscaled
    assert rows["fp8 at 1.0"].serve_command is None
    int8 = rows["int8_per_token_head"]
    alone = verified(sound, engine_args=int8.serve_command.split()[3:])
    assert (int8.kl, int8.kl_interval) == (alone.quality.kl, alone.quality.kl_interval)
    assert int8.bytes_per_token == alone.capacity.bytes_per_token
    assert "does not take heads of size 32" in left_out(result)["nvfp4"].message
    assert "not this model&#39;s" in render_page(result, "model")


def test_a_slower_kernel_is_reported_as_verify_reports_it(sound, monkeypatch):
    assert "slower-kernel" not in all_codes(compared(sound, cache=FEW))
    monkeypatch.setattr("kvcalib.evaluation.simulator.specialised_faults", ["Triton 9 (TypeError)"])
    result = compared(sound, cache=FEW)
    assert result.ok and "Triton 9" in finding(result, "slower-kernel").message
    assert finding(result, "slower-kernel") == finding(verified(sound), "slower-kernel")


def test_when_fp8_loses_too_much_layers_are_skipped(sound, fit_trials):
    kl = verified(sound).quality.kl
    result = compared(sound, cache=FEW, max_kl=0.8 * kl)
    best, plain = result.recommended, by_name(result)["fp8 with its scales"]
    assert result.ok and len(best.skip_layers) == 1 and best.kl < 0.8 * kl
    assert "--kv-cache-dtype-skip-layers" in best.serve_command and "high-kl" in plain.faults
    assert 1 < best.speed.decode < plain.speed.decode and best.gain == pytest.approx(4 / 3)
    assert "kvcalib verify" in finding(result, "fp8-fails").fix
    assert "fit-estimate" not in all_codes(result)


def test_there_is_no_pass_when_only_16_bits_would(sound, quick_fit, fit_trials):
    result = compared(sound, cache=["bfloat16", "fp8", "int8_per_token_head"], max_kl=1e-9)
    assert not result.ok and not result.recommended and not by_name(result)["16 bits"].faults
    assert " with fp8 " in finding(result, "fit-estimate").message
    assert codes(compared(sound, cache=["bfloat16", "nvfp4"])) == {"no-cache-passes"}


def test_under_strict_the_recommended_cache_is_one_that_verify_passes(tiny_llama, tmp_path):
    factors = {f"layers.1.self_attn.{name}_proj.weight": 24 for name in "qk"}
    model = scale_weights(shutil.copytree(tiny_llama, tmp_path / "model"), factors)
    flags = {"data": enough_rows(tmp_path / "rows.jsonl"), "strict": True, "max_kl": 10}
    flags |= {"device": "cpu", "engine_args": ["--max-model-len", "256"]}
    for checkpoint in (calibrated(model, tmp_path / "out", max_length=400), tiny_llama):
        result = kvcalib.compare(checkpoint, cache=["fp8", "int8_per_token_head"], **flags)
        assert result.ok and result.recommended.name == "int8_per_token_head"
        for row in (row for row in result.candidates if row.serve_command):
            alone = kvcalib.verify(
                checkpoint,
                kv_cache_dtype=row.cache,
                **flags | {"engine_args": row.serve_command.split()[3:]},
            )
            assert alone.ok == (not row.faults)


def test_scales_that_clip_are_never_recommended_whatever_the_limit(sound, tmp_path):
    result = compared(rescaled(sound, tmp_path / "small", 0.1), cache=FEW, max_kl=100)
    assert result.recommended.name == "int4_per_token_head"
    assert by_name(result)["fp8 with its scales"].faults == ("clipping",)


def test_a_model_without_scales_is_compared_at_one(tiny_llama, capsys):
    flags = ["--samples", "2", "--max-length", "64", "--cache", "fp8", "--cache", "fp8_e4m3"]
    assert run(["compare", str(tiny_llama), *flags, "--json", "--", "--port", "1"]) == 1
    document = json.loads(capsys.readouterr().out)
    (row,) = document["candidates"]
    assert (row["cache"], row["backend"], row["faults"]) == (
        "fp8_e4m3",
        "FLASH_ATTN",
        ["uncalibrated"],
    )
    assert row["serve_command"].endswith("--kv-cache-dtype fp8 --port 1")
    assert row["bytes_per_token"] == document["capacity"]["bytes_per_token"] == 256
    assert run(["compare", str(tiny_llama), *flags]) == 1
    shown = capsys.readouterr().out
    assert "fp8 with scales is left out" in shown and "ratios of kvcalib's benchmark" in shown


def test_16_bits_get_a_backend_that_does_not_misread_them(sound):
    result = compared(sound, cache=FEW[:2], gpu="b200")
    assert by_name(result)["16 bits"].backend == "FLASH_ATTN"
    assert "Your GPU or backend is another" in render_page(result, "model")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"engine": "sglang"}, "no other engine"),
        ({"cache": "fp9"}, "has no --kv-cache-dtype fp9"),
        ({"engine_args": ["--kv_cache_dtype=auto"]}, "compare sets for each"),
        ({"engine_python": "python"}, "for an engine to start"),
    ],
    ids=str,
)
def test_bad_options_are_refused(sound, options, cause):
    with pytest.raises(OptionError, match=cause):
        compared(sound, **options)


def test_under_run_the_engine_decides_what_is_served_and_what_is_fastest(
    sound, tmp_path, monkeypatch
):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    faults = {"refuses": ["nvfp4"], "lossy": ["fp8"], "seconds": {"int2": 0.002, "fp8": 0.001}}
    stage = Stage(tmp_path, sound).engine(**faults)
    options = {
        "run": True,
        "engine_python": stage.python,
        "data": stage.data,
        "samples": 2,
    } | WAIVED
    result = kvcalib.compare(sound, cache=["nvfp4", "bfloat16", "fp8", "int2"], **options)
    rows, best = by_name(result), result.recommended
    assert result.ok and result.engines["vllm"].observed and not result.quality
    assert (best.cache, best.bytes_per_token, best.gain) == ("int2", 256, 2)
    assert (
        result.capacity.observed
        and best.speed.source == "engine"
        and best.speed.decode == pytest.approx(2)
    )
    assert best.speed.decode_tokens_per_second == pytest.approx(best.speed.sequences / 0.002)
    assert rows["fp8 with its scales"].faults == ("engine-kl",) and not rows["fp8 at 1.0"].speed
    assert "No valid attention backend" in left_out(result)["nvfp4"].message
    assert finding(result, "fp8-fails") and not stage.survivors()
    assert "Timed in your vLLM" in render_page(result, "model")


def test_the_row_at_one_is_that_of_an_engine_that_never_had_scales(sound, tmp_path, monkeypatch):
    """The stand-in answers with noise if its scales change once it has loaded."""
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    stage = Stage(tmp_path, sound).engine()
    options = {"run": True, "engine_python": stage.python, "data": stage.data, "samples": 2}
    rows = by_name(kvcalib.compare(sound, cache="fp8", **options | WAIVED))
    assert rows["fp8 at 1.0"].kl == pytest.approx(rows["fp8 with its scales"].kl)
    held = [start["scales"] for start in stage.loads]
    assert held[0] == [1.0, 1.0] and 1.0 not in held[1]


def test_under_run_scales_that_clip_fail_as_they_do_in_verify(sound, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    clipping = rescaled(sound, tmp_path / "small", 0.1)
    stage = Stage(tmp_path, clipping).engine()
    options = {"run": True, "engine_python": stage.python, "data": stage.data, "device": "cpu"}
    result = kvcalib.compare(clipping, cache="fp8", samples=2, max_kl=100, **options)
    assert not result.ok and result.observation.kl < 0.05
    assert by_name(result)["fp8 with its scales"].faults == ("clipping",)
