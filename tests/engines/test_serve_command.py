"""Pasted into a real shell, a printed command serves what was judged."""

import os
import random
import subprocess
import threading
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import pytest

from kvcalib.checkpoint.contents import open_checkpoint
from kvcalib.engines import static_check
from kvcalib.engines.launch import Launch, skipping
from kvcalib.serve_command import quote
from testkit.engines.sglang_cases import Case, build
from tests.checkpoint.mock_hub import COMMIT, Hub

# Each engine becomes a shell function that prints its arguments.
ENGINES = "".join(
    f'{name}() {{ printf "%s\\0" "$@"; }}\n' for name in ("vllm", "sglang", "trtllm-serve")
)
NAMES = [
    "no\u00a0break",
    "red\x1b[31m\x07",
    "two\nlines\n",
    os.fsdecode(b"caf\xe9 1"),
    "right\u202eto left",
    "it's \\n $HOME `id` !! \t",
    "modèle 模型",
    "a --kv-cache-dtype-skip-layers b",
]
TRUST = {"vllm": "--trust-remote-code", "sglang": "--trust-remote-code"}
TRUST["trtllm"] = "--trust_remote_code"
SCALE_FILE = "kv_cache_scales.tp1.json"


def arguments(command, environment=None):
    assert command.isprintable()
    printed = subprocess.check_output(["bash", "-c", ENGINES + command], env=environment)
    return [os.fsdecode(word) for word in printed.split(b"\0")[:-1]]


def predicted(checkpoint, engine, **flags):
    return static_check(checkpoint, [engine], Launch(**flags)).predictions[engine]


def on_hub(checkpoint):
    files = SimpleNamespace(name="org/model", revision=COMMIT)
    return replace(checkpoint, name="org/model", files=files)


@pytest.fixture
def qwen3(tmp_path):
    """SGLang takes its scales from a file."""
    return open_checkpoint(build(Case("qwen3", side="sound"), tmp_path / "remote/model"))


@pytest.mark.parametrize("name", NAMES, ids=ascii)
def test_any_folder_reaches_every_engine_unchanged(tmp_path, name):
    folder, built = tmp_path / name, build(Case("qwen3", side="sound"), tmp_path / "model")
    checkpoint = replace(open_checkpoint(built), name=str(folder))  # it opens only UTF-8 names
    for engine in TRUST:
        assert str(folder) in arguments(predicted(checkpoint, engine).serve_command)
    assert arguments(predicted(checkpoint, "sglang").serve_command)[-1] == str(folder / SCALE_FILE)
    skipped = skipping(predicted(checkpoint, "vllm"), checkpoint.decoder, [1])
    assert arguments(skipped.serve_command)[1:] == [
        str(folder),
        "--kv-cache-dtype-skip-layers",
        "1",
    ]


def test_random_bytes_survive_quoting():
    chance = random.Random(0)
    pieces = [bytes([byte]) for byte in range(1, 256)] + [
        c.encode() for c in "é\u00a0\u200b模7"
    ] * 20
    words = [
        os.fsdecode(b"".join(chance.choices(pieces, k=chance.randint(1, 9)))) for _ in range(500)
    ]
    assert arguments(" ".join(["vllm", *map(quote, words)])) == words


@pytest.mark.parametrize("engine", TRUST)
def test_a_hub_model_is_served_at_the_judged_commit_and_with_the_same_trust(tmp_path, engine):
    folder = open_checkpoint(build(Case(), tmp_path / "model"))
    words = arguments(predicted(on_hub(folder), engine, trust_remote_code=True).serve_command)
    assert words[words.index("--revision") + 1] == COMMIT and TRUST[engine] in words
    assert {"--revision", TRUST[engine]}.isdisjoint(
        arguments(predicted(folder, engine).serve_command)
    )


def test_a_planned_output_of_a_hub_model_is_a_folder(qwen3):
    words = arguments(predicted(replace(on_hub(qwen3), name="out"), "sglang").serve_command)
    assert "--revision" not in words and words[-1] == f"out/{SCALE_FILE}"


def test_a_command_inside_a_fix_keeps_the_commit_and_the_trust(tmp_path):
    checkpoint = on_hub(open_checkpoint(build(Case("deepseek_v3"), tmp_path / "model")))
    findings = predicted(checkpoint, "vllm", trust_remote_code=True).findings
    (fix,) = (finding.fix for finding in findings if finding.code == "scales-ignored")
    assert {COMMIT, "--trust-remote-code", "transformers"} <= set(arguments(fix.split("`")[1]))


def test_sglangs_scale_file_is_downloaded_to_a_bare_path(qwen3, tmp_path):
    command = predicted(on_hub(qwen3), "sglang").serve_command
    with Hub(tmp_path / "remote") as hub:
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        environment = {k: v for k, v in os.environ.items() if not k.startswith(("HF_", "HUGGING"))}
        environment |= {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "a home")}
        environment |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_UPDATE_CHECK": "1"}
        hf = next(file for file in metadata.files("huggingface_hub") if file.name == "hf").locate()
        environment["PATH"] = os.pathsep.join([str(hf.parent), environment["PATH"]])
        hub.statuses[SCALE_FILE] = 403
        refused = arguments(command, environment)
        hub.statuses.clear()
        downloaded = arguments(command, environment)
        hub.shutdown()
    assert refused[-2:] == ["--quantization-param-path", "--download-failed"]
    assert downloaded[-2] == "--quantization-param-path"
    assert Path(downloaded[-1]).read_bytes() == Path(qwen3.name, SCALE_FILE).read_bytes()
    assert all(f"/resolve/{COMMIT}/" in path for _, path, _ in hub.requests if "resolve" in path)
