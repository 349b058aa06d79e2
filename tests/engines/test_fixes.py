"""Advice can be followed: each fix that names a command is provoked, and then carried out."""

import ast
import os
import re
import shlex
import subprocess
import sys
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

import pytest

import kvcalib
from kvcalib import engines
from kvcalib.checkpoint.contents import open_checkpoint
from kvcalib.checkpoint.formats import modelopt
from kvcalib.engines import static_check
from kvcalib.engines.launch import Launch
from kvcalib.engines.line import with_line
from kvcalib.errors import UnsupportedError
from kvcalib.evaluation.process import DRIVERS
from kvcalib.evaluation.process.corrected import as_observed
from kvcalib.evaluation.process.state import EngineState, LayerState
from kvcalib.evaluation.process.vllm import VLLM
from kvcalib.scales import LayerScales
from testkit.engines import vllm_cases
from testkit.engines.sglang_cases import W8A8
from testkit.models import checkpoints as ck
from testkit.models.tiny import edit_json, save_model

QUICK = {"method": "amax", "no_verify": True, "samples": 2, "max_length": 32, "device": "cpu"}
COMMAND = re.compile(r"`kvcalib ([^`]*)`(?: without (--[\w-]+))?")
LAUNCH_FIELDS = {"--skip-layer": "skip_layers", "--kv-cache-dtype": "kv_cache_dtype"}
SCALE_FILE = "kv_cache_scales.tp1.json"


@dataclass(frozen=True)
class Fault:
    """`code` is the finding to provoke, and `checkpoint` the arguments of a `vllm_cases.Case`.

    `sizes` make a model of its own. `edit` changes the folder last.
    """

    code: str
    checkpoint: dict = field(default_factory=dict)
    engine: str = "vllm"
    launch: Launch = field(default_factory=Launch)
    sizes: dict = field(default_factory=dict)
    edit: object = None

    def build(self, root):
        """The faulty checkpoint, and the unquantised model that it was made from."""
        case, folder = vllm_cases.Case(**self.checkpoint), root / "faulty"
        base = ck.base_model(case.family)
        if self.sizes:
            base = save_model(root / "base", case.family, **self.sizes)
            scales = {} if case.fault == "no-scales" else None
            ck.make_checkpoint(folder, case.family, case.form, scales, base=base)
        else:
            vllm_cases.build(case, folder)
        if self.edit:
            self.edit(folder)
        return folder, base


def config(**keys):
    return lambda folder: edit_json(folder / "config.json", lambda found: found.update(keys))


def block(**keys):
    def change(found):
        found["quantization_config"].update(keys)

    return lambda folder: edit_json(folder / "config.json", change)


def side(**keys):
    def change(found):
        found["quantization"].update(keys)

    return lambda folder: edit_json(folder / "hf_quant_config.json", change)


def scale_file(number, model_type="qwen3"):
    ranks = {"0": {"0": number, "1": number}}
    file = {"model_type": model_type}
    file["kv_cache"] = {"dtype": "float8_e4m3fn", "scaling_factor": ranks}
    return lambda folder: ck.write_json(folder / SCALE_FILE, file)


def sglang(code, checkpoint=None, **more):
    return Fault(code, checkpoint or {}, "sglang", **more)


def trtllm(code, checkpoint=None, **more):
    return Fault(code, checkpoint or {}, "trtllm", **more)


def line(engine, words=""):
    return with_line(Launch(), [engine], words.split())


