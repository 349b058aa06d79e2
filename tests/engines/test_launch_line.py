"""A user's own launch line is judged as it stands, and comes back as a command."""

import json
import os
import shlex
import subprocess

import pytest

import kvcalib
from kvcalib.checkpoint.contents import open_checkpoint
from kvcalib.cli import main
from kvcalib.engines.launch import LENGTH_FLAGS, skipping
from kvcalib.errors import OptionError
from testkit.engines import vllm_cases
from testkit.engines.sglang_cases import Case, build
from testkit.models import checkpoints as ck
from testkit.models.tiny import edit_json
from tests.engines.test_serve_command import ENGINES, SCALE_FILE, arguments

SKIP = "--kv-cache-dtype-skip-layers"


@pytest.fixture
def folder(tmp_path):
    made = ck.make_checkpoint(tmp_path / "model")
    edit_json(made / "config.json", lambda config: config.update(max_position_embeddings=32768))
    return made


def verify(folder, line, **flags):
    return kvcalib.verify(folder, static=True, engine_args=shlex.split(line), **flags)


def launched(folder, line, engine="vllm", **flags):
    return verify(folder, line, engine=engine, **flags).engines[engine]


def errors(result):
    return {finding.code for finding in result.findings if finding.severity == "error"}


@pytest.mark.parametrize(
    ("engine", "line", "flags"),
    [
        ("vllm", "-tp 2", {"tp": 2}),
        ("vllm", "-tp=3", {"tp": 3}),
        ("vllm", "-tp 3 --tensor_parallel_size=2", {"tp": 2}),
        ("vllm", "--kv_cache_dtype fp8_e5m2", {"kv_cache_dtype": "fp8_e5m2"}),
        ("vllm", "--attention-backend=TRITON_ATTN", {"backend": "TRITON_ATTN"}),
        ("vllm", f"{SKIP} 1 --trust-remote-code", {"skip_layer": [1], "trust_remote_code": True}),
        ("vllm", "--no-trust-remote-code", {}),
        ("sglang", "--tp 2 --attention-backend triton", {"tp": 2, "backend": "triton"}),
        ("sglang", "--tp-size=3 --kv-cache-dtype bf16", {"tp": 3, "kv_cache_dtype": "bf16"}),
        ("trtllm", "--tp_size 2 --kv_cache_dtype fp8", {"tp": 2, "kv_cache_dtype": "fp8"}),
        ("trtllm", "--trust_remote_code", {"trust_remote_code": True}),
    ],
)
def test_an_engines_flag_is_judged_as_kvcalibs_own(folder, engine, line, flags):
    own = kvcalib.verify(folder, static=True, engine=engine, **{"kv_cache_dtype": "auto"} | flags)
    assert launched(folder, line, engine) == own.engines[engine]
    assert launched(folder, line, engine, **flags) == own.engines[engine]


@pytest.mark.parametrize(
    ("engine", "line", "printed"),
    [
        ("vllm", "--max-model-len 8k", "--max-model-len 8000"),
        ("vllm", "--max_model_len=8K", "--max-model-len 8192"),
        ("vllm", "--max-model-len 25.6k", "--max-model-len 25600"),
        ("vllm", "--max-model-len -1", "--max-model-len -1"),
        ("vllm", "--max-model-len auto", "--max-model-len -1"),
        ("sglang", "--context-length 8Ki", "--context-length 8192"),
        ("trtllm", "--max_seq_len 4096", "--max_seq_len 4096"),
    ],
)
def test_a_length_is_read_in_the_engines_units(folder, engine, line, printed):
    assert launched(folder, line, engine).serve_command.endswith(printed)


def test_a_line_without_the_flag_that_fp8_needs_fails(tmp_path):
    vllm_cases.build(vllm_cases.Case(form="fp8"), folder := tmp_path / "fp8")
    assert kvcalib.verify(folder, static=True).ok and verify(folder, "--kv-cache-dtype fp8").ok
    result = verify(folder, "--port 8000")
    assert errors(result) == {"cache-unquantised"}
    assert any("or a launch line" in finding.fix for finding in result.findings)


def test_other_flags_reach_the_command_as_text(folder):
    words = ["--port=8001", "--chat-template", "my templates/a.jinja", "--max-logprobs", "-1"]
    words += ["--served-model-name", "org/a", "c", "--no-enable-prefix-caching"]
    result = kvcalib.verify(folder, static=True, engine_args=[SKIP, 1, *words])
    assert result.ok
    assert arguments(result.engines["vllm"].serve_command)[4:] == [*words, SKIP, "1"]


@pytest.mark.parametrize(
    ("engine", "line", "named"),
    [
        *(
            ("vllm", line, line.replace("=", " ").split()[0])
            for line in (
                "--dtype float32",
                "--model-impl terratorch",
                """--hf-overrides '{"sliding_window":16}'""",
                "--attention-config.backend FLASHINFER",
            )
        ),
        ("vllm", f"{SKIP} 0,1", "0,1"),
        ("vllm", f"{SKIP} 0 --enforce-eager", "--enforce-eager"),
        ("trtllm", "--max_seq_len 64000", "beyond the model's context"),
        ("sglang", "--decode-attention-backend triton", "--decode-attention-backend"),
        ("sglang", "--quantization-param-path other.json", "--quantization-param-path"),
        ("trtllm", "--extra_llm_api_options more.yaml", "--extra_llm_api_options"),
    ],
)
def test_what_is_not_modelled_is_a_guess(folder, engine, line, named):
    result = verify(folder, line, engine=engine)
    prediction = result.engines[engine]
    assert not result.ok and prediction.basis == "source"
    assert any(named in guess for guess in prediction.guesses)
    assert set(shlex.split(line)) <= set(prediction.command.argv())


