"""`verify --run`, against a stand-in for vLLM that fails in each of the ways that an engine can."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch

import kvcalib
from kvcalib.data.rows import Rows
from kvcalib.errors import EngineError, OptionError, UnsupportedError
from kvcalib.evaluation import generations
from kvcalib.evaluation.divergence import LISTED, estimated_kl
from kvcalib.evaluation.process.ask import _decode_steps
from kvcalib.report.document import render_page
from kvcalib.report.sections import summary
from kvcalib.runtime.job import Job
from testkit.models.tiny import save_model
from tests.support.runs import calibrated, codes, enough_rows, finding, layers_with, write_rows

pytestmark = pytest.mark.slow

STAND_IN = Path(__file__).parents[2] / "testkit/engines/stand_in"


class Stage:
    def __init__(self, folder, checkpoint):
        self.checkpoint, self.notes = checkpoint, folder / "notes.jsonl"
        self.data, self.python = enough_rows(folder / "rows.jsonl"), folder / "python"

    def engine(self, **faults):
        settings = json.dumps(faults | {"notes": str(self.notes)})
        variables = f"STAND_IN='{settings}' PYTHONPATH='{STAND_IN}'"
        self.python.write_text(f'#!/bin/sh\n{variables} exec {sys.executable} "$@"\n')
        self.python.chmod(0o755)
        return self

    def verify(self, checkpoint=None, **options):
        usual = {"run": True, "engine_python": self.python, "data": self.data, "device": "cpu"}
        usual |= {} if "engine_args" in options else {"context": 261}
        return kvcalib.verify(checkpoint or self.checkpoint, **usual | options)

    @property
    def starts(self):
        return self._noted("pids")

    @property
    def loads(self):
        return self._noted("scales")

    def _noted(self, key):
        return [
            note for note in map(json.loads, self.notes.read_text().splitlines()) if key in note
        ]

    def survivors(self):
        def runs(pid):
            state = subprocess.run(["cat", f"/proc/{pid}/stat"], capture_output=True, check=False)
            return state.stdout.rpartition(b") ")[2][:1] not in (b"", b"Z")

        pids = [pid for start in self.starts for pid in start["pids"]]
        wait_for(lambda: not any(map(runs, pids)), 10)
        return list(filter(runs, pids))


def wait_for(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)


@pytest.fixture
def stage(tmp_path, sound, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(generations, "NEW_TOKENS", 32)
    return Stage(tmp_path, sound)


def test_a_sound_launch_is_observed_on_a_release_and_a_gpu_that_are_not_modelled(stage, tmp_path):
    line = ["--hf-token", "secret", "--port", "1", "--otlp-traces-endpoint", "example.invalid"]
    result = stage.engine(version="0.99.0", gpu="NVIDIA X1", meet=True).verify(engine_args=line)
    assert result.ok and result.confirmed and not codes(result, "warning")
    document = result.to_json()
    engine, seen = document["engines"]["vllm"], document["observation"]
    assert (engine["observed"], engine["version"], engine["gpu"]) == (True, "0.99.0", "NVIDIA X1")
    assert 0 < seen["kl"] == pytest.approx(seen["kl_decode"], rel=0.1) and result.quality.kl > 0
    assert seen["acceptance"] is None
    assert seen["layers"][1] == {"layer": 1, "backend": "FLASH_ATTN", "kv_cache_dtype": "fp8_e4m3"}
    assert "secret" not in json.dumps(document) and "In the engine" in render_page(result, "model")

    launch, reference = stage.starts
    assert (launch["args"]["hf_token"], launch["args"]["otlp_traces_endpoint"]) == ("secret", None)
    assert reference["args"]["kv_cache_dtype"] == "bfloat16"
    environment = launch["environment"]
    assert (environment["VLLM_HOST_IP"], environment["VLLM_NO_USAGE_STATS"]) == ("127.0.0.1", "1")
    assert not stage.survivors() and not list(tmp_path.glob("kvcalib-run-*"))


@pytest.mark.parametrize(
    ("faults", "where"),
    [
        ({"noisy": ["prefill"]}, "In prefill"),
        ({"noisy": ["decode"]}, "In decode"),
        ({"noisy": ["prefill", "decode"], "after": 252}, "At positions 252 to 259"),
    ],
    ids=str,
)
def test_an_engine_that_answers_badly_fails_with_sound_scales(stage, faults, where):
    result = stage.engine(**faults).verify()
    assert codes(result) == {"engine-kl"}
    assert finding(result, "engine-kl").message.startswith(where)


@pytest.mark.parametrize("faults", [{"generated": 96}, {"generated": 900, "row": 2}], ids=str)
def test_a_fault_that_starts_late_in_a_generation_fails(stage, tmp_path, monkeypatch, faults):
    monkeypatch.setattr(generations, "NEW_TOKENS", 1024)
    monkeypatch.setattr("kvcalib.evaluation.simulator.score", lambda given, launches: launches)
    model = save_model(tmp_path / "model", max_position_embeddings=1100)
    options = {"data": write_rows(tmp_path / "long.jsonl", [1100]), "context": 1100, "samples": 1}
    stage.engine(noisy=["decode"], noise=2, **faults)
    result = stage.verify(calibrated(model, tmp_path / "out"), **options)
    seen, (late,) = result.observation, result.observation.bad_generations
    assert codes(result) == {"engine-kl"} and seen.generated_tokens == 4096
    assert seen.kl_decode < 0.001 and late.kl < 0.001 and 0 <= late.start - faults["generated"] < 80
    said = next(f for f in result.findings if f.message.startswith("In long generations"))
    assert "--backend" in said.fix and "--max-kl" not in said.fix


def test_every_band_of_a_long_row_has_decode_steps():
    text = Rows((np.zeros(131_071, np.int32), np.zeros(2048, np.int32)), "")
    positions = _decode_steps(text, seed=0)[:, 1]
    assert np.histogram(positions, [0, *(256 << n for n in range(10))])[0].min() >= 16
    assert positions.sum() < 1e7


def test_the_advice_for_a_shorter_engine_can_be_followed(stage):
    with pytest.raises(OptionError, match="vLLM takes 100 tokens") as raised:
        stage.engine(length=100).verify(context=None)
    assert "`--max-length 99`" in raised.value.fix
    result = stage.verify(context=None, max_length=99, allow=["too-little-text"])
    assert result.verdict == "PASSED" and result.subject.served_length == 100


def test_an_engine_that_loses_more_than_fp8_explains_is_a_warning(stage):
    result = stage.engine(noisy=["decode"], noise=0.45).verify()
    assert result.ok and codes(result, "warning") == {"engine-loses-more"}


def test_an_engine_that_gives_noise_with_any_cache_fails(stage):
    assert codes(stage.engine(sharpness=4).verify()) == {"nonsense-model"}


def test_scales_that_the_engine_drops_are_reported_against_the_file_and_the_prediction(stage):
    result = stage.engine(drops=True).verify()
    assert layers_with(result, "scale-dropped") == {0, 1}
    assert "layers 0-1 have other scales" in finding(result, "prediction-differs").message


def test_ranks_slices_of_per_head_scales_are_joined(stage, tiny_llama, tmp_path):
    per_head = calibrated(tiny_llama, tmp_path / "heads", granularity="head", max_length=400)
    result = stage.engine().verify(per_head, tp=2, skip_layer=[0])
    predicted = kvcalib.verify(per_head, static=True, tp=2, skip_layer=[0]).engines["vllm"]
    assert result.engines["vllm"].layers == predicted.layers and len(predicted.layers) == 1
    assert "prediction-differs" not in {each.code for each in result.findings}


def test_a_model_and_a_cache_that_kvcalib_cannot_run_are_judged(stage, monkeypatch):
    def refuse(*_):
        raise UnsupportedError("It has ALiBi.")

    monkeypatch.setattr(Job, "open", refuse)
    for cache in ("fp8", "int8_per_token_head", "int2_of_a_later_release"):
        result = stage.engine().verify(kv_cache_dtype=cache)
        assert result.ok and result.confirmed and result.observation and not result.quality
    assert not stage.engine(noisy=["prefill"]).verify(kv_cache_dtype="int8_per_token_head").ok
    with pytest.raises(UnsupportedError) as refusal:
        kvcalib.verify(stage.checkpoint, device="cpu")
    assert "--run" in refusal.value.fix


NGRAM = ["--speculative-config", '{"method": "ngram", "num_speculative_tokens": 4}']


def test_a_speculative_launch_passes_with_its_acceptance_rates(stage):
    result = stage.engine().verify(engine_args=[*NGRAM, "--max-model-len", "261"])
    seen = result.to_json()["observation"]
    assert result.verdict == "PASSED"
    assert (seen["acceptance"], seen["acceptance_16bit"]) == pytest.approx((0.7, 0.75))
    assert all(start["args"]["speculative_config"]["method"] == "ngram" for start in stage.starts)
    assert "70% of drafted tokens, and 75%" in dict(summary(result))["Accepted"]


@pytest.mark.parametrize("faults", [{"drafts": 0}, {"version": "0.24.0"}], ids=str)
def test_speculation_that_did_not_run_stays_a_doubt(stage, faults):
    result = stage.engine(**faults).verify(engine_args=[*NGRAM, "--max-model-len", "261"])
    (doubt,) = result.doubts
    assert "specul" in doubt and result.observation.acceptance is None


@pytest.mark.parametrize("drops", [False, True])
def test_a_draft_is_judged_by_the_scales_that_it_holds(stage, drops):
    config = {"model": str(stage.checkpoint), "num_speculative_tokens": 2, "kv_cache_dtype": "fp8"}
    line = ["--speculative-config", json.dumps(config), "--max-model-len", "261"]
    result = stage.engine(drops_draft=drops).verify(engine_args=line)
    assert result.verdict == "PASSED" and len(result.engines["vllm"].layers) == 2
    assert codes(result, "warning") == ({"draft-layer"} if drops else set())
    assert "kv_cache_dtype" not in stage.starts[1]["args"]["speculative_config"]


@pytest.mark.parametrize(
    ("faults", "where"),
    [
        ({}, None),
        ({"noisy": ["decode"]}, "On the adapter chat,"),
        ({"noisy": ["prefill"], "after": 252}, "On positions 252 to 259 with the adapter chat,"),
    ],
    ids=str,
)
def test_each_named_adapter_is_measured(stage, faults, where):
    line = "--enable-lora --lora-modules sql=/adapters/a chat=/adapters/bb --max-model-len 261"
    result = stage.engine(adapter="bb", **faults).verify(engine_args=line.split())
    kinds = [kind.kind for kind in result.observation.kinds]
    assert not result.doubts and {"the adapter sql", "the adapter chat"} < set(kinds)
    errors = [f.message[: len(where or "")] for f in result.findings if f.severity == "error"]
    assert errors == ([where] if where else [])


def test_the_result_says_which_flags_the_run_changed(stage):
    connector = '{"kv_connector": "NixlConnector", "kv_role": "kv_both"}'
    line = ["-dp", "2", "--kv-transfer-config", connector, "--max-model-len", "261"]
    result = stage.engine().verify(engine_args=line)
    assert "--data-parallel-size, --kv-transfer-config." in finding(result, "run-differs").message
    (doubt,) = result.doubts
    assert doubt.startswith("--kv-transfer-config")
    assert stage.starts[0]["args"]["data_parallel_size"] == 1


def test_what_was_not_observed_stays_a_doubt(stage):
    options = {"engine": "vllm==0.24.0", "gpu": "b200", "engine_args": ["--no-such-flag"]}
    result = stage.engine(layers=[1]).verify(**options)
    for doubt, subject in zip(
        result.doubts, ("layers 0", "--no-such", "0.24", "B200"), strict=True
    ):
        assert subject in doubt


@pytest.mark.parametrize(
    ("faults", "options", "cause"),
    [
        ({"start": "raise"}, {}, "does not start: ValueError: No valid attention backend"),
        ({"start": "worker"}, {}, "does not start: MemoryError: rank 1 is full"),
        ({"start": "twice"}, {}, "start: MemoryError: out of memory. Then RuntimeError: illegal"),
        ({"start": "crash"}, {}, "does not start: its process ended with status -11"),
        ({"start": "hang"}, {"engine_timeout": 3}, "does not start: --engine-timeout of 3 s"),
        ({"score": "raise"}, {}, "does not score the text: ValueError"),
        ({"ignores_bias": True}, {}, "does not choose a token whose logit_bias"),
        ({"most_tokens": 9}, {}, "does not generate the 32 tokens"),
        ({}, {"engine_args": ["--max-num-seqs", "many"]}, "--max-num-seqs: invalid int value"),
    ],
    ids=str,
)
def test_an_engine_that_fails_is_a_finding_with_its_own_error(stage, faults, options, cause):
    result = stage.engine(**faults).verify(**options)
    failure, engine = finding(result, "engine-failure"), result.engines["vllm"]
    assert cause in failure.message and not result.ok and engine.observed and not engine.loads
    assert Path(failure.fix.removeprefix("Its log is ").removesuffix(".")).is_file()
    assert not stage.notes.exists() or not stage.survivors()


@pytest.mark.parametrize("phase", ["prefill", "decode"])
def test_answers_that_are_nan_are_named_with_a_fix(stage, phase):
    result = stage.engine(noisy=[phase], noise=float("nan"), ignores_bias=True).verify()
    failure = finding(result, "engine-failure")
    assert "its answers are NaN" in failure.message and "too small" in failure.message
    assert "`kvcalib calibrate " in failure.fix and result.verdict == "FAILED"


@pytest.mark.parametrize(
    ("faults", "options", "cause"),
    [
        ({}, {"engine_python": "no-such-python"}, "cannot be run"),
        ({}, {"engine_python": sys.executable}, "cannot import vLLM"),
        ({"interface": "other", "version": "0.5.0"}, {}, "cannot read vLLM 0.5.0"),
        ({"layers": []}, {}, "shows no attention layer"),
        ({"reference": "raise"}, {}, "The launch works, but"),
        ({}, {"engine": "sglang"}, "cannot import SGLang"),
        ({}, {"engine": "trtllm"}, "no other engine"),
        ({}, {"engine": ["vllm", "sglang"]}, "either vLLM or SGLang"),
        ({}, {"static": True}, "takes no --run"),
        ({}, {"run": False}, "--engine-python is for"),
    ],
    ids=str,
)
def test_an_engine_that_cannot_be_observed_gives_no_verdict(stage, faults, options, cause):
    with pytest.raises((EngineError, OptionError), match=cause) as raised:
        stage.engine(**faults).verify(**options)
    assert raised.value.code in ("engine-unusable", "bad-option")


def test_a_flag_that_only_the_server_would_refuse_fails(stage):
    result = stage.engine(version="0.35.0").verify(engine_args=["--enable-log-everything"])
    assert result.observation and "no flag" in finding(result, "load-failure").message


def test_a_config_files_flags_reach_the_engine_once(stage, tmp_path):
    (file := tmp_path / "serve.yaml").write_text("max-num-seqs: 8\nmax-model-len: 261")
    assert stage.engine().verify(engine_args=["--config", file]).ok
    assert {start["args"]["max_model_len"] for start in stage.starts} == {261}


def test_observing_an_engine_does_not_excuse_a_lost_rope_theta(stage):
    line = ["--max-model-len", "261", "--hf-overrides", '{"rope_scaling": {"rope_type": "yarn"}}']
    result = stage.engine().verify(engine_args=line)
    assert result.observation and codes(result) == {"rope-override"}


def test_a_length_that_leaves_nothing_to_score_is_refused(stage):
    with pytest.raises(kvcalib.KvcalibError, match="too short"):
        stage.engine().verify(engine_args=["--max-model-len", "1"])


def test_rows_leave_room_for_the_answer(stage):
    result = stage.engine().verify(engine_args=["--max-model-len", "200"])
    assert not codes(result) and result.observation.longest_position == 199
    assert "length-untested" not in codes(result, "doubt")


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL], ids=lambda how: how.name)
def test_no_process_or_file_outlives_kvcalib(stage, tmp_path, how):
    flags = ["--run", "--engine-python", stage.engine(start="hang").python, "--data", stage.data]
    command = [sys.executable, "-m", "kvcalib", "verify", stage.checkpoint, *flags]
    with subprocess.Popen(
        command,
        env=os.environ | {"TMPDIR": str(tmp_path)},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    ) as process:
        wait_for(lambda: stage.notes.exists() and stage.notes.read_text().endswith("\n"), 120)
        assert list(tmp_path.glob("kvcalib-run-*"))
        process.send_signal(how)
    assert not stage.survivors() and not list(tmp_path.glob("kvcalib-run-*"))


def listed(logprobs):
    top = logprobs.topk(LISTED)
    return torch.stack([top.indices.float(), top.values], 2)


@pytest.mark.parametrize("slope", [0.9, 1.3, 2.0])
@pytest.mark.parametrize("noise", [0.05, 0.2])
def test_the_kl_from_listed_tokens_is_close_to_the_whole_one(slope, noise):
    zipf = -slope * torch.arange(1, 5001).log()
    shifts = torch.randn(500, 5000, generator=torch.Generator().manual_seed(0))
    p, q = zipf.expand(500, -1).log_softmax(1), (zipf + noise * shifts).log_softmax(1)
    exact = (p.exp() * (p - q)).sum(1).mean()
    assert estimated_kl(listed(p), listed(q)).mean() == pytest.approx(float(exact), rel=0.08)


def test_lists_with_nothing_in_common_or_with_nan_never_pass():
    p = (-1.3 * torch.arange(1, 5001).log())[None].log_softmax(1)
    assert estimated_kl(listed(p), listed(p)) == 0
    assert estimated_kl(listed(p), listed(p.flip(1))) > 1
    assert estimated_kl(listed(p), listed(p * torch.nan)).isnan()