FITTED = config(kvcalib_fitted_context=16)
E5M2, FP8, AUTO = (Launch(kv_cache_dtype=flag) for flag in ("fp8_e5m2", "fp8", "auto"))
WIDE = {"head_dim": 64}
QWEN3, MLA = {"family": "qwen3"}, {"family": "deepseek_v3", "name": "projection"}
BARE_AWQ = {"form": "awq", "fault": "no-scales"}
ON_PROJECTIONS = {"form": "modelopt", "name": "projection"}
OLD_Q_GROUP = {"q": {"targets": ["LlamaAttention"], "weights": None, "input_activations": {}}}
FAULTS = [
    # What is stored
    *(Fault("uncalibrated", {"form": "none", "fault": "no-scales"}, e) for e in ("vllm", "sglang")),
    Fault("missing-scale", {"fault": "no-kv"}),
    Fault("invalid-scale", {"fault": "k=nan"}),
    Fault("scale-shape", {"form": "ct-head", "fault": "long"}),
    Fault("conflicting-scales", {"fault": "alias-unequal"}),
    Fault("other-cache-format", {"fault": "int8"}),
    Fault("placeholder-scales", {"fault": "kv=one"}),
    Fault("unlisted-shard", {"fault": "unlisted"}),
    Fault("undeclared-scales", {"form": "none"}),
    Fault("undeclared-scales", {"form": "none", "fault": "no-v"}),
    Fault("config-conflict", {"form": "modelopt-conflict"}),
    Fault("config-conflict", {"form": "modelopt-conflict", "fault": "no-scales"}),
    # A fit's context
    *(Fault("beyond-fitted-context", {}, e, line(e), edit=FITTED) for e in ("vllm", "sglang")),
    Fault("beyond-fitted-context", launch=line("vllm", "--max-model-len 32"), edit=FITTED),
    Fault("beyond-fitted-context", launch=Launch(tested_length=32), edit=FITTED),
    trtllm("beyond-fitted-context", ON_PROJECTIONS, launch=line("trtllm"), edit=FITTED),
    # vLLM
    Fault("scale-dropped", {"name": "legacy"}),
    Fault("shared-cache-mismatch", {"family": "gemma3n", "fault": "own-scales"}),
    Fault("shadowed-weights", {"fault": "consolidated"}),
    Fault("scales-ruled-out", BARE_AWQ),
    Fault("cache-unquantised", {"form": "fp8"}, launch=AUTO),
    Fault("e5m2-cache", {"form": "ct-schemeless"}, launch=E5M2),
    Fault("unmodelled-version", engine="vllm==0.30.0"),
    Fault("unmodelled-architecture", edit=config(architectures=["NewForCausalLM"])),
    Fault(
        "unmodelled-architecture",
        {"form": "ct-head"},
        edit=config(per_layer_config={"1": {"num_key_value_heads": 1}}),
    ),
    Fault("backend-unsupported", launch=Launch(backend="FLASHINFER")),
    Fault("backend-unsupported", {"form": "ct-head"}, launch=Launch(backend="TRITON_ATTN")),
    Fault("backend-unsupported", {"form": "ct-schemeless"}, launch=E5M2),
    Fault("backend-unsupported", {"form": "ct-schemeless"}, launch=E5M2, sizes={"head_dim": 16}),
    Fault("backend-unsupported", launch=FP8, edit=config(dtype="float16")),
    Fault("backend-unsupported", {"form": "ct-head"}, sizes={"head_dim": 36}),
    Fault("cache-misread", launch=Launch(backend="FLASHINFER", skip_layers=(0,)), sizes=WIDE),
    Fault("load-failure", launch=E5M2, sizes=WIDE),
    Fault("load-failure", launch=Launch(tp=3)),
    Fault("load-failure", {"family": "gpt2"}),
    Fault("load-failure", edit=config(architectures=["Lfm2ForCausalLM"])),
    Fault(
        "load-failure",
        {"form": "none", "fault": "no-scales"},
        launch=Launch(kv_cache_dtype="bfloat16"),
        edit=config(architectures=["DeepseekV4ForCausalLM"]),
    ),
    Fault(
        "load-failure",
        {"family": "gpt2", "form": "none", "name": "child"},
        "vllm==0.24.0",
        edit=config(quantization_config=modelopt._PLAIN_WEIGHTS),
    ),
    Fault("load-failure", {"family": "mistral", "fault": "empty-target"}),
    Fault("load-failure", {"family": "gemma3_mm", "fault": "flat-tower"}, launch=FP8),
    Fault("load-failure", {"form": "fp8", "fault": "no-k"}),
    Fault("load-failure", {"form": "ct-head", "fault": "no-groups"}),
    Fault("load-failure", {"form": "modelopt-kv-only"}),
    Fault("load-failure", {"form": "modelopt-side"}, edit=side(kv_cache_quant_algo=True)),
    *(Fault("load-failure", {"fault": f}) for f in ("long", "stray-layer", "by-channel")),
    Fault("load-failure", {"fault": "asymmetric"}),
    Fault(
        "load-failure",
        {"form": "modelopt-unnamed"},
        edit=lambda folder: ck.add_shard(
            folder, "more.safetensors", {"model.layers.0.self_attn.q_proj.weight_scale": [1.0]}
        ),
    ),
    # SGLang
    sglang("scale-dropped", {"family": "qwen2"}),
    sglang("scheme-ignored", {"form": "ct-head"}),
    sglang("scheme-ignored", {"fault": "asymmetric"}),
    sglang("unmodelled-architecture", edit=config(architectures=["NewForCausalLM"])),
    sglang("backend-unsupported", launch=Launch(backend="fa4")),
    sglang("cache-misread", MLA, launch=Launch(backend="flashmla")),
    sglang("cache-misread", MLA, launch=Launch(backend="triton")),
    sglang("scale-file-missing", QWEN3),
    sglang("scale-file-missing", QWEN3 | {"form": "none", "fault": "no-scales"}),
    sglang("scale-file-missing", BARE_AWQ),
    sglang("scale-file-missing", {"form": "gptq"}),
    sglang(
        "scale-file-missing",
        QWEN3,
        launch=Launch(tp=3),
        sizes={"hidden_size": 192, "num_attention_heads": 6, "num_key_value_heads": 3},
    ),
    sglang("scale-file-unread", QWEN3, launch=AUTO, edit=scale_file(0.5)),
    sglang("scale-file-unread", QWEN3, launch=line("sglang"), edit=scale_file(0.5)),
    sglang("scale-file-invalid", QWEN3, edit=scale_file(0.5, "other")),
    sglang("scale-file-too-small", QWEN3, edit=scale_file(0.001)),
    sglang("placeholder-scales", BARE_AWQ, edit=scale_file(1.0, "llama")),
    sglang("load-failure", {"form": "gptq", "fault": "no-scales"}, launch=Launch(tp=2)),
    sglang("load-failure", {"family": "gpt2"}),
    sglang("load-failure", {"form": "modelopt-kv-only"}),
    sglang("load-failure", edit=block(config_groups=OLD_Q_GROUP)),
    *(sglang("load-failure", {"fault": f}) for f in ("long", "no-k", "nothing-ignored")),
    # TensorRT-LLM
    trtllm("load-failure"),
    trtllm("load-failure", {"form": "modelopt-kv-only"}),
    trtllm("load-uncertain", {"form": "modelopt"}),
    trtllm("load-failure", ON_PROJECTIONS | {"fault": "long"}),
    trtllm("load-failure", ON_PROJECTIONS | {"fault": "no-v"}),
    trtllm("load-failure", {"form": "modelopt"}, edit=side(kv_cache_quant_algo="FP9")),
    trtllm("load-failure", edit=block(**W8A8 | {"ignore": ["re:.*"], "kv_cache_scheme": {}})),
]


