"""A speculative draft's cache is judged from its checkpoint, and costs only speed."""

import json

import pytest

import kvcalib
from testkit.models import checkpoints as ck
from testkit.models.tiny import edit_json, save_model
from tests.support.runs import codes, finding


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return ck.make_checkpoint(tmp_path_factory.mktemp("target") / "out")


def drafted(target, draft, *line, engine="vllm", **settings):
    config = json.dumps({"model": str(draft), "num_speculative_tokens": 2} | settings)
    line = ["--speculative-config", config, *line]
    return kvcalib.verify(target, static=True, engine=engine, engine_args=line)


def test_a_calibrated_draft_passes(target):
    assert not drafted(target, target).findings


def test_a_draft_without_scales_is_a_warning_whose_fixes_work(target):
    result = drafted(target, ck.base_model("llama"), method="draft_model")
    assert result.ok and "no KV scales" in finding(result, "draft-layer").message
    assert codes(result, "warning") == {"draft-layer"}
    assert not drafted(target, ck.base_model("llama"), kv_cache_dtype="bfloat16").findings


def test_a_draft_that_stops_vllm_fails(target, tmp_path):
    other = save_model(tmp_path / "other", vocab_size=300)
    assert "vocabulary" in finding(drafted(target, other), "load-failure").message
    undeclared = ck.make_checkpoint(tmp_path / "undeclared", form=({"quant_method": "x"}, None))
    assert "on the draft" in finding(drafted(target, undeclared), "load-failure").message


def test_a_draft_whose_class_is_unknown_is_a_doubt(target, tmp_path):
    draft = ck.make_checkpoint(tmp_path / "draft")
    edit_json(draft / "config.json", lambda config: config.update(architectures=["NewForCausalLM"]))
    result = drafted(target, draft)
    assert result.verdict == "UNCONFIRMED" and "draft" in result.doubts[0]


def test_a_draft_that_fails_on_the_first_request_fails(target):
    """FlashAttention-3 gives no float16 from an fp8 cache."""
    line = ("--dtype", "float16", "--kv-cache-dtype", "int8_per_token_head")
    result = drafted(target, target, *line, engine="vllm==0.35", kv_cache_dtype="fp8")
    assert "float16" in finding(result, "load-failure").message


def test_a_draft_that_cannot_be_read_is_a_doubt(target, tmp_path):
    (doubt,) = drafted(target, tmp_path / "absent").doubts
    assert "cannot read" in doubt and str(tmp_path) not in doubt


@pytest.mark.parametrize("wider", [0, 64])
def test_an_eagle_head_must_suit_the_model(target, tmp_path, wider):
    head = save_model(tmp_path / "head")
    config = json.loads((head / "config.json").read_text())
    config |= {"draft_vocab_size": 32, "hidden_size": config["hidden_size"] + wider}
    ck.write_json(head / "config.json", config)
    result = drafted(target, head, method="eagle3")
    assert result.verdict == ("UNCONFIRMED" if wider else "NOT MEASURED")
    assert "at 1.0" in finding(result, "draft-layer").message
