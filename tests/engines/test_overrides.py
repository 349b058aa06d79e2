"""A launch line's changes to the config reach the model that is judged, as in the real engines."""

import json
import os
from contextlib import closing
from pathlib import Path

import pytest
import torch

import kvcalib
from kvcalib.commands.checks import opened
from kvcalib.engines.launch import LENGTH_FLAGS, OVERRIDE_FLAGS
from kvcalib.options import VerifyOptions
from kvcalib.progress import silent
from kvcalib.runtime.meta_model import build_meta_model
from survey.loader import Loader
from testkit.models import checkpoints as ck
from testkit.models.tiny import edit_json, save_model
from tests.oracles.vllm import builds_multimodal, vllm_errors
from tests.support.runs import all_codes, calibrated, codes, finding, verified

THETA = {"rope_theta": 1e6}
SCALING = {"factor": 4.0, "original_max_position_embeddings": 512}
YARN = {"rope_type": "yarn"} | SCALING
LONG = {"max_position_embeddings": 2048}
WHOLE = LONG | {"rope_parameters": YARN | THETA}
PASSES, FAILS, DOUBT = "NOT MEASURED", "FAILED", "UNCONFIRMED"
# A family, the overrides, and the verdicts for vLLM and for SGLang, at a length of 2,048.
CASES = [
    ("llama", WHOLE, PASSES, PASSES),
    ("llama", LONG | {"rope_scaling": YARN | THETA}, PASSES, PASSES),
    ("llama", {"rope_parameters": YARN | THETA}, FAILS, FAILS),
    ("llama", LONG | {"rope_parameters": YARN}, FAILS, PASSES),
    ("llama", LONG | {"rope_scaling": YARN}, FAILS, PASSES),
    ("llama", LONG | THETA | {"rope_parameters": YARN}, DOUBT, DOUBT),
    ("llama", LONG | THETA | {"rope_scaling": YARN}, DOUBT, DOUBT),
    ("llama", LONG | {"rope_parameters": {"type": "yarn"} | SCALING | THETA}, FAILS, FAILS),
    ("llama", LONG | {"rope_scaling": {"type": "yarn"} | SCALING | THETA}, PASSES, FAILS),
    (
        "llama",
        LONG | {"rope_parameters": {"rope_type": "yarn", "factor": 4} | THETA},
        DOUBT,
        DOUBT,
    ),
    (
        "llama",
        LONG | {"rope_parameters": {"rope_type": "dynamic", "factor": 4} | THETA},
        DOUBT,
        DOUBT,
    ),
    ("llama", LONG | {"rope_scaling": None}, FAILS, FAILS),
    ("llama", LONG, DOUBT, DOUBT),
    ("mixtral", LONG | {"rope_parameters": YARN}, FAILS, DOUBT),
    ("qwen2", LONG | {"rope_parameters": YARN}, FAILS, PASSES),
    ("qwen3", LONG | {"rope_parameters": YARN}, PASSES, PASSES),
    ("qwen3", LONG | {"rope_scaling": YARN}, FAILS, PASSES),
    ("qwen3_moe", LONG | {"rope_parameters": YARN}, FAILS, PASSES),
    ("llama4_mm", {"text_config": WHOLE}, PASSES, PASSES),
    ("llama4_mm", {"text_config": LONG | {"rope_parameters": YARN}}, PASSES, FAILS),
    ("llama4_mm", {"text_config": LONG | {"rope_scaling": YARN}}, PASSES, FAILS),
    ("llama4_mm", WHOLE, DOUBT, DOUBT),
]


def checkpoint(folder, family="llama", old_form=False):
    def set_theta(config):
        text = config.get("text_config", config)
        text["rope_parameters"] |= THETA
        if old_form:
            text |= {"rope_theta": text.pop("rope_parameters")["rope_theta"], "rope_scaling": None}

    scales = {} if family.endswith("_mm") else None  # SGLang stops on them
    edit_json(ck.make_checkpoint(folder, family, scales=scales) / "config.json", set_theta)
    return folder


def line(overrides, engine="vllm", length=2048):
    words = [OVERRIDE_FLAGS[engine], json.dumps(overrides), LENGTH_FLAGS[engine], str(length)]
    return [*words, "--kv-cache-dtype", "fp8_e4m3"]


def verify(folder, overrides, engine="vllm", length=2048):
    words = line(overrides, engine, length)
    return kvcalib.verify(folder, static=True, engine=engine, engine_args=words)


def verdict(folder, overrides, engine):
    """Without what SGLang makes of this family's scales."""
    result = verify(folder, overrides, engine)
    failed = codes(result) & {"load-failure", "rope-override"}
    return FAILS if failed else DOUBT if codes(result, "doubt") else PASSES


@pytest.mark.parametrize("old_form", [False, True])
@pytest.mark.parametrize(("family", "overrides", "vllm", "sglang"), CASES)
def test_each_engine_replaces_or_merges_in_its_own_way(
    tmp_path, family, overrides, vllm, sglang, old_form
):
    folder = checkpoint(tmp_path / "model", family, old_form)
    assert [verdict(folder, overrides, name) for name in ("vllm", "sglang")] == [vllm, sglang]


def test_a_lost_rope_theta_is_named_with_its_value(tmp_path):
    lost = finding(
        verify(checkpoint(tmp_path / "m"), LONG | {"rope_parameters": YARN}), "rope-override"
    )
    assert "10,000" in lost.message and "1000000" in lost.fix