def findings_of(folder, engine, launch):
    return static_check(open_checkpoint(folder), [engine], launch).findings


def follow(fix, folder, base, engine, launch, scratch):
    """Do what `fix` says, and return the findings of the check that comes after."""
    places = {"CHECKPOINT": folder, "SOURCE": base, "OUT": scratch / "OUT"}
    for advised, dropped in COMMAND.findall(fix):
        if advised.endswith("--run"):  # an engine that does as predicted
            checkpoint = open_checkpoint(folder)
            (predicted,) = static_check(checkpoint, [engine], launch).predictions.values()
            driver = DRIVERS[predicted.engine]
            version, backend = ("0.35.0", "FLASH_ATTN") if driver is VLLM else ("1.0.1", "fa3")
            held = predicted.layers or map(LayerScales, checkpoint.decoder.attention)
            layers = tuple(LayerState(s, backend, predicted.kv_cache_dtype) for s in held)
            seen = EngineState(version, "H100", False, "bfloat16", 512, layers, ())
            return static_check(
                checkpoint, [engine], launch, as_observed(driver, predicted, seen, checkpoint)
            ).findings
        ours, _, theirs = advised.partition(" -- ")
        command, *words = shlex.split(ours)
        first = next((i for i, word in enumerate(words) if word.startswith("-")), len(words))
        paths = [places[word] for word in words[:first]]
        flags = dict(zip(words[first::2], words[first + 1 :: 2], strict=True))
        if command != "verify":
            options = QUICK if command == "calibrate" else {}
            folder, chosen = places[flags.pop("-o")], flags.pop("--engine", "vllm")
            getattr(kvcalib, command)(*paths, folder, engine=chosen, **options)
        else:
            folder = base if "on the unquantised model" in fix or paths == [base] else folder
            engine = flags.pop("--engine", engine)
            launch = replace(
                launch,
                backend=flags.pop("--backend", launch.backend),
                tp=int(flags.pop("--tp", launch.tp)),
                checked_live=bool(flags.pop("--server", None)),
                tested_length=int(flags.pop("--max-length", 0)) or launch.tested_length,
            )
            if theirs:
                launch = line(engine, theirs.replace("CHECKPOINT", str(folder)))
            if "or a launch line" in fix:
                launch = replace(launch, line=None)
            if dropped:
                name = LAUNCH_FIELDS[dropped]
                launch = replace(launch, **{name: getattr(Launch(), name)})
        assert not flags, f"this test cannot follow {flags}"
    return findings_of(folder, engine, launch)


