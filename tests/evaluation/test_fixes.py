"""Advice can be followed: each measured fault is provoked, and then its fix is carried out."""

import re
import shlex
import shutil

import pytest
import torch

import kvcalib
from kvcalib.cli.parse import parse
from testkit.models.quantise import quantise
from testkit.models.tiny import edit_json, edit_tensors, save_model
from tests.engines.test_lora import save_adapter
from tests.evaluation.test_worst_part import negate_v, spoil, with_quiet_head
from tests.support.runs import (
    SHORT,
    calibrated,
    finding,
    rescaled,
    scale_weights,
    verified,
    write_rows,
)

pytestmark = pytest.mark.slow

SPELLED = re.compile(r"`((?:kvcalib |--)[^`]*)`")


def follow(command, checkpoint, flags, folder, source=None):
    """Run a spelled command, or the same check with spelled flags. Returns the next check."""
    words = shlex.split(command.replace("OUT", str(folder / "followed")))
    words = [{"CHECKPOINT": str(checkpoint), "SOURCE": str(source)}.get(w, w) for w in words]
    if words[:2] == ["kvcalib", "calibrate"]:
        options = parse(words[1:]).options
        shutil.rmtree(options["output"], ignore_errors=True)
        kvcalib.calibrate(**SHORT | {"no_verify": True, "device": "cpu"} | options)
        return verified(options["output"], **flags)
    words = words[1:] if words[0] == "kvcalib" else ["verify", str(checkpoint), *words]
    options = parse(words).options
    return verified(options.pop("checkpoint"), **flags | options)


def small_scales(sound, folder):
    return rescaled(sound, folder / "bad", 0.05), {}


def large_scales(sound, folder):
    return rescaled(sound, folder / "bad", 1e5), {}


def poor_scales(sound, folder):
    return rescaled(sound, folder / "bad", 0.28), {}


def narrow_text(sound, folder):
    """Our own scales, from text that lacks the tokens with the largest values."""
    model = save_model(folder / "model", dtype=torch.float32)

    def loud(weights):
        weights["model.embed_tokens.weight"][:, 0] = 0
        weights["model.embed_tokens.weight"][230:256, 0] = 0.5
        weights["model.layers.0.self_attn.v_proj.weight"][:, 0] *= 30

    edit_tensors(model / "model.safetensors", loud)
    return calibrated(model, folder / "bad"), {"data": write_rows(folder / "rows.jsonl", [90, 90])}


def quiet_head(sound, folder):
    return calibrated(with_quiet_head(folder / "model", loud_output=True), folder / "bad"), {}


def loud_q(sound, folder):
    factors = {"q_proj.weight": 512, "k_proj.weight": 1 / 512}
    out = calibrated(scale_weights(save_model(folder / "model"), factors), folder / "out")
    return rescaled(out, folder / "bad", None, "q_scale"), {}


def key_bias(sound, folder):
    """Large constants in K, where RoPE does not turn it."""
    rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5}
    settings = {"num_hidden_layers": 3, "dtype": torch.float32, "rope_parameters": rope}
    model = save_model(folder / "model", "glm4", **settings)

    def bias(weights):
        weights["model.layers.1.self_attn.k_proj.bias"].view(2, 32)[:, 16:] = torch.linspace(
            -310, 250, 16
        )
        weights["model.layers.1.self_attn.q_proj.weight"] *= 16
        weights["model.layers.1.self_attn.k_proj.weight"] *= 4

    edit_tensors(model / "model.safetensors", bias)
    return calibrated(model, folder / "bad"), {"max_kl": 0.004}


def strict_limit(sound, folder):
    return sound, {"max_kl": verified(sound).quality.kl * 0.9}


def other_weights(sound, folder):
    model = scale_weights(save_model(folder / "model"), {"down_proj.weight": 4})
    return calibrated(model, folder / "bad"), {"reference": sound}


# The fault, its finding, and the spelled remedies that must each end it.
CASES = [
    (small_scales, "clipping", ["kvcalib calibrate"]),
    (narrow_text, "clipping", ["--headroom"]),
    (large_scales, "underflow", ["kvcalib calibrate"]),
    (quiet_head, "underflow", ["--granularity head"]),
    (loud_q, "query-overflow", ["kvcalib calibrate"]),
    (poor_scales, "worse-than-unscaled", ["kvcalib calibrate"]),
    (key_bias, "attention-error", ["--align", "--skip-layer"]),
    (key_bias, "high-kl", ["--max-kl"]),
    (key_bias, "high-decode-kl", ["--max-kl"]),
    (other_weights, "high-weights-kl", ["--max-kl"]),
]


