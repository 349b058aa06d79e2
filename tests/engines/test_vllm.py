"""Verdicts on checkpoints for vLLM. That predictions are right is the differential test's job."""

import json
import math
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from kvcalib import engines
from kvcalib.cache_format import CacheDtype
from kvcalib.checkpoint.contents import open_checkpoint
from kvcalib.engines import static_check
from kvcalib.engines.launch import Launch, LaunchLine
from kvcalib.errors import KvcalibError, OptionError
from kvcalib.findings import Code, passes
from testkit.engines.vllm_cases import Case, build
from testkit.models import checkpoints as ck
from testkit.models.hollow import write_hollow_checkpoint
from testkit.models.tiny import edit_json, edit_tensors
from tests.support.fixtures import FIXTURES

LAST = "model.layers.1.self_attn"


def verdict(folder, engine="vllm", **flags):
    judgement = static_check(open_checkpoint(folder), [engine], Launch(**flags))
    return judgement.predictions["vllm"], judgement.findings


def faults(findings):
    return {(f.code, f.layer) for f in findings if f.severity != "info"}


def codes(findings):
    return {code for code, _ in faults(findings)}


def message(findings, code):
    return next(finding.message for finding in findings if finding.code == code)


@pytest.fixture
def make(tmp_path):
    def made(family="llama", form="ct", name="module", fault="none", **config):
        folder = tmp_path / f"checkpoint{len(list(tmp_path.iterdir()))}"
        build(Case(family, form, name, fault), folder)
        edit_json(folder / "config.json", lambda document: document.update(config))
        return folder

    return made


@pytest.mark.parametrize(
    ("name", "expected", "flagged"),
    [
        ("base", {"uncalibrated"}, True),
        ("llmc-fp8-weights", {"uncalibrated"}, True),
        ("llmc-w4a16-weights", {"uncalibrated"}, True),
        ("llmc-kv-tensor", set(), False),
        ("llmc-kv-head", set(), False),
        ("llmc-qkv-head", set(), False),
        ("modelopt-fp8-kv", set(), False),
        ("modelopt-kv-only", {"load-failure"}, False),
    ],
)
def test_the_peers_checkpoints(name, expected, flagged):
    prediction, findings = verdict(FIXTURES / f"checkpoints/{name}")
    assert codes(findings) == expected
    assert ("--kv-cache-dtype fp8" in prediction.serve_command) == flagged


@pytest.mark.parametrize("family", sorted(set(ck.FAMILIES) - {"deepseek_v3"}))
def test_a_sound_checkpoint_has_no_findings(make, family):
    prediction, findings = verdict(make(family, name="child" if family == "gpt2" else "module"))
    guessed = ["unmodelled-architecture"] * (family == "gemma4")  # its layers differ in head size
    assert [finding.code for finding in findings] == guessed
    assert [layer.layer for layer in prediction.layers] == list(ck.FAMILIES[family].layers)


@pytest.mark.parametrize("name", ["module", "projection", "child", "fused", "cache"])
def test_every_usual_name_is_read(make, name):
    prediction, findings = verdict(make(name=name))
    assert not faults(findings)
    assert prediction.layers[0].v_scale == pytest.approx([0.0117])


def test_one_kv_scale_serves_both_in_fp8_but_leaves_v_at_one_in_compressed_tensors(make):
    prediction, findings = verdict(make(form="fp8", name="legacy"))
    assert not faults(findings)
    assert prediction.layers[0].v_scale == pytest.approx([0.0213], rel=2**-8)
    prediction, findings = verdict(make(name="legacy"))
    assert faults(findings) == {("scale-dropped", 0), ("scale-dropped", 1)}
    assert prediction.layers[0].v_scale == (1.0,)