def test_a_later_no_undoes_a_switch(folder, tmp_path):
    assert not launched(folder, f"{SKIP} 0 --enforce-eager --no-enforce-eager").guesses
    gemma = ck.make_checkpoint(tmp_path / "gemma", "gemma3_mm")
    lines = ("", "--language-model-only", "--language-model-only --no-language-model-only")
    plain, text_only, undone = (launched(gemma, line).backend for line in lines)
    assert plain == undone != text_only


@pytest.mark.parametrize("engine", ["vllm", "sglang", "trtllm"])
def test_context_does_not_vouch_for_a_line_that_serves_more(folder, engine):
    def doubts(line, context):
        result = verify(folder, line, engine=engine, context=context)
        return [finding.fix for finding in result.findings if finding.code == "length-untested"]

    capped = f"{LENGTH_FLAGS[engine]} 2048"
    assert doubts("--port 1", 2048) == [f"Put `{capped}` on the launch line."]
    assert not doubts(capped, 2048) and not doubts("--port 1", 32768)


def test_context_does_not_hide_that_a_line_outruns_a_fit(folder):
    edit_json(folder / "config.json", lambda config: config.update(kvcalib_fitted_context=2048))
    assert errors(verify(folder, "--port 1", context=2048)) == {"beyond-fitted-context"}


def test_skipping_more_layers_keeps_the_rest_of_the_line(folder):
    prediction = launched(folder, f"{SKIP} sliding_window --port 1")
    advised = skipping(prediction, open_checkpoint(folder).decoder, [1])
    assert advised.serve_command.endswith(f"auto --port 1 {SKIP} sliding_window 1")


def test_a_float16_model_needs_its_dtype_flag_on_the_line(folder):
    edit_json(folder / "config.json", lambda config: config.update(dtype="float16"))
    assert errors(verify(folder, "")) == {"backend-unsupported"}
    printed = kvcalib.verify(folder, static=True).engines["vllm"].serve_command
    pasted = kvcalib.verify(folder, static=True, engine_args=arguments(printed)[2:])
    assert "--dtype bfloat16" in printed and pasted.ok


def test_sglang_reads_its_scale_file_only_if_the_line_names_it(tmp_path):
    folder, line = build(Case("qwen3", side="sound"), tmp_path / "m"), "--kv-cache-dtype fp8_e4m3"
    without = verify(folder, line, engine="sglang")
    assert errors(without) == {"scale-file-unread"}
    assert {scales.k_scale for scales in without.engines["sglang"].layers} == {(1.0,)}
    named = launched(folder, f"{line} --quantization-param-path {folder / SCALE_FILE}", "sglang")
    assert named == kvcalib.verify(folder, static=True, engine="sglang").engines["sglang"]


def test_a_command_takes_its_secret_from_the_environment_or_does_not_run(folder):
    command = launched(folder, "--hf-token -tp 2 --api-key hunter2").serve_command
    words = arguments(command, os.environ | {"API_KEY": "a b"})
    assert words[-5:] == ["--tensor-parallel-size", "2", "--hf-token", "--api-key", "a b"]
    unset = subprocess.run(
        ["bash", "-c", f"unset API_KEY\n{ENGINES}{command}"], capture_output=True
    )
    assert unset.returncode and not unset.stdout


@pytest.mark.parametrize(
    ("line", "flags", "message"),
    [
        ("-tp 2", {"tp": 1}, "--tp and the launch line disagree"),
        ("--kv-cache-dtype auto", {"kv_cache_dtype": "fp8"}, "disagree"),
        ("--attention-backend FLASHINFER", {"backend": "FLASH_ATTN"}, "disagree"),
        (f"{SKIP} 0", {"skip_layer": [1]}, "disagree"),
        ("--no-trust-remote-code", {"trust_remote_code": True}, "disagree"),
        ("--revision a", {"revision": "b"}, "disagree"),
        ("--port 1", {"engine": ["vllm", "sglang"]}, "one engine"),
        ("--model other", {}, "names a model"),
        ("vllm serve model", {}, "neither a flag"),
        ("--port 1 -- -tp 2", {}, "neither a flag"),
        ("-tp", {}, "one value"),
        ("-tp 2 4", {}, "one value"),
        ("--trust-remote-code false", {}, "no value"),
        (SKIP, {}, "no layer"),
        *((f"--max-model-len {n}", {}, "not a count") for n in ("0", "-2", "1.5K", "1.5")),
        ("--max-model-len 8x", {}, "cannot take that value"),
        ("--context-length 8K", {"engine": "sglang"}, "not a count"),
    ],
)
def test_a_clash_or_a_malformed_line_is_refused(folder, line, flags, message):
    with pytest.raises(OptionError, match=message):
        verify(folder, line, **flags)


@pytest.mark.parametrize("words", ["--api-key hunter2", ["--api-key", "hunter2\0"], [None]])
def test_python_takes_a_list_of_words_and_never_quotes_it(folder, words):
    with pytest.raises(OptionError, match="list of words") as refusal:
        kvcalib.verify(folder, static=True, engine_args=words)
    assert "hunter2" not in str(refusal.value)


def test_flags_after_the_dashes_are_not_kvcalibs(folder, capfd):
    assert main.run(["verify", str(folder), "--static", "--", "--json", "--strict", "-tp"]) == 2
    assert capfd.readouterr().out == ""
    assert main.run(["verify", "--static", "--json", "--", str(folder)]) == 0
    assert json.loads(capfd.readouterr().out)["engines"]["vllm"]["serve_command"].endswith("model")
