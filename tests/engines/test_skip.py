"""Launches that leave some layers' caches in 16 bits."""

import json
import subprocess
from pathlib import Path

import pytest

from kvcalib.checkpoint.contents import open_checkpoint
from kvcalib.engines import static_check
from kvcalib.engines.launch import Launch, can_skip, skipping
from kvcalib.errors import OptionError
from kvcalib.findings import passes
from testkit.engines.vllm_cases import Case, build, loaded_scales
from testkit.models import checkpoints as ck
from testkit.models.tiny import save_model
from tests.oracles.vllm import loader_command

# The faults of `Case` lie in the last layer, which is 1.
HARMLESS = ("none", "no-k", "no-v", "no-kv", "k=nan", "kv=zero", "kv=one", "alias-unequal")
FATAL = ("long", "q-on-projection")
CASES = [Case(form=form, fault=f) for form in ("ct", "fp8", "modelopt") for f in HARMLESS + FATAL]
# The loader's own script, with layer 1 skipped.
SKIPPING_LOADER = """if True:
    import functools, load
    def install_platform(install=load.install_platform):
        install()
        from vllm.engine import arg_utils
        skip = {"kv_cache_dtype_skip_layers": ["1"]}
        arg_utils.EngineArgs = functools.partial(arg_utils.EngineArgs, **skip)
    load.install_platform = install_platform
    load.main()
"""


def verdict(folder, *layers, engine="vllm", **flags):
    judgement = static_check(open_checkpoint(folder), [engine], Launch(skip_layers=layers, **flags))
    return judgement.predictions[engine], judgement.findings


def misread(findings):
    return {f.layer for f in findings if (f.code, f.severity) == ("cache-misread", "error")}


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Heads of a size that FLASHINFER takes."""
    return save_model(tmp_path_factory.mktemp("wide"), head_dim=64)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_skipped_layers_scales_matter_only_if_they_stop_the_load(tmp_path, case):
    build(case, tmp_path / "model")
    prediction, findings = verdict(tmp_path / "model", 1)
    assert passes(findings, strict=True) == prediction.loads == (case.fault in HARMLESS)
    assert [scales.layer for scales in prediction.layers] == ([0] if prediction.loads else [])
    assert prediction.serve_command.endswith(" --kv-cache-dtype-skip-layers 1")
    assert passes(verdict(tmp_path / "model", 0)[1], strict=True) == (case.fault == "none")


@pytest.mark.slow
def test_prediction_equals_the_real_loader(tmp_path):
    python, script = loader_command()
    folders = [tmp_path / str(case) for case in CASES]
    for case, folder in zip(CASES, folders, strict=True):
        build(case, folder)
    line = [python, "-c", SKIPPING_LOADER, "--kv-cache-dtype", "fp8", *folders]
    run = subprocess.run(line, cwd=Path(script).parent, capture_output=True, text=True, check=True)
    for case, folder, text in zip(CASES, folders, run.stdout.splitlines(), strict=True):
        report, (prediction, _) = json.loads(text), verdict(folder, 1, kv_cache_dtype="fp8")
        assert prediction.loads == report["loaded"], (case, report["error"])
        if prediction.loads:
            assert [layer["kv_cache_dtype"] for layer in report["layers"].values()] == [
                "fp8",
                "auto",
            ]
            real = loaded_scales(report)
            assert real[0]["k_scale"] == list(prediction.layers[0].k_scale)
            if case.fault == "none":  # the premise of `cache-misread`
                assert (real[1]["k_scale"] != [1.0]) == (case.form == "ct")


@pytest.mark.parametrize("form", ["ct", "fp8", "modelopt"])
def test_flashinfer_misreads_a_skipped_layer_that_keeps_its_scales(tmp_path, wide, form):
    folder = ck.make_checkpoint(tmp_path / "model", form=form, base=wide)
    assert misread(verdict(folder, 1, backend="FLASHINFER")[1]) == ({1} if form == "ct" else set())
    assert can_skip(verdict(folder, backend="FLASHINFER")[0]) == (form != "ct")
    for backend in (None, "TRITON_ATTN"):
        prediction, findings = verdict(folder, 1, backend=backend)
        assert can_skip(prediction) and not findings


def test_flashinfer_is_as_wrong_where_vllm_selects_it(tmp_path, wide):
    folder = ck.make_checkpoint(tmp_path / "model", form="ct-schemeless", base=wide)
    prediction, findings = verdict(folder, 0, kv_cache_dtype="fp8_e5m2")
    assert (prediction.backend, misread(findings)) == ("FLASHINFER", {0})
    assert not can_skip(prediction)
    with pytest.raises(OptionError, match="FLASHINFER"):
        skipping(prediction, open_checkpoint(folder).decoder, [1])


def test_flashinfer_reads_a_skipped_layer_without_scales_rightly(tmp_path, wide):
    scales = {name: value for name, value in ck.sound_scales().items() if ".0." in name}
    folder = ck.make_checkpoint(tmp_path / "model", scales=scales, base=wide)
    assert [f.code for f in verdict(folder, 1, backend="FLASHINFER")[1]] == ["unmodelled-setting"]


def test_layers_that_share_a_cache_are_skipped_together(tmp_path):
    folder = ck.make_checkpoint(tmp_path / "model", "gemma3n")
    prediction, _ = verdict(folder, 2)
    assert prediction.skip_layers == (0, 2)
    assert skipping(verdict(folder)[0], open_checkpoint(folder).decoder, [0]) == prediction
    with pytest.raises(OptionError, match="no fp8 cache"):
        verdict(folder, 0, 1)


def test_a_search_adds_to_the_layers_already_skipped(tmp_path):
    base = save_model(tmp_path / "base", num_hidden_layers=3)
    folder = ck.make_checkpoint(tmp_path / "model", base=base)
    more = skipping(verdict(folder, 2)[0], open_checkpoint(folder).decoder, [0])
    assert more == verdict(folder, 0, 2)[0]


@pytest.mark.parametrize(("engine", "layer"), [("vllm", 7), ("sglang", 0), ("trtllm", 0)])
def test_what_cannot_be_skipped_is_refused(tmp_path, engine, layer):
    with pytest.raises(OptionError):
        verdict(ck.make_checkpoint(tmp_path / "model"), layer, engine=engine)