@cache
def flags_of(command):
    line = [sys.executable, "-m", "kvcalib", command, "--help"]
    page = subprocess.check_output(line, text=True, env=os.environ | {"COLUMNS": "200"})
    return set(re.findall(r"--[a-z][\w-]*", page))


def check_flags(fix):
    """Any command may print a fix, so a flag follows its own command, or all commands have it."""
    command = None
    fix = re.sub(r" -- [^`]*", "", fix)  # the engine's own, which `follow` puts to use
    fix = re.sub(r"`(vllm|sglang) serve[^`]*", "", fix)
    for ours, flag in re.findall(r"`kvcalib (\w+)|(--[a-z][\w-]*)", fix):
        command = ours or command
        owners = [command] if command else ["calibrate", "apply", "verify", "compare"]
        assert not flag or all(flag in flags_of(owner) for owner in owners), fix


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: f"{fault.engine}-{fault.code}")
def test_following_a_fix_ends_its_finding(fault, tmp_path):
    folder, base = fault.build(tmp_path)
    findings = findings_of(folder, fault.engine, fault.launch)
    for finding in findings:
        check_flags(finding.fix)
    advised = [finding for finding in findings if COMMAND.search(finding.fix)]
    assert fault.code in {finding.code for finding in advised}, findings
    for number, fix in enumerate(dict.fromkeys(finding.fix for finding in advised)):
        (scratch := tmp_path / str(number)).mkdir()
        after = follow(fix, folder, base, fault.engine, fault.launch, scratch)
        if "--server" in fix:  # an assumption stays one, but is no longer sent to the server
            assert not any("--server" in finding.fix for finding in after)
            continue
        before = {(finding.code, finding.message) for finding in advised if finding.fix == fix}
        assert before.isdisjoint((finding.code, finding.message) for finding in after), fix