def test_missing_scales_name_the_layer_and_the_outcome(make, tmp_path):
    scales = ck.sound_scales()
    del scales["model.layers.0.self_attn.k_scale"], scales[f"{LAST}.v_scale"]
    _, findings = verdict(ck.make_checkpoint(tmp_path / "ct", scales=scales))
    assert [(f.layer, f.message) for f in findings] == [
        (0, "k_scale is missing, so vllm uses 1.0."),
        (1, "v_scale is missing, so vllm uses 1.0."),
    ]
    _, findings = verdict(ck.make_checkpoint(tmp_path / "fp8", form="fp8", scales=scales))
    assert faults(findings) == {("load-failure", 0), ("missing-scale", 0), ("missing-scale", 1)}
    _, findings = verdict(make(form="fp8", fault="no-v"))
    assert "uses k_scale for V" in message(findings, "missing-scale")


@pytest.mark.parametrize("form", ["ct", "modelopt"])
@pytest.mark.parametrize("kind", "qkv")
@pytest.mark.parametrize("bad", ["zero", "negative", "nan", "inf"])
def test_invalid_values_are_errors(make, form, kind, bad):
    _, findings = verdict(make(form=form, fault=f"{kind}={bad}"))
    assert ("invalid-scale", 1) in faults(findings)
    assert not passes(findings)


def test_placeholders_are_a_warning(tmp_path):
    scales = {name: [1.0] for name in ck.sound_scales()}
    _, findings = verdict(ck.make_checkpoint(tmp_path / "ones", scales=scales))
    assert codes(findings) == {"placeholder-scales"}
    assert passes(findings) and not passes(findings, strict=True)


def test_only_the_text_decoder_and_full_attention_layers_count(make):
    prediction, findings = verdict(make("qwen3_next", fault="on-linear-attention"))
    assert not prediction.loads and "linear_attn" in message(findings, "load-failure")
    folder = make("gemma3_mm", fault="no-scales")
    wrong_prefix = ck.sound_scales("llama")
    ck.add_shard(folder, "more.safetensors", wrong_prefix)
    assert codes(verdict(folder)[1]) == {"load-failure"}


def test_a_draft_layer_is_reported_by_itself(make):
    folder = make("qwen3_next")
    ck.add_shard(folder, "mtp.safetensors", {"mtp.layers.0.self_attn.q_proj.weight": [[0.0]]})
    prediction, findings = verdict(folder)
    assert [layer.layer for layer in prediction.layers] == [3]
    assert [(f.code, f.severity, f.layer) for f in findings] == [("draft-layer", "info", None)]
    assert "mtp.layers.0.self_attn has no usable scales" in findings[0].message


def test_a_missing_q_scale_is_one_and_only_information(make):
    prediction, findings = verdict(make(form="fp8", fault="no-q"))
    assert prediction.layers[1].q_scale == (1.0,)
    assert [(f.code, f.severity, f.layer) for f in findings] == [("missing-q-scale", "info", 1)]


@pytest.mark.parametrize("tp", [1, 2, 4])
def test_per_head_scales_are_the_same_over_any_ranks(make, tp):
    prediction, findings = verdict(make(form="ct-head"), tp=tp)
    assert not findings
    assert prediction.layers[0].k_scale == pytest.approx([0.0213, 0.0284])
    assert prediction.layers[0].q_scale == pytest.approx([0.0371 * 4 / 3, 0.0371 * 2])
    for fault in ("long", "q-by-kv-head"):
        assert "scale-shape" in codes(verdict(make(form="ct-head", fault=fault), tp=tp)[1])
    assert verdict(make(form="ct-head", fault="one-kv"), tp=tp)[0].loads == (tp == 1)


def test_ranks_must_divide_the_heads(make):
    prediction, findings = verdict(make(), tp=3)
    assert not prediction.loads and "3 ranks" in message(findings, "load-failure")


def test_every_spelling_of_e4m3_gives_one_prediction(make):
    folder = make(form="modelopt")
    predictions = [verdict(folder, kv_cache_dtype=flag)[0] for flag in ("auto", "fp8", "fp8_e4m3")]
    assert {(p.kv_cache_dtype, p.layers, p.backend) for p in predictions} == {
        (CacheDtype.FP8_E4M3, predictions[0].layers, "FLASH_ATTN")
    }


@pytest.mark.parametrize("version", ["0.7.1", "0.7.2", "v0.7.2", "0.7.2+cu124", "0.7.2.post1"])
def test_releases_that_cannot_read_fp8_fail(make, version):
    assert codes(verdict(make(), f"vllm=={version}")[1]) == {"known-engine-fault"}