def test_keys_given_one_at_a_time_are_joined_and_win(tmp_path):
    keys = [f"--hf-overrides.rope_parameters.{k}={v}" for k, v in (YARN | THETA).items()]
    words = [*keys, "--hf-overrides.max_position_embeddings=2048", *line({"sliding_window": 8})]
    result = kvcalib.verify(checkpoint(tmp_path / "m"), static=True, engine_args=words)
    assert result.ok and result.subject.context == 2048


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_overrides_that_are_not_json_stop_the_engine(tmp_path, engine):
    words = [OVERRIDE_FLAGS[engine], "{rope_scaling: 4}"]
    result = kvcalib.verify(
        checkpoint(tmp_path / "m"), static=True, engine=engine, engine_args=words
    )
    assert "takes JSON" in finding(result, "load-failure").message


@pytest.mark.parametrize("odd", [None, "hunter2!", -1, [], ["hunter2!"], {"a": {}}, 1e400, True])
def test_an_odd_value_never_passes_crashes_or_shows(tmp_path, odd):
    folder = checkpoint(tmp_path / "m")
    inner = [LONG | {"rope_parameters": YARN | THETA | {key: odd}} for key in YARN | THETA]
    for overrides in (*inner, *(WHOLE | {key: odd} for key in (*WHOLE, "text_config"))):
        for engine in ("vllm", "sglang"):
            result = verify(folder, overrides, engine)
            assert not result.ok and "hunter2" not in repr(result), (engine, overrides)


@pytest.mark.parametrize(
    ("edit", "rope", "holds"),
    [
        ({"kvcalib_fitted_context": 512}, YARN | THETA, False),
        ({"kvcalib_fitted_context": 512}, {"rope_type": "default"} | THETA, True),
        ({"kvcalib_edits": ["aligned"]}, YARN | THETA, True),
        ({"kvcalib_edits": ["aligned"]}, YARN | {"rope_theta": 1e4}, False),
    ],
)
def test_an_edit_holds_only_for_the_rope_that_it_was_made_with(tmp_path, edit, rope, holds):
    edit_json(checkpoint(tmp_path / "m") / "config.json", lambda config: config.update(edit))
    result = verify(tmp_path / "m", {"rope_parameters": rope}, length=512)
    assert codes(result) == (set() if holds else {"rope-override"})


@pytest.mark.slow
def test_yarn_is_measured_as_if_it_were_in_the_config_and_leaves_the_record_fresh(tmp_path):
    source = save_model(tmp_path / "source", **THETA)
    out = calibrated(source, tmp_path / "out")
    plain = verified(out, reference=source, engine_args=line({}, length=512))
    overridden = verified(out, reference=source, engine_args=line(WHOLE))
    for folder in (source, out):
        edit_json(folder / "config.json", lambda config: config.update(WHOLE))
    edited = verified(out, reference=source, engine_args=line({}))
    assert plain.quality.kl != overridden.quality.kl == edited.quality.kl
    assert all_codes(edited) - all_codes(overridden) == {"stale-record"}


def last_angles(folder, overrides, engine):
    """The cosines and sines at the last position, in the model that kvcalib would measure."""
    options = VerifyOptions(checkpoint=folder, engine=engine, engine_args=line(overrides, engine))
    with opened(options, silent) as given:
        modules = dict(build_meta_model(given.checkpoint, given.compute, False).named_modules())
    built = next(module for module in modules.values() if hasattr(module, "attention_scaling"))
    rope = type(built)(built.config)
    angles = 2047 * rope.inv_freq
    return torch.cat([angles.cos(), angles.sin()]) * rope.attention_scaling


def disagreement(folder, overrides, engine, theirs):
    """A launch that fails must stop, or lose the YaRN that its overrides were meant to give."""
    ours = verdict(folder, overrides, engine)
    if ours == DOUBT or isinstance(theirs, str):
        return theirs if ours == PASSES else None
    meant = {"text_config": WHOLE} if "text_config" in overrides else WHOLE
    expected = last_angles(folder, overrides if ours == PASSES else meant, engine)
    is_close = torch.allclose(torch.tensor(theirs), expected, atol=0.01)
    return None if is_close == (ours == PASSES) else f"{ours}, but other angles"


def real_cases(tmp_path, multimodal=True):
    cases = [case for case in CASES if multimodal or not case[0].endswith("_mm")]
    return [
        (checkpoint(tmp_path / str(n), case[0], n % 2), case[1]) for n, case in enumerate(cases)
    ]


@pytest.mark.slow
def test_the_real_vllm_turns_by_the_same_angles(tmp_path):
    cases = real_cases(tmp_path, builds_multimodal())
    answers = vllm_errors(([folder, *line(overrides)] for folder, overrides in cases), "--rope")
    pairs = zip(cases, answers, strict=True)
    wrong = {case[0].name: disagreement(*case, "vllm", theirs) for case, theirs in pairs}
    assert {name: fault for name, fault in wrong.items() if fault} == {}


@pytest.mark.slow
def test_the_real_sglang_turns_by_the_same_angles(tmp_path):
    if not (python := os.environ.get("KVCALIB_SGLANG_PYTHON")):
        pytest.skip("KVCALIB_SGLANG_PYTHON is not set")
    wrong = {}
    with closing(Loader(Path(python), "sglang", tmp_path / "log")) as real:
        for folder, overrides in real_cases(tmp_path):
            answer = real(["--model-path", str(folder), *line(overrides, "sglang")])
            theirs = answer["error"] or answer["last_angles"]
            wrong[folder.name] = disagreement(folder, overrides, "sglang", theirs)
    assert {name: fault for name, fault in wrong.items() if fault} == {}
