import json
import shlex
import subprocess
import sys

import pytest

import kvcalib
from kvcalib.cli import main
from tests.support.runs import rescaled

SHORT = ("--samples", 2, "--max-length", 32)


@pytest.fixture
def run(capfd):
    """In this process, for speed. Returns the status, stdout and stderr."""

    def run(*arguments):
        capfd.readouterr()
        try:
            status = main.run(list(map(str, arguments)))
        except SystemExit as exit:  # shell completion
            status = exit.code
        return (status, *capfd.readouterr())

    return run


def strict_json(text):
    return json.loads(text, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))


def test_calibrate_prints_one_json_object_of_the_fixed_shape(run, tiny_llama, tmp_path):
    status, out, err = run(
        "calibrate",
        tiny_llama,
        "-o",
        tmp_path / "out",
        *SHORT,
        "--json",
        "--allow",
        "nonsense-model",
    )
    report = strict_json(out)
    assert (status, report["schema_version"], report["ok"]) == (0, 1, True)
    assert report["findings"][0].keys() == {"code", "severity", "engine", "layer", "message", "fix"}
    vllm = report["engines"]["vllm"]
    assert (vllm["version"], vllm["loads"], vllm["kv_cache_dtype"]) == ("0.36.0", True, "fp8_e4m3")
    assert vllm["layers"][1].keys() == {"layer", "k_scale", "v_scale", "q_scale"}
    assert {"tokens", "kl", "kl_decode", "kl_unscaled", "top1_agreement", "kernel"} < report[
        "quality"
    ].keys()
    assert (
        "64 tokens in 2 rows of the built-in corpus" in err
        and "\x1b" not in err
        and "\r" not in err
    )


def test_the_serve_command_is_printed_whole_and_quoted(run, sound, tmp_path):
    folder = tmp_path / ("[bold]it's; $(x) " + "long " * 20)
    status, out, _ = run("apply", sound, sound, "-o", folder)
    assert status == 0
    assert shlex.split(out.splitlines()[-3]) == ["vllm", "serve", str(folder)]


def test_exit_statuses(run, sound, tmp_path):
    assert run("verify", sound, "--static")[0] == 0
    assert run("verify", sound, "--static", "--engine", "vllm==0.7.2")[0] == 1
    assert run("verify", sound, "--static", "--engine", "vllm==0.34.0")[0] == 3
    assert run("verify", sound, "--static", "--engine", "vllm==0.34.0", "--strict")[0] == 3
    assert run("verify", sound, "--static", "--kv-cache-dtype", "bfloat16")[0] == 1
    assert run("verify", sound, *SHORT, "--max-kl", 0)[0] == 1
    status, out, _ = run("verify", rescaled(sound, tmp_path / "nan", float("nan")), "--json")
    assert status == 1 and strict_json(out)["quality"] is None


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        (["verify", "./absent"], "bad-checkpoint"),
        (["verify"], "bad-option"),
        (["verify", "SOUND", "--no-such-flag"], "bad-option"),
        (["verify", "SOUND", "--samples", "many"], "bad-option"),
        (["verify", "SOUND", "--data", "./absent.jsonl"], "bad-data"),
        (["calibrate", "SOUND"], "bad-option"),
        (["calibrate", "SOUND", "-o", "SOUND"], "cannot-write"),
        (
            ["calibrate", "SOUND", "--in-place", "--granularity", "head", "--engine", "sglang"],
            "unsupported",
        ),
    ],
    ids=str,
)
def test_status_2_is_json_too_and_never_a_traceback(run, sound, arguments, code):
    arguments = [sound if argument == "SOUND" else argument for argument in arguments]
    status, out, err = run(*arguments, "--json")
    report = strict_json(out)
    assert (status, report["ok"], report["quality"]) == (2, False, None)
    assert [finding["code"] for finding in report["findings"]] == [code]
    assert code in err and "Traceback" not in err
    assert run(*arguments)[:2] == (2, "")


def test_a_bug_is_never_taken_for_a_verdict(run, sound, monkeypatch):
    monkeypatch.setattr(kvcalib, "verify", lambda **_: 1 / 0)
    status, out, _ = run("verify", sound, "--json")
    assert (status, strict_json(out)["findings"][0]["code"]) == (2, "internal-error")


def test_a_flag_overrides_its_recipe(run, tiny_llama, tmp_path):
    for name, flags in (("kept", ()), ("overridden", ("--no-align",))):
        run(
            "calibrate",
            tiny_llama,
            "-o",
            tmp_path / name,
            "--recipe",
            "best",
            "--no-verify",
            *SHORT,
            *flags,
        )
        recipe = json.loads((tmp_path / name / "kvcalib.json").read_text())["recipe"]
        assert (recipe["align"], recipe["samples"]) == (not flags, 2)


def test_recipes_are_listed_and_printed(run):
    listed = [line.split()[0] for line in run("recipes")[1].splitlines()]
    assert listed == ["best", "default", "fit", "long-context", "per-head", "portable", "quick"]
    assert "granularity: head" in run("recipes", "per-head")[1]
    assert run("recipes", "fastest")[0] == 2


def test_version_and_completion(run, monkeypatch):
    assert run("--version")[:2] == (0, f"kvcalib {kvcalib.__version__}\n")
    monkeypatch.setenv("_KVCALIB_COMPLETE", "complete_bash")
    monkeypatch.setenv("COMP_WORDS", "kvcalib verify --sta")
    monkeypatch.setenv("COMP_CWORD", "2")
    assert run()[1].split() == ["--static"]


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "kvcalib", "calibrate", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "--headroom" in done.stdout and "kvcalib.options" in imported
    assert not imported & {
        "numpy",
        "torch",
        "transformers",
        "datasets",
        "matplotlib",
        "huggingface_hub",
        "httpx",
    }


@pytest.mark.parametrize("command", ["verify", "compare"])
@pytest.mark.parametrize("flag", ["--json", "--strict", "--max-kl=0", "--max_length", "--run"])
def test_kvcalib_s_own_flag_after_the_dashes_is_refused(sound, capsys, command, flag):
    assert main.run([command, str(sound), "--", "--port", "8000", flag]) == 2
    assert "own flags before `--`" in capsys.readouterr().err


def test_a_launch_line_on_a_command_that_takes_none_is_not_echoed(sound, capsys):
    assert main.run(["calibrate", str(sound), "--json", "--", "--api-key", "hunter2"]) == 2
    shown = capsys.readouterr()
    assert "extra argument" in shown.err and "hunter2" not in shown.out + shown.err
