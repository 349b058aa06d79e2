"""A verdict covers the launch's whole length in its own dtype, or says that it does not."""

import json
from dataclasses import replace

import pytest
import torch

import kvcalib
from kvcalib.cli.main import run
from kvcalib.evaluation import inputs
from kvcalib.evaluation.simulator.cache import QuantisedCache
from testkit.models.tiny import save_model
from tests.support.runs import all_codes, calibrated, codes, enough_rows, finding, write_rows

pytestmark = pytest.mark.slow

RANDOM_MODEL = {"device": "cpu", "allow": "nonsense-model"}


@pytest.fixture(scope="module")
def long(tmp_path_factory):
    folder = tmp_path_factory.mktemp("long")
    model = save_model(folder / "model", max_position_embeddings=131_072)
    return calibrated(model, folder / "out", max_length=600)


@pytest.fixture(autouse=True)
def lower_bound(monkeypatch):
    monkeypatch.setattr(inputs, "TESTED_ON_CPU", 1024)


@pytest.fixture
def rows(tmp_path):
    return {"data": write_rows(tmp_path / "rows.jsonl", [256] * 64), "samples": 8, "device": "cpu"}


@pytest.fixture
def fault_from(monkeypatch):
    """From this position on, the cache gives the model the opposite of what it should."""

    def plant(position):
        attend = QuantisedCache.attend

        def faulty(cache, attention, *rest):
            v = attention.v.clone()
            v[:, position:] *= -40
            return attend(cache, replace(attention, v=v), *rest)

        monkeypatch.setattr(QuantisedCache, "attend", faulty)

    return plant


def test_a_sound_checkpoint_passes_at_its_full_length_with_no_further_flag(sound, rows):
    result = kvcalib.verify(sound, **rows)
    assert (result.verdict, result.ok, result.confirmed) == ("PASSED", True, True)
    assert result.quality.longest_row == result.to_json()["subject"]["served_length"] == 512
    assert 0 < result.quality.kl_floor < result.quality.kl


@pytest.mark.parametrize("line", [None, [], ["--max-model-len", "131072"]], ids=str)
def test_a_launch_beyond_what_was_tested_is_unconfirmed(long, rows, line):
    result = kvcalib.verify(long, engine_args=line, **rows)
    assert result.verdict == "UNCONFIRMED" and codes(result, "doubt") == {"length-untested"}
    assert "131,072 tokens, and only 1,024" in result.doubts[0]
    flag = "--context" if line is None else "--max-model-len"
    assert f"`{flag} 1024`" in finding(result, "length-untested").fix


@pytest.mark.parametrize(
    "cap",
    [
        {"context": 1024},
        {"context": 4096, "engine_args": ["--max-model-len", "1024"]},
    ],
    ids=str,
)
def test_a_launch_that_is_capped_at_the_tested_length_passes(long, rows, cap):
    result = kvcalib.verify(long, **rows, **cap)
    assert result.confirmed and "--max-model-len 1024" in result.engines["vllm"].serve_command


def test_calibrate_s_proof_has_the_served_length_too(long, tmp_path):
    options = {"samples": 2, "max_length": 600, "method": "amax"} | RANDOM_MODEL
    result = kvcalib.calibrate(long, tmp_path / "whole", **options)
    assert result.verdict == "UNCONFIRMED" and result.quality.longest_row == 1024
    assert finding(result, "length-untested") == finding(
        kvcalib.verify(result.output, samples=1, **RANDOM_MODEL), "length-untested"
    )
    capped = kvcalib.calibrate(long, tmp_path / "capped", context=700, **options)
    assert capped.ok and capped.engines["vllm"].serve_command.endswith("--max-model-len 700")
    assert "kvcalib_fitted_context" not in (capped.output / "config.json").read_text()


def test_short_rows_are_packed_to_reach_the_length(long, rows):
    result = kvcalib.verify(long, context=4096, max_length=4096, **rows)
    assert result.confirmed and result.quality.longest_row == 4096
    assert [kind.kind for kind in result.quality.kinds] == ["rows.jsonl"]
    assert result.quality.distinct_tokens == result.quality.tokens


