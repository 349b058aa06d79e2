"""Programs written against the release keep working. Additions to the interface are allowed."""

import dataclasses
import inspect
import json
import subprocess
import sys
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name

import pytest
import torch

import kvcalib
from testkit.engines.server import Engine, serve

from . import jobs

pytestmark = pytest.mark.slow

INTERFACE = jobs.recorded("interface")
COMMANDS = ("calibrate", "verify", "apply")
ONLY_IN_JSON = ("schema_version", "engines.vllm.quality")


@pytest.fixture(scope="module")
def output(tmp_path_factory):
    return jobs.restore_output("search", tmp_path_factory.mktemp("released") / "search")


@pytest.fixture(scope="module")
def results(output, tmp_path_factory):
    return jobs.results_of_each_kind(output, tmp_path_factory.mktemp("results"))


@pytest.mark.parametrize(("module", "names"), INTERFACE["exports"].items())
def test_every_name_is_still_exported(module, names):
    module = import_module(module)
    assert set(names) <= set(module.__all__) & set(dir(module))


@pytest.mark.parametrize(("name", "old"), INTERFACE["functions"].items())
def test_every_call_still_binds(name, old):
    signature = inspect.signature(resolve_name(name))
    every = {name: name for name in old["positional"] + old["keyword"]}
    keywords = {name: name for name in old["keyword"]}
    assert signature.bind(*old["positional"], **keywords).arguments == every
    assert signature.bind(**every).arguments == every
    signature.bind(**{name: name for name in every if name not in old["optional"]})
    # A default of None stood for a value chosen later, which a signature may now spell out.
    defaults = {name: value for name, value in old["defaults"].items() if value is not None}
    now = {name: signature.parameters[name].default for name in defaults}
    assert json.loads(json.dumps(now)) == defaults


@pytest.mark.parametrize(("name", "fields"), INTERFACE["fields"].items())
def test_a_public_class_keeps_its_fields(name, fields):
    """The docs show events by position, as in `Step(stage, done, total)`, and the rest by name."""
    public = getattr(kvcalib, name)
    assert set(fields) <= {field.name for field in dataclasses.fields(public)}
    if name in ("Note", "Step"):
        assert [getattr(public(*fields), field) for field in fields] == fields


@pytest.mark.parametrize(("name", "code"), INTERFACE["errors"].items())
def test_an_error_keeps_its_path_code_and_fix(name, code):
    error = resolve_name(f"kvcalib.errors:{name}")("What is wrong.", "What to do.")
    assert isinstance(error, kvcalib.KvcalibError)
    assert (error.code, str(error), error.fix) == (code, "What is wrong.", "What to do.")
    assert error.finding == kvcalib.Finding(code, "error", "What is wrong.", "What to do.")


def test_every_finding_code_is_still_documented_or_has_an_upgrade_step():
    root = Path(__file__).parents[2]
    page, changelog = ((root / name).read_text() for name in ("docs/findings.md", "CHANGELOG.md"))
    gone = [code for code in INTERFACE["finding_codes"] if f"| `{code}` |" not in page]
    assert not [code for code in gone if f"`{code}` is now `" not in changelog]


def json_types(value, path=()):
    """The path and type of everything in a document but its nulls. `*` stands for a list's item."""
    if isinstance(value, dict):
        return set().union(*(json_types(item, (*path, key)) for key, item in value.items()))
    if isinstance(value, list):
        return set().union(*(json_types(item, (*path, "*")) for item in value))
    return {(path, None)} | ({(path, type(value))} if value is not None else set())


def attributes(value, path):
    """What a JSON path leads to in a Result. Raises if a field on the way is missing."""
    if not path or value is None:
        return [value]
    if path[0] == "*":
        return [found for item in value for found in attributes(item, path[1:])]
    child = value[path[0]] if isinstance(value, dict) else getattr(value, path[0])
    return attributes(child, path[1:])


