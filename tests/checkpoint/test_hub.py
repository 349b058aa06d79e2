"""Hub models, through the real client. It reads its settings on import, hence the subprocess."""

import json
import os
import random
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from testkit.models.checkpoints import write_json
from testkit.models.tiny import edit_json, save_model
from tests.checkpoint.folders import (
    CONFIG,
    FIRST,
    SECOND,
    calibrated,
    contents,
    lone,
    read_raw,
    save_sparse,
)
from tests.checkpoint.mock_hub import COMMIT, TOKEN, Hub
from tests.engines.test_lora import save_adapter

pytestmark = pytest.mark.slow

SCRIPT = """
import json, sys, time, kvcalib
waits = []
time.sleep = waits.append
from functools import partial
from kvcalib.checkpoint.adapter import open_adapter
from kvcalib.checkpoint.contents import open_checkpoint
from kvcalib.checkpoint.record import weights_fingerprint
calls = {"verify": partial(kvcalib.verify, static=True), "apply": kvcalib.apply}
calls |= {"open": open_checkpoint, "fingerprint": lambda m: weights_fingerprint(open_checkpoint(m))}
calls["calibrate"] = kvcalib.calibrate
calls["adapter"] = lambda name: open_adapter(name).changes_q_or_k
calls["waits"] = lambda: len(waits)
answers = []
for call in sys.argv[1:]:
    try:
        result = eval(call, calls)
        if isinstance(result, kvcalib.Result):
            result = " ".join([f"ok={result.ok}", *(f.message for f in result.findings)])
        answers.append(str(result))
    except kvcalib.KvcalibError as error:
        answers.append(f"{error} {error.fix}")
json.dump(answers, open("answers.json", "w"))
"""
CHECK = "verify('org/model')"
COPY = "apply('org/model', 'org/model', 'out', force=True)"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    calibrated(tmp_path / "remote/model")
    with Hub(tmp_path / "remote") as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()
    assert all("/resolve/" in path or "/tree/" in path for _, path, _ in server.requests)