def test_the_serve_command(tmp_path):
    folder = ck.make_checkpoint(tmp_path / "it's a $model", form="fp8")
    prediction, _ = verdict(folder, backend="triton_attn", tp=2)
    assert shlex.split(prediction.serve_command) == [
        *("vllm", "serve", str(folder), "--kv-cache-dtype", "fp8"),
        *("--attention-backend", "TRITON_ATTN", "--tensor-parallel-size", "2"),
    ]


def test_a_vision_tower_that_vllm_cannot_load_is_left_out_of_the_command(make):
    folder = make("gemma3_mm", fault="flat-tower")
    assert verdict(folder)[0].serve_command.endswith(" --language-model-only")
    prediction, _ = verdict(folder, kv_cache_dtype="fp8")
    assert not prediction.loads and "--language-model-only" not in prediction.serve_command


@pytest.mark.parametrize(
    ("family", "form", "flags", "backend", "query"),
    [
        ("llama", "ct", {}, "FLASH_ATTN", (True, True)),
        ("llama", "ct", {"backend": "FLASHINFER"}, "FLASHINFER", (True, False)),
        ("llama", "none", {"kv_cache_dtype": "fp8_e5m2"}, "FLASHINFER", (True, False)),
        ("llama", "ct", {"kv_cache_dtype": "bfloat16"}, "FLASH_ATTN", (False, False)),
        ("deepseek_v3", "ct", {}, "FLASHMLA", (False, True)),
        ("llama", "ct", {"backend": "FLEX_ATTENTION"}, "none", (False, False)),
        ("llama", "ct", {"backend": "FLASHMLA"}, "none", (False, False)),
        ("llama", "ct-head", {"backend": "TRITON_ATTN"}, "none", (False, False)),
        ("gemma3_mm", "ct-head", {}, "none", (False, False)),
        ("deepseek_v3", "ct", {"backend": "FLASH_ATTN_MLA"}, "none", (False, False)),
    ],
)
def test_backends(make, family, form, flags, backend, query):
    prediction, findings = verdict(make(family, form, head_dim=64), **flags)
    assert prediction.backend == backend
    assert (prediction.fp8_query_in_prefill, prediction.fp8_query_in_decode) == query
    assert ("backend-unsupported" in codes(findings)) == (backend == "none")


@pytest.mark.parametrize(
    "flags",
    [
        {"kv_cache_dtype": "int2"},
        {"kv_cache_dtype": "FP8"},
        {"kv_cache_dtype": ""},
        {"backend": "fa3"},
        {"tp": 0},
    ],
)
def test_unknown_flags_are_refused(make, flags):
    with pytest.raises(OptionError):
        verdict(make(), **flags)


def test_no_engine_is_not_a_pass(make):
    with pytest.raises(OptionError):
        static_check(open_checkpoint(make()), [], Launch())