@pytest.mark.parametrize(("job", "old"), jobs.recorded("results").items())
def test_a_result_keeps_its_json_keys_and_fields(job, old, results):
    new = json.loads(json.dumps(results[job].to_json(), allow_nan=False))
    assert new["schema_version"] == old["schema_version"] and new.keys() >= old.keys()
    # Which findings a job gives may change, and so whether any of them has a layer or an engine.
    for finding in new.pop("findings"):
        assert finding.keys() >= set(INTERFACE["fields"]["Finding"])
    old = {key: value for key, value in old.items() if key != "findings" and value is not None}
    assert json_types(old) <= json_types(new)
    for path in {path for path, kind in json_types(old) if kind}:
        if not ".".join(path).startswith(ONLY_IN_JSON):
            assert any(value is not None for value in attributes(results[job], path)), path


def test_the_attention_library_runs_as_its_page_shows():
    from kvcalib import attention
    from kvcalib.attention import reference

    q, k, v = torch.randn(3, 5, 2, 32, generator=torch.Generator().manual_seed(0))
    by_head = (x.transpose(0, 1) for x in (q, k, v))
    expected = torch.nn.functional.scaled_dot_product_attention(*by_head, is_causal=True)
    scales = {"k_scale": torch.tensor([0.02]), "v_scale": torch.tensor([0.03])}
    layout = [torch.tensor(x, dtype=torch.int32) for x in ([[0]], [0, 5], [5])]
    for module in (attention, reference):
        cache = torch.zeros(1, 2, 16, 64, dtype=torch.float8_e4m3fn)
        module.write_cache(k, v, cache, torch.arange(5), **scales)
        out = module.paged_attention(
            q, cache, *layout, max_query_len=5, max_seq_len=5, q_scale=None, **scales
        )
        assert (out.transpose(0, 1) - expected).norm() < 0.05 * expected.norm()
    assert attention.kernel_for(torch.device("cpu")) == "reference"


def test_the_old_defaults_can_be_passed_explicitly(output, tmp_path):
    """As a wrapper does that forwards its own unset options, most of them None."""
    defaults = {name: INTERFACE["functions"][f"kvcalib.{name}"]["defaults"] for name in COMMANDS}
    plan = defaults["calibrate"] | {"output": tmp_path / "planned", "dry_run": True}
    assert kvcalib.calibrate(jobs.BASE, **plan).plan.rows > 0
    assert kvcalib.verify(output, **defaults["verify"] | {"static": True}).ok
    assert kvcalib.verify(output, **defaults["verify"] | {"max_length": 32}).quality.rows > 0
    assert kvcalib.apply(output, jobs.BASE, **defaults["apply"] | {"output": tmp_path / "out"}).ok


def command_line(positional, keywords):
    words = list(positional)
    for name, value in keywords.items():
        flag = "--" + name.replace("_", "-")
        if isinstance(value, bool):
            words.append(flag if value else f"--no-{name}")
        else:
            words += [w for v in (value if isinstance(value, list) else [value]) for w in (flag, v)]
    return list(map(str, words))


class Caller:
    """Runs one command, from Python or from a shell, and notes the options that it was given."""

    def __init__(self, command, shell):
        self.command, self.shell, self.used = command, shell, set()

    def __call__(self, *positional, **keywords):
        if not self.shell:
            self.used |= keywords.keys()
            try:
                return getattr(kvcalib, self.command)(*positional, **keywords).to_json()
            except kvcalib.KvcalibError as error:
                return kvcalib.Result((error.finding,)).to_json()
        keywords.pop("progress", None)
        words = [*command_line(positional, keywords), "--json"]
        self.used |= set(words)
        command = [sys.executable, "-m", "kvcalib", self.command, *words]
        run = subprocess.run(command, capture_output=True, text=True)
        result = json.loads(run.stdout)
        assert (run.returncode == 0) == result["ok"], run.stderr
        return result

    def unused(self):
        if self.shell:
            return set(INTERFACE["flags"][self.command]) - self.used - {"-o"}
        return set(INTERFACE["functions"][f"kvcalib.{self.command}"]["keyword"]) - self.used


@pytest.fixture(params=["python", "shell"])
def shell(request):
    return request.param == "shell"


@pytest.fixture
def shared_options(tmp_path):
    """Options that both calibrate and verify take."""
    text = tmp_path / "text.jsonl"
    rows = ({"body": f"Row {row} says that " + "the cache is warm; " * 9} for row in range(40))
    text.write_text("".join(json.dumps(row) + "\n" for row in rows))
    data = {"data": [text], "text_column": "body", "samples": 3, "max_length": 40, "seed": 5}
    running = {"device": "cpu", "dtype": "float32", "trust_remote_code": True}
    return data | running | {"report": tmp_path / "report.html"}