def test_built_in_text_takes_over_where_the_user_s_runs_out(long, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", [100, 50])
    quality = kvcalib.verify(long, data=data, context=3000, max_length=3000, **RANDOM_MODEL).quality
    tokens = {kind.kind: kind.tokens for kind in quality.kinds}
    assert tokens.pop("rows.jsonl") == 150 and sum(tokens.values()) == 2900
    assert set(tokens) == {"near copies", "linked records", "tool calls"}


def test_retrieval_runs_beyond_the_built_in_documents_without_data(long):
    options = {"task": "retrieval", "task_limit": 1, "samples": 1, "max_length": 3000}
    (task,) = kvcalib.verify(long, **options, **RANDOM_MODEL).tasks
    assert max(part.length or 0 for part in task.parts) == 3000


def test_a_fault_fails_only_a_launch_that_can_reach_it(sound, tmp_path, fault_from):
    fault_from(256)
    rows = {"data": write_rows(tmp_path / "rows.jsonl", [512] * 8), "device": "cpu"}
    assert kvcalib.verify(sound, **rows).verdict == "FAILED"
    assert kvcalib.verify(sound, engine_args=["--max-model-len", "256"], **rows).confirmed


def test_with_no_flags_a_fault_near_the_end_fails(sound, fault_from):
    fault_from(450)
    assert kvcalib.verify(sound, **RANDOM_MODEL).verdict == "FAILED"


@pytest.mark.parametrize(
    ("line", "served"),
    [([], "bfloat16"), (["--dtype", "float16", "--attention-backend", "TRITON_ATTN"], "float16")],
)
def test_the_model_runs_in_the_dtype_that_is_served(sound, rows, line, served):
    result = kvcalib.verify(sound, engine_args=line, **rows)
    assert result.subject.dtype == served and "dtype-untested" not in all_codes(result)
    other = kvcalib.verify(sound, engine_args=line, dtype="float32", **rows)
    assert not other.ok and served in finding(other, "dtype-untested").message


def test_a_float16_model_runs_in_the_dtype_that_the_printed_command_gives(tmp_path, rows):
    checkpoint = calibrated(save_model(tmp_path / "model", dtype=torch.float16), tmp_path / "out")
    result = kvcalib.verify(checkpoint, engine="vllm==0.35.0", **rows)
    assert "--dtype bfloat16" in result.engines["vllm"].serve_command
    assert result.confirmed and result.subject.dtype == "bfloat16"


def test_the_status_is_the_verdict(sound, tmp_path, capsys):
    def status(*flags):
        code = run(["verify", str(sound), *map(str, flags)])
        return code, capsys.readouterr().out

    data, plugin = ("--data", enough_rows(tmp_path / "rows.jsonl")), ("--", "--worker-cls", "my.W")
    code, shown = status(*data)
    assert code == 0 and "PASSED" in shown and len(shown.splitlines()) <= 20
    assert all(word in shown for word in ("floor", "50% saved", "Serve with", "Roll back"))
    assert "k_scale" not in shown and "k_scale" in status(*data, "--verbose")[1]
    assert status(*data, *plugin)[0] == status("--static", "--strict", *plugin)[0] == 3
    code, shown = status(*data, "--allow", "unmodelled-flag", *plugin)
    assert code == 0 and "Allowed    unmodelled-flag" in shown
    assert status(*data, "--max-kl", "0")[0] == 1


@pytest.mark.parametrize(
    "command",
    [
        ["verify", "{0}", "--static"],
        ["apply", "{0}", "{0}", "-o", "{1}"],
        ["calibrate", "{0}", "-o", "{1}", "--no-verify", "--samples", "1", "--method", "amax"],
        ["calibrate", "{0}", "-o", "{1}", "--dry-run"],
    ],
    ids=lambda command: command[0] + command[-1],
)
def test_what_was_not_measured_is_never_called_passed(sound, tmp_path, capsys, command):
    assert run([word.format(sound, tmp_path / "a") for word in command]) == 0
    shown = capsys.readouterr().out
    assert "NOT MEASURED" in shown and "PASSED" not in shown
    assert run([*(word.format(sound, tmp_path / "b") for word in command), "--json"]) == 0
    document = json.loads(capsys.readouterr().out)
    assert document["ok"] and not document["confirmed"]