_INT8 = {"quant_method": "modelopt", "quant_algo": "FP8", "ignore": ["*"]}
_INT8 |= {"kv_cache_scheme": {"type": "int", "num_bits": 8, "dynamic": False}}
_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
# code: (severity, arguments of `make`, arguments of `verdict`)
TRIGGERS = {
    "attention-excluded": ("error", {"form": "quark-excluded"}, {}),
    "backend-unsupported": ("error", {"form": "ct-schemeless"}, {"kv_cache_dtype": "fp8_e5m2"}),
    "beyond-fitted-context": ("error", {"kvcalib_fitted_context": 16}, {"max_length": 32}),
    "cache-misread": ("error", {"head_dim": 64}, {"backend": "FLASHINFER", "skip_layers": (0,)}),
    "cache-unquantised": ("error", {"form": "fp8"}, {"kv_cache_dtype": "auto"}),
    "config-conflict": ("error", {"form": "mixed-side-key"}, {}),
    "conflicting-scales": ("error", {"fault": "duplicate-first"}, {}),
    "draft-layer": ("info", {"num_hidden_layers": 1}, {}),
    "e5m2-cache": ("warning", {"form": "ct-schemeless"}, {"kv_cache_dtype": "fp8_e5m2"}),
    "invalid-scale": ("error", {"fault": "k=nan"}, {}),
    "known-engine-fault": ("error", {}, {"engine": "vllm==0.7.2"}),
    "load-failure": ("error", {"family": "gpt2"}, {}),
    "missing-q-scale": ("info", {"fault": "no-q"}, {}),
    "missing-scale": ("error", {"fault": "no-kv"}, {}),
    "other-cache-format": ("error", {"quantization_config": _INT8}, {}),
    "other-cache": ("info", {}, {"kv_cache_dtype": "int8_per_token_head"}),
    "range-halved": ("warning", {}, {"engine": "vllm==0.24.0", "gpu": "mi300x"}),
    "placeholder-scales": ("warning", {"fault": "kv=one"}, {}),
    "scale-dropped": ("error", {"form": "mixed-flat-key"}, {}),
    "scale-shape": ("error", {"form": "ct-head", "fault": "long"}, {}),
    "scales-ignored": ("warning", {"family": "deepseek_v3"}, {}),
    "scales-ruled-out": ("error", {"form": "awq"}, {}),
    "shadowed-weights": ("error", {"fault": "consolidated"}, {}),
    "shared-cache-mismatch": ("error", {"family": "gemma3n", "fault": "own-scales"}, {}),
    "text-only": ("warning", {"family": "gemma3_mm", "fault": "flat-tower"}, {}),
    "uncalibrated": ("error", {"fault": "no-scales"}, {}),
    "undeclared-scales": ("error", {"form": "none"}, {}),
    "unlisted-shard": ("error", {"fault": "unlisted"}, {}),
    "unmodelled-architecture": ("doubt", {"architectures": ["NewForCausalLM"]}, {}),
    "unmodelled-gpu": ("doubt", {"head_dim": 64}, {"gpu": "b200"}),
    "unmodelled-flag": ("doubt", {}, {"line": LaunchLine((), ("--later",), (), None)}),
    "unmodelled-setting": ("doubt", {"head_dim": 64}, {"backend": "FLASHINFER"}),
    "unmodelled-version": ("doubt", {}, {"engine": "vllm==0.7.20"}),
    "weights-mismatch": ("error", {"quantization_config": _FP8}, {}),
}


@pytest.mark.parametrize("code", TRIGGERS)
def test_each_code_has_a_checkpoint(make, code):
    severity, checkpoint, launch = TRIGGERS[code]
    _, findings = verdict(make(**checkpoint), **launch)
    assert {f.severity for f in findings if f.code == code} == {severity}
    assert all(finding.fix for finding in findings)


def test_no_code_lacks_a_trigger():
    root = Path(engines.__file__).parent
    files = [*root.glob("*.py"), *root.glob("vllm/*.py")]
    tested_apart = ("layout", "observed", "lora", "overrides", "rollback")
    source = "".join(file.read_text() for file in files if file.stem not in tested_apart)
    used = {Code[name] for name in re.findall(r"\bCode\.([A-Z0-9_]+)", source)}
    assert used - {Code.LENGTH_UNTESTED} == set(TRIGGERS)


@pytest.mark.parametrize(
    ("form", "flag", "severity", "outcome"),
    [
        ("mixed-side-key", None, "error", "so vllm drops the scales"),
        ("mixed-side", None, "info", "does not affect this launch"),
        ("mixed-side", "auto", "error", "leaves the cache in bfloat16"),
        ("modelopt-conflict", None, "error", "unless a flag overrides it"),
        ("modelopt-conflict", "fp8", "warning", "does not affect this launch"),
        ("modelopt-conflict", "auto", "error", "leaves the cache in bfloat16"),
    ],
)
def test_two_configs_that_disagree_fail_where_that_does_harm(make, form, flag, severity, outcome):
    _, findings = verdict(make(form=form), kv_cache_dtype=flag)
    (conflict,) = (finding for finding in findings if finding.code == "config-conflict")
    assert (conflict.severity, conflict.engine) == (severity, "vllm")
    assert outcome in conflict.message
    assert passes(findings) == (severity != "error")