def assert_no_revision(result):
    """A folder has no revisions, so this refusal shows that the option arrived, with no network."""
    (finding,) = result["findings"]
    assert not result["ok"] and "revision 'main'" in finding["message"]


def test_calibrate_takes_every_option(shell, shared_options, tmp_path):
    calibrate, events = Caller("calibrate", shell), []
    folder = jobs.restore_output("search", tmp_path / "out")
    scales = {"method": "amax", "headroom": 3.0, "granularity": "head", "align": False}
    writing = {"output": folder, "force": True, "copy": True, "no_verify": True}
    options = shared_options | scales | writing | {"recipe": "best", "engine": ["vllm"]}
    result = calibrate(jobs.BASE, progress=events.append, **options)
    assert result["ok"] and result["quality"] is None and shared_options["report"].exists()
    record = json.loads((folder / "kvcalib.json").read_text())
    assert record["recipe"].items() >= (scales | {"seed": 5, "dtype": "float32"}).items()
    assert (record["tokens"]["rows"], record["tokens"]["longest_row"]) == (3, 40)
    assert all(file.stat().st_nlink == 1 for file in folder.iterdir())
    assert shell or any(isinstance(event, kvcalib.Step) for event in events)

    options = jobs.SHORT | {"in_place": True, "dry_run": True, "align": True}
    assert calibrate(folder, **options)["plan"]["rows"] == 4
    assert_no_revision(calibrate(folder, in_place=True, revision="main"))
    assert not calibrate.unused()


def test_verify_takes_every_option(shell, shared_options, output):
    verify = Caller("verify", shell)
    launch = {"kv_cache_dtype": "fp8", "backend": "TRITON_ATTN", "tp": 2, "skip_layer": [1]}
    result = verify(output, engine=["vllm==0.35.0"], static=True, **launch)
    vllm = result["engines"]["vllm"]
    assert result["ok"] and result["quality"] is None and vllm["backend"] == "TRITON_ATTN"
    assert [layer["layer"] for layer in vllm["layers"]] == [0]
    assert_no_revision(verify(output, static=True, revision="main"))

    layers = kvcalib.verify(output, static=True).engines["vllm"].layers
    with serve(Engine(jobs.BASE, layers)) as url:
        options = shared_options | {"server": url, "served_model": "tiny", "strict": True}
        result = verify(output, max_kl=1e-9, progress=lambda event: None, **options)
    assert not result["ok"] and "high-kl" in {finding["code"] for finding in result["findings"]}
    assert result["quality"]["rows"] == 3 and result["server"]
    assert shared_options["report"].exists() and not verify.unused()


def test_apply_takes_every_option(shell, output, tmp_path):
    apply, folder = Caller("apply", shell), jobs.restore_output("amax", tmp_path / "out")
    result = apply(
        output, jobs.BASE, output=folder, force=True, copy=True, engine=["vllm", "sglang"]
    )
    assert result["ok"] and list(result["engines"]) == ["vllm", "sglang"]
    assert apply(folder, folder, in_place=True)["ok"]
    assert jobs.static_verdict(folder, "vllm") == jobs.static_verdict(output, "vllm")
    assert not apply.unused()


def test_the_short_flags_and_the_exit_statuses(output, tmp_path):
    def run(*words):
        command = [sys.executable, "-m", "kvcalib", *map(str, words)]
        return subprocess.run(command, capture_output=True, text=True)

    assert run("--version").stdout.split() == ["kvcalib", kvcalib.__version__]
    assert "-o" in run("calibrate", "-h").stdout.split()
    assert run("apply", output, jobs.BASE, "-o", tmp_path / "out").returncode == 0
    assert run("verify", jobs.BASE, "--static").returncode == 1
    refused = run("verify", output, "--static", "--engine", "nonesuch", "--json")
    assert refused.returncode == 2
    assert [finding["code"] for finding in json.loads(refused.stdout)["findings"]] == ["bad-option"]
