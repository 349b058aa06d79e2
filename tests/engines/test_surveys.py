"""The generated tables: what they let kvcalib confirm, and that they still equal the loader."""

import json
import os
import sys
from contextlib import closing
from pathlib import Path

import pytest

import kvcalib
from kvcalib.engines.sglang.release import SURVEY, loader_of
from kvcalib.engines.vllm import surveys
from kvcalib.errors import UnsupportedError
from survey import sglang, vllm_classes
from survey.loader import Loader, run_module
from testkit.models import checkpoints as ck
from testkit.models.tiny import edit_json, save_model
from tests.oracles.vllm import loader_command
from tests.support.runs import calibrated, codes, finding, verified

NAMED = """
    Qwen3_5ForConditionalGeneration Qwen3VLForConditionalGeneration Glm4MoeForCausalLM
    MiniMaxM2ForCausalLM NemotronHForCausalLM KimiK25ForConditionalGeneration MiniCPM3ForCausalLM
    Lfm2ForCausalLM Lfm2MoeForCausalLM
"""


def static(folder, *line, **options):
    return kvcalib.verify(folder, static=True, engine_args=line or None, **options)


def test_most_architectures_are_confirmed_and_none_disagrees():
    confirmed = {n for n, a in surveys.nearest_release(None).architectures.items() if a.confirmed}
    assert len(confirmed) >= 120 and confirmed >= set(NAMED.split())
    for file in (*surveys.FOLDER.glob("*.json"), SURVEY):
        assert "against the prediction" not in file.read_text()


@pytest.mark.slow
def test_a_new_survey_of_some_classes_equals_the_table(tmp_path):
    python, release = Path(loader_command()[0]), surveys.nearest_release(None)
    names = "Lfm2MoeForCausalLM GPTNeoXForCausalLM MiniCPM3ForCausalLM"
    assert not any(run_module(Path(sys.executable), "survey.build", tmp_path, given=names).values())
    with closing(Loader(python, "vllm", tmp_path / "log")) as loader:
        for name in names.split():
            entry, _ = vllm_classes.survey_class(loader, tmp_path / name, "auto")
            known = release.architectures[name]
            assert surveys.outcomes_of(entry) == known.outcomes
            assert entry["traits"] == sorted(known.traits)


@pytest.mark.slow
def test_a_new_survey_of_some_sglang_classes_equals_the_table(tmp_path):
    if not (python := os.environ.get("KVCALIB_SGLANG_PYTHON")):
        pytest.skip("KVCALIB_SGLANG_PYTHON is not set")
    with closing(Loader(Path(python), "sglang", tmp_path / "log")) as loader:
        for name in ("LlamaForCausalLM", "Llama4ForCausalLM"):
            entry = sglang.survey_class(loader, sglang.small_model(name, tmp_path / name))
            assert entry | {"confirmed": True} == vars(loader_of(name))


def test_each_release_gets_the_names_that_it_loads(tmp_path):
    model = save_model(tmp_path / "model", "gemma")
    newer = calibrated(model, tmp_path / "newer")
    older = calibrated(model, tmp_path / "older", engine="vllm==0.24.1")
    assert codes(static(newer, engine="vllm==0.24.0")) == {"load-failure"}
    for result in (static(newer), static(older, engine="vllm==0.24.0")):
        assert result.ok
    assert codes(static(older, engine="vllm==0.25.0"), "doubt") == {"unmodelled-version"}


def test_a_class_without_scales_gets_no_output_and_is_measured_at_one(tmp_path):
    model = save_model(tmp_path / "model", "lfm2", layer_types=["conv", "full_attention"])
    with pytest.raises(UnsupportedError, match="no place for KV scales") as refusal:
        calibrated(model, tmp_path / "out")
    assert "kvcalib verify" in refusal.value.fix and not (tmp_path / "out").exists()
    result = verified(model)
    assert result.ok and "unit-scale-safe" in codes(result, "info")
    assert "takes no KV scales" in finding(result, "scales-ignored").message


@pytest.mark.parametrize("name", ["module", "projection", "child", "fused", "cache"])
def test_every_tools_name_was_tried_on_a_class_that_was_not_read(tmp_path, name):
    base, scales = save_model(tmp_path / "model", "olmo"), ck.sound_scales("llama", name)
    result = static(ck.make_checkpoint(tmp_path / "out", scales=scales, base=base))
    assert result.verdict == "NOT MEASURED" and result.engines["vllm"].has_scales


def test_a_name_that_the_survey_did_not_try_is_a_guess(tmp_path):
    scales = ck.sound_scales("gpt_oss") | {"model.layers.0.self_attn.cache.k_scale": [0.5]}
    result = static(ck.make_checkpoint(tmp_path / "out", "gpt_oss", scales=scales))
    assert result.engines["vllm"].loads
    assert "under these names" in finding(result, "unmodelled-architecture").message


@pytest.mark.parametrize("cache", surveys.nearest_release(None).caches)
def test_every_cache_gets_a_static_verdict(sound, cache):
    result = static(sound, "--kv-cache-dtype", cache)
    assert json.dumps(result.to_json()) and result.engines["vllm"].serve_command.endswith(cache)
    if cache.endswith("per_token_head"):
        assert result.ok and "needs no calibration" in finding(result, "other-cache").message
    if cache in ("fp8_inc", "nvfp4", "fp8_ds_mla"):
        assert codes(result) == {"backend-unsupported"}


def test_an_unknown_class_may_bring_the_backend_that_the_selector_lacks(tmp_path):
    def refusal():
        return finding(static(folder, "--kv-cache-dtype", "nvfp4"), "backend-unsupported").message

    folder = ck.make_checkpoint(tmp_path / "out", "llama")
    assert "unless" not in refusal()
    edit_json(
        folder / "config.json", lambda config: config.update(architectures=["NewForCausalLM"])
    )
    assert "unless its class" in refusal()


def test_the_transformers_backend_is_judged_by_its_own_table(tmp_path):
    folder, line = ck.make_checkpoint(tmp_path / "out", "deepseek_v3"), ("--kv-cache-dtype", "fp8")
    assert codes(static(folder, *line), "warning") == {"scales-ignored"}
    result = static(folder, *line, "--model-impl", "transformers")
    assert result.ok and not codes(result, "warning")
    assert result.engines["vllm"].layers[0].k_scale != (1.0,)


@pytest.mark.parametrize(
    ("family", "skipped"), [("gemma2", (0,)), ("llama", ()), ("mistral", None)]
)
def test_sliding_window_skips_the_layers_that_have_one(tmp_path, family, skipped):
    line = ("--kv-cache-dtype-skip-layers", "sliding_window")
    result = static(ck.make_checkpoint(tmp_path / "out", family), *line)
    engine = result.engines["vllm"]
    assert not result.doubts and engine.serve_command.endswith(" ".join(line))
    assert codes(result) == ({"cache-unquantised"} if skipped is None else set())
    assert engine.skip_layers == (skipped or ())


def test_dtype_decides_whether_a_backend_and_a_model_work(tmp_path):
    llama, gemma = (ck.make_checkpoint(tmp_path / name, name) for name in ("llama", "gemma2"))
    assert codes(static(llama, "--dtype", "half")) == {"backend-unsupported"}
    assert static(llama, "--dtype", "half", "--attention-backend", "TRITON_ATTN").ok
    assert static(llama, "--dtype", "float32").engines["vllm"].backend == "TRITON_ATTN"
    assert codes(static(gemma, "--dtype", "float16")) == {"load-failure"}