@pytest.mark.parametrize(
    ("fault", "code", "remedies"), CASES, ids=[f"{case[0].__name__}-{case[1]}" for case in CASES]
)
def test_a_followed_fix_ends_its_finding(sound, tmp_path, fault, code, remedies):
    checkpoint, flags = fault(sound, tmp_path)
    fixes = {f.fix for f in verified(checkpoint, **flags).findings if f.code == code}
    spelled = sorted({command for fix in fixes for command in SPELLED.findall(fix)})
    assert len(spelled) == len(remedies)
    assert all(any(remedy in command for command in spelled) for remedy in remedies)
    for command in spelled:
        result = follow(command, checkpoint, flags, tmp_path)
        assert code not in {f.code for f in result.findings}, command


def test_each_advised_edit_ends_every_fault_of_rounding(sound, tmp_path, quick_fit, fit_trials):
    checkpoint, flags = key_bias(sound, tmp_path)
    failed = verified(checkpoint, **flags)
    (fit,) = SPELLED.findall(finding(failed, "fit-estimate").fix)
    align, _ = SPELLED.findall(finding(failed, "attention-error").fix)
    assert "--fit" in fit and "--align" in align
    for command in (fit, align):
        result = follow(command, checkpoint, flags, tmp_path)
        assert result.ok and "attention-error" not in {f.code for f in result.findings}, command


def test_align_is_named_only_while_it_is_exact_and_untried(sound, tmp_path):
    checkpoint, flags = key_bias(sound, tmp_path)
    quantised = quantise(tmp_path / "model", tmp_path, "ct-fp8-channel").folder
    edit_json(checkpoint / "config.json", lambda config: config.update(kvcalib_edits=["aligned"]))
    for each in (checkpoint, calibrated(quantised, tmp_path / "scaled")):
        assert "--align" not in finding(verified(each, **flags), "attention-error").fix


@pytest.mark.parametrize("module", ["q_proj", "v_proj"])
def test_no_edit_is_advised_that_an_adapter_would_not_fit(
    sound, tmp_path, module, quick_fit, fit_trials
):
    checkpoint, flags = key_bias(sound, tmp_path)
    adapter = save_adapter(tmp_path / "adapter", f"model.layers.0.self_attn.{module}")
    line = ["--enable-lora", "--lora-modules", f"sql={adapter}"]
    fixes = " ".join(f.fix for f in verified(checkpoint, engine_args=line, **flags).findings)
    assert ("--fit" in fixes) is ("--align" in fixes) is (module == "v_proj")


def test_a_fit_is_advised_where_the_weights_rule_scales_out(sound, tmp_path, quick_fit, fit_trials):
    _, flags = key_bias(sound, tmp_path)
    checkpoint = quantise(tmp_path / "model", tmp_path, "awq").folder
    (fit,) = SPELLED.findall(finding(verified(checkpoint, **flags), "fit-estimate").fix)
    assert follow(fit, checkpoint, flags | {"reference": checkpoint}, tmp_path).ok


def test_advised_layers_pass_every_gate_on_the_kl(sound, tmp_path):
    checkpoint, flags = key_bias(sound, tmp_path)
    (command,) = SPELLED.findall(finding(verified(checkpoint, **flags), "skip-layers").fix)
    assert follow(command, checkpoint, flags, tmp_path).ok


def test_the_limit_that_is_offered_accepts_a_bad_band_and_a_bad_kind(sound, tmp_path, monkeypatch):
    spoil(monkeypatch, negate_v(60, None))
    data = [write_rows(tmp_path / "short", [60] * 40), write_rows(tmp_path / "long", [130], 1)]
    flags = {"data": data, "samples": 41, "max_length": 130}
    result = verified(sound, **flags)
    for code in ("high-position-kl", "high-kind-kl"):
        command = SPELLED.findall(finding(result, code).fix)[-1]
        assert command.startswith("--max-kl") and follow(command, sound, flags, tmp_path).ok


def test_leaving_out_the_data_flags_gives_enough_text(sound):
    assert "leave out `--data`" in finding(verified(sound), "too-little-text").fix
    assert kvcalib.verify(sound, device="cpu").quality.distinct_tokens >= 2000