def test_deepseek_is_given_the_command_that_uses_its_scales(make):
    def fix(folder):
        return next(f.fix for f in verdict(folder, tp=2)[1] if f.code == "scales-ignored")

    folder = make("deepseek_v3")
    flags = "--kv-cache-dtype fp8 --tensor-parallel-size 2 --model-impl transformers"
    assert f"`vllm serve {folder} {flags}`" in fix(folder)
    assert "vllm serve" not in fix(make("deepseek_v3", "fp8"))


@pytest.mark.parametrize(
    ("checkpoint", "cause"),
    [
        ({"fault": "actorder-group"}, "actorder 'group'"),
        ({"fault": "unknown-key"}, "'rounding'"),
        ({"family": "llama4", "fault": "empty-target"}, "matches the embedding"),
        ({"family": "qwen3", "fault": "relu"}, "hidden_act = 'silu'"),
        ({"family": "gpt2", "name": "child", "fault": "reorder_and_upcast_attn"}, "reorder_and"),
    ],
)
def test_a_config_that_vllm_cannot_build_names_its_cause(make, checkpoint, cause):
    prediction, findings = verdict(make(**checkpoint))
    assert not prediction.loads and cause in message(findings, "load-failure")


def test_a_fault_in_every_layer_has_one_message(make):
    _, findings = verdict(make(form="mixed-flat-key", name="child"))
    assert {finding.layer for finding in findings} == {0, 1}
    assert len({finding.message for finding in findings}) * 2 == len(findings)


def test_a_lost_layer_of_weights_fails(make):
    assert "weights-mismatch" in codes(verdict(make(num_hidden_layers=3))[1])


def test_quantised_weights_without_a_config_do_not_load(make):
    folder = make(form="modelopt-unnamed", fault="no-scales")
    ck.add_shard(folder, "more.safetensors", {f"{LAST}.q_proj.weight_scale": [0.5]})
    assert not verdict(folder)[0].loads


def test_a_backup_outside_the_index_is_harmless(make):
    folder = make()
    ck.save_scales(folder / "backup.safetensors", {f"{LAST}.k_scale": [9.0], "weight": [0.0]})
    assert not verdict(folder)[1]
    edit_tensors(folder / "backup.safetensors", lambda tensors: tensors.pop("weight"))
    assert codes(verdict(folder)[1]) == {"unlisted-shard"}


def _paths(node, path=()):
    yield path
    for key, child in node.items() if isinstance(node, dict) else ():
        yield from _paths(child, (*path, key))


@pytest.mark.slow
@pytest.mark.parametrize("form", ["ct-head", "fp8", "modelopt", "mixed-side", "quark", "awq"])
def test_malformed_values_never_raise_anything_else(make, form):
    folder = make(form=form)
    for file in folder.glob("*config.json"):
        if file.name not in ("config.json", "hf_quant_config.json"):
            continue
        original = file.read_text()
        document = json.loads(original)
        extra = [("text_config",), ("layer_types",), ("quantization_config", "quantization")]
        paths = [*list(_paths(document))[1:], *(extra if file.name == "config.json" else ())]
        for *parents, key in paths:
            for junk in (None, 0, -3, 10**12, math.nan, "re:(", ["re:("], [[]], {}, {"a": [1]}):
                holder = broken = json.loads(original)
                for parent in parents:
                    holder = holder[parent]
                holder[key] = junk
                ck.write_json(file, broken)
                try:
                    prediction, findings = verdict(folder)
                except KvcalibError:
                    continue
                assert prediction.loads or not passes(findings)
        file.write_text(original)


@pytest.mark.parametrize(("layers", "experts"), [(80, 0), (60, 256)])
def test_a_large_checkpoint_is_verified_without_torch(tmp_path, layers, experts):
    write_hollow_checkpoint(tmp_path, layers, experts)
    script = """if True:
        import sys, kvcalib
        result = kvcalib.verify(sys.argv[1], static=True, strict=True)
        heavy = {"numpy", "torch", "transformers"} & set(sys.modules)
        print(result.ok, len(result.engines["vllm"].layers), len(result.findings), sorted(heavy))
    """
    output = subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True)
    assert output.strip() == f"True {layers} 0 []"