def advising_lines():
    """Each place in engines/ that gives a fix which names a command: `(file, its lines)`."""
    root = Path(engines.__file__).parent
    # The other two only reword or refuse, which the tests below cover.
    files = (f for f in root.rglob("*.py") if f.stem not in ("layout", "remedies"))
    trees = {file: ast.parse(file.read_text()) for file in files}
    names = {"verify_with"} | {
        node.targets[0].id
        for tree in trees.values()
        for node in tree.body
        if isinstance(node, ast.Assign) and "`kvcalib " in ast.unparse(node)
    }

    def advises(node):
        match node:
            case ast.Name(id=name):
                return name in names
            case ast.Constant(value=str(text)):
                return "`kvcalib " in text
            case ast.Call(func=ast.Name(id="LoadFailure"), args=[_]):  # its default is a repair
                return True

    simple = (ast.Assign, ast.AugAssign, ast.Expr, ast.Raise, ast.Return)
    return {
        (str(file), range(statement.lineno, statement.end_lineno + 1))
        for file, tree in trees.items()
        for function in ast.walk(tree)
        if isinstance(function, ast.FunctionDef)
        for statement in ast.walk(function)
        if isinstance(statement, simple) and any(map(advises, ast.walk(statement)))
    }


@pytest.mark.slow
def test_every_fix_that_names_a_command_has_a_case(tmp_path):
    places, reached = advising_lines(), set()
    files = {file for file, _ in places}

    def trace(frame, event, argument):
        reached.add((frame.f_code.co_filename, frame.f_lineno))
        return trace if frame.f_code.co_filename in files else None

    for number, fault in enumerate(FAULTS):
        (root := tmp_path / str(number)).mkdir()
        folder, earlier = fault.build(root)[0], sys.gettrace()
        sys.settrace(trace)
        try:
            findings_of(folder, fault.engine, fault.launch)
        finally:
            sys.settrace(earlier)
    assert len(places) > len(files)
    missed = [(f, lines[0]) for f, lines in places if reached.isdisjoint((f, n) for n in lines)]
    assert not sorted(missed)


@pytest.mark.parametrize(
    ("checkpoint", "engine"),
    [
        ({"form": "awq"}, "vllm"),
        ({"form": "gptq", "fault": "k=nan"}, "vllm"),
        ({"form": "awq", "family": "gemma3", "fault": "no-v"}, "sglang"),
        ({"fault": "weightless-group"}, "sglang"),
        ({"form": "none"}, "trtllm"),
    ],
    ids=str,
)
def test_a_rewrite_that_would_be_refused_is_not_advised(tmp_path, checkpoint, engine):
    folder, _ = Fault("", checkpoint).build(tmp_path)
    sound = ck.make_checkpoint(tmp_path / "sound", checkpoint.get("family", "llama"))
    with pytest.raises(UnsupportedError) as refusal:
        kvcalib.apply(sound, folder, tmp_path / "out", engine=engine)
    fixes = [refusal.value.fix, *(f.fix for f in findings_of(folder, engine, Launch()))]
    assert len(fixes) > 1 and all(fixes)
    for fix in fixes:
        check_flags(fix)
        assert not re.search("kvcalib (apply|calibrate)", fix)


def test_per_head_scales_that_an_engine_refuses_lead_to_one_scale_per_tensor(tmp_path):
    source = ck.make_checkpoint(tmp_path / "source", form="ct-head")
    with pytest.raises(UnsupportedError) as refusal:
        kvcalib.apply(source, source, tmp_path / "out", engine="sglang")
    check_flags(refusal.value.fix)
    assert "`kvcalib calibrate --granularity tensor`" in refusal.value.fix
    options = QUICK | {"engine": "sglang", "granularity": "tensor"}
    assert kvcalib.calibrate(source, tmp_path / "out", **options).ok


def test_a_repair_names_every_engine_that_was_checked(tmp_path):
    folder = ck.make_checkpoint(tmp_path / "model", "qwen2")
    findings = static_check(open_checkpoint(folder), ["vllm", "sglang==1.0.1"], Launch()).findings
    assert {f.fix for f in findings if f.code == "scale-dropped"} == {
        "Run `kvcalib apply CHECKPOINT CHECKPOINT -o OUT --engine vllm --engine sglang==1.0.1`."
    }