@pytest.fixture
def run(hub, tmp_path):
    def run(*calls, **variables):
        environment = {k: v for k, v in os.environ.items() if not k.startswith(("HF_", "HUGGING"))}
        environment |= {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "home")}
        environment |= {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
        environment |= {"HF_HUB_VERBOSITY": "error"}  # the client logs each retry
        environment |= {"no_proxy": "127.0.0.1", **variables}
        command = [sys.executable, "-c", SCRIPT, *calls]
        process = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert (process.returncode, process.stdout, process.stderr) == (0, "", "")
        return json.loads(Path("answers.json").read_text())

    return run


def test_each_failure_is_named(hub, run):
    calibrated(hub.root / "gated")
    (calibrated(hub.root / "holed") / FIRST).unlink()
    (calibrated(hub.root / "bare") / "config.json").unlink()
    os.truncate(calibrated(hub.root / "cut") / FIRST, 0)
    expected = {
        "verify('org/gated')": "org/gated is gated",
        "verify('org/absent')": "neither a folder here nor a model",
        "verify('org/a--b')": "neither a folder here nor a model",
        "verify('org/model', revision='v9')": "no such revision",
        "verify('org/holed')": f"org/holed has no {FIRST}",
        "verify('org/bare')": "org/bare has no config.json",
        "verify('org/cut')": f"{FIRST} is truncated",
        "apply('org/model', 'org/model', in_place=True)": "hub cache, which is never changed",
        "verify('org/model', revision='v1')": "ok=True",
    }
    for answer, words in zip(run(*expected), expected.values(), strict=True):
        assert words in answer


def test_a_static_check_downloads_no_weights(hub, run):
    model = calibrated(hub.root / "gated")
    assert run("verify('org/gated')", HF_TOKEN=TOKEN)[0].startswith("ok=True")
    assert not any(Path("home").rglob("*.safetensors"))
    hub.requests.clear()
    run("open('org/gated')", HF_TOKEN=TOKEN)
    for file, reads, scale_bytes in ((FIRST, 2, 0), (SECOND, 3, 16)):
        sent = [size for _, path, size in hub.requests if path.endswith(file) and size]
        header = (model / file).stat().st_size - len(read_raw(model / file)[1])
        assert (len(sent), sum(sent)) == (reads, header + scale_bytes)


def test_an_adapter_is_read_without_its_weights(hub, run):
    save_adapter(hub.root / "sql", "model.layers.0.self_attn.q_proj")
    assert run("adapter('org/sql')") == ["True"]
    assert not any(Path("home").rglob("*.safetensors"))


def test_an_output_has_what_it_would_have_from_a_folder(hub, run):
    model = hub.root / "model"
    kept = ("spiece.model", "modeling_x.py", "additional_chat_templates/rag.jinja")
    for file in (*kept, "64.tflite", "pytorch_model.bin", "onnx/config.json"):
        (model / file).parent.mkdir(exist_ok=True)
        (model / file).write_text(file)
    answer, _ = run(COPY, "apply('remote/model', 'remote/model', 'local')")
    assert "Left out: 64.tflite, pytorch_model.bin." in answer
    assert contents("out").keys() == contents("local").keys() > set(kept)
    asked = {path.partition(f"/resolve/{COMMIT}/")[2] for _, path, _ in hub.requests} - {""}
    assert asked <= contents("out").keys()  # nothing is guessed, or downloaded in vain


def test_a_model_is_edited_from_the_hub_as_from_a_folder(hub, run):
    save_model(hub.root / "tiny")
    flags = "align=True, samples=2, max_length=64, no_verify=True, device='cpu'"
    answers = run(*(f"calibrate('{at}/tiny', '{at}-out', {flags})" for at in ("org", "remote")))
    assert all("1 rewritten" in answer for answer in answers)
    shard = "model-00001-of-00001.safetensors"
    assert contents("org-out")[shard] == contents("remote-out")[shard]


@pytest.mark.parametrize("lists", [True, False])
def test_an_output_keeps_the_models_files_and_leaves_the_cache_alone(hub, run, lists):
    hub.lists = lists
    model = hub.root / "model"
    code = {"AutoModel": "modeling_x.Model", "AutoConfig": "other/repo--configuration_y.Config"}
    edit_json(model / "config.json", lambda config: config.update(auto_map=code))
    write_json(model / "tokenizer_config.json", {"auto_map": {"AutoTokenizer": ["words.T", None]}})
    texts = {
        "modeling_x.py": "from .layers import Layer\nraise SystemExit",
        "layers.py": "from .modeling_x import Model\nfrom .optional import Kernel",
        "words.py": "import re",
        "chat_template.jinja": "{{ messages }}",
        "LICENSE": "Terms",
    }
    for file, text in texts.items():
        (model / file).write_text(text)
    (answer,) = run(COPY)
    assert answer.startswith("ok=True") and ("gave no listing" in answer) != lists
    cache, output, remote = contents("home/hub"), contents("out"), contents(model)
    for file in (*texts, "tokenizer.json", "tokenizer_config.json", FIRST):
        assert output[file] == remote[file]
    assert json.loads(output["kvcalib.json"])["source"] == {
        "model": "org/model",
        "revision": COMMIT,
    }
    answers = run(COPY, "apply('out', 'out', in_place=True, engine=['vllm', 'sglang'])")
    assert all(answer.startswith("ok=True") for answer in answers)
    assert contents("home/hub") == cache
    snapshot = Path("home/hub/models--org--model/snapshots", COMMIT)
    assert {path.name: path.read_bytes() for path in snapshot.iterdir()} == remote


@pytest.mark.parametrize(
    ("variables", "cause"), [({"HF_HUB_OFFLINE": "1"}, "HF_HUB_OFFLINE"), ({}, "the network")]
)
def test_without_the_hub_a_cached_copy_is_used(hub, run, variables, cause):
    calibrated(hub.root / "peeked")
    lone(hub.root / "single")
    peeks = ("verify('org/peeked')", "verify('org/single')")
    run(COPY, *peeks)
    hub.down = True
    check, copy, *refusals = run(CHECK, COPY, *peeks, "verify('org/other')", **variables)
    assert check.startswith("ok=True") and "only the files that were cached" in copy
    assert f"{FIRST} is not cached" in refusals[0]
    assert "model.safetensors is not cached" in refusals[1]
    assert all(cause in refusal for refusal in refusals)


def test_a_cached_copy_without_its_tokenizer_gives_no_output(hub, run):
    run("apply('org/model', 'org/model', 'first')")
    next(Path("home").rglob("tokenizer.json")).unlink()
    for answer in run(COPY, "calibrate('org/model', 'out')", HF_HUB_OFFLINE="1"):
        assert "tokenizer is missing" in answer and "hf download org/model" in answer
    assert not Path("out").exists()


@pytest.mark.parametrize("lists", [True, False])
def test_a_server_fault_does_not_pass_for_an_absent_file(hub, run, lists):
    hub.lists = lists
    (hub.root / "model/chat_template.jinja").write_text("{{ messages }}")
    hub.statuses["chat_template.jinja"] = 500
    assert "did not give its chat_template.jinja" in run(COPY)[0]
    assert not Path("out").exists()


def test_a_mirror_without_ranges_is_explained(hub, run):
    hub.ranges = False
    assert "hf download org/model" in run(CHECK)[0]


@pytest.mark.parametrize("lists", [True, False])
@pytest.mark.parametrize("busy", [(429, 2), (503, 1)])
def test_a_busy_hub_is_asked_again_for_every_request(hub, run, busy, lists):
    hub.busy, hub.lists = busy, lists
    (hub.root / "model/chat_template.jinja").write_text("{{ messages }}")
    check, copy = run(CHECK, COPY)
    assert check.startswith("ok=True") and copy.startswith("ok=True") and "cached" not in copy
    for file in (FIRST, "chat_template.jinja"):
        assert contents("out")[file] == contents(hub.root / "model")[file]


def test_retries_end_and_no_network_is_not_waited_for(hub, run):
    hub.busy = (503, 1000)
    answer, waits = run(CHECK, "waits()")
    assert "503" in answer and 0 < int(waits) < 10
    hub.down = True
    answer, waits = run(CHECK, "waits()")
    assert "the network" in answer and waits == "0"


def test_a_fingerprint_is_that_of_the_folder_and_downloads_no_weights(hub, run):
    (model := hub.root / "large").mkdir()
    shapes = {
        f"model.layers.{n}.self_attn.{x}_proj.weight": [512, 256] for n in (0, 1) for x in "qk"
    }
    start = save_sparse(model / "model.safetensors", shapes)
    with (model / "model.safetensors").open("r+b") as shard:
        shard.seek(start)
        shard.write(random.Random(0).randbytes(2**20))
    write_json(model / "config.json", CONFIG)
    remote, local = run("fingerprint('org/large')", "fingerprint('remote/large')")
    assert remote == local and len(remote) == 64
    assert sum(size for _, _, size in hub.requests) < 2**20 / 4


def test_a_shard_that_gives_its_header_and_no_weights_is_named(hub, run):
    lone(hub.root / "lone")
    hub.readable = 9  # the header's length, and the header
    opened, checked = run("open('org/lone').name", "verify('org/lone')")
    assert opened == "org/lone" and "403 Forbidden" in checked
    assert "has org/lone, but did not give its model.safetensors" in checked
