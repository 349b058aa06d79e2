"""What differs between the modelled releases of vLLM."""

import shlex

import pytest

import kvcalib
from kvcalib.checkpoint.contents import open_checkpoint
from kvcalib.engines.vllm import surveys
from kvcalib.errors import OptionError
from kvcalib.evaluation.process.corrected import as_observed
from kvcalib.evaluation.process.state import EngineState, LayerState
from kvcalib.evaluation.process.vllm import VLLM
from kvcalib.evaluation.simulator.cache import QuantisedCache
from testkit.engines.vllm_cases import loaded_scales
from testkit.models import checkpoints as ck
from testkit.models.tiny import edit_json, save_model
from tests.oracles.vllm import vllm_load
from tests.support.runs import calibrated, codes, finding, verified

VERSIONS = [surveys.read_release(file).version for file in surveys.releases()]
RECIPE = "--kv-cache-dtype nvfp4_swa_fp8"


def static(folder, line=None, **options):
    return kvcalib.verify(folder, static=True, engine_args=line and shlex.split(line), **options)


def scales_of(prediction):
    return {s.layer: {f"{x}_scale": list(s.of(x)) for x in "kvq"} for s in prediction.layers}


@pytest.fixture
def make(tmp_path):
    def made(family="llama", form="ct", **config):
        folder = ck.make_checkpoint(tmp_path / str(len(list(tmp_path.iterdir()))), family, form)
        edit_json(folder / "config.json", lambda document: document.update(config))
        return folder

    return made


@pytest.fixture(scope="module")
def windowed(tmp_path_factory):
    """Layer 0 has a window, and layer 1 has none."""
    root = tmp_path_factory.mktemp("windowed")
    kinds = ["sliding_attention", "full_attention"]
    config = {"head_dim": 128, "layer_types": kinds, "sliding_window": 32}
    return calibrated(save_model(root / "model", "gemma3_text", **config), root / "out")


def test_the_newest_release_is_the_default(make):
    assert static(make()).engines["vllm"].version == "0.36.0"


@pytest.mark.parametrize("version", ["0.36.0", "0.36.2", "0.35.0", "0.24.0"])
def test_a_modelled_release_leaves_no_doubt(make, version):
    result = static(make(), engine=f"vllm=={version}")
    assert result.verdict == "NOT MEASURED" and result.engines["vllm"].version == version


def test_a_later_release_is_predicted_as_the_newest_with_a_doubt(make):
    result = static(make(), engine="vllm==0.37.0")
    assert "that of 0.36.0" in finding(result, "unmodelled-version").message


@pytest.mark.slow
@pytest.mark.parametrize("version", VERSIONS[:-1])
def test_the_loader_of_each_older_release_does_as_predicted(make, version):
    folders = [make(), make(form="modelopt"), make(form="none"), make("gemma2")]
    for folder, report in zip(folders, vllm_load(folders, "fp8", older=version), strict=True):
        ours = static(folder, "--kv-cache-dtype fp8", engine=f"vllm=={version}").engines["vllm"]
        assert (report["version"], report["loaded"]) == (version, ours.loads), report["error"]
        assert loaded_scales(report) == scales_of(ours)


@pytest.mark.parametrize(
    ("version", "config", "line", "serves"),
    [
        *(("0.36.0", {"head_dim": size}, "", True) for size in (64, 96, 128, 192, 256)),
        ("0.36.0", {"head_dim": 80}, "", False),
        ("0.36.0", {"head_dim": 80}, "--attention-backend TRITON_ATTN", True),
        ("0.36.0", {"attn_logit_softcapping": 50.0}, "", False),
        ("0.36.0", {}, """--attention-config '{"flash_attn_version": 3}'""", False),
        ("0.36.0", {}, "--attention-config.flash_attn_version 4", True),
        ("0.35.0", {}, "", False),
    ],
    ids=str,
)
def test_float16_needs_flash_attention_4(make, version, config, line, serves):
    folder = make(**{"dtype": "float16", "head_dim": 128} | config)
    result = static(folder, f"--kv-cache-dtype fp8 {line}", engine=f"vllm=={version}")
    assert codes(result) == (set() if serves else {"backend-unsupported"})
    if not line:
        own = static(folder, engine=f"vllm=={version}")
        assert own.ok and ("--dtype bfloat16" in own.engines["vllm"].serve_command) != serves


def test_batch_invariance_keeps_flash_attention_3(make, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    result = static(make(dtype="float16", head_dim=128), "--kv-cache-dtype fp8")
    assert "only bfloat16" in finding(result, "backend-unsupported").message


@pytest.mark.parametrize(("version", "clips"), [("0.36.0", False), ("0.35.0", True)])
def test_int4_is_simulated_with_the_releases_own_range(make, version, clips):
    result = static(make(), "--kv-cache-dtype int4_per_token_head", engine=f"vllm=={version}")
    assert QuantisedCache.of(result.engines["vllm"], "prefill").format_in(0).spans_zero != clips


def test_a_recipe_keeps_fp8_in_the_layers_with_a_window(windowed):
    result = static(windowed, RECIPE, gpu="b200")
    ours = result.engines["vllm"]
    assert not codes(result) and codes(result, "doubt") == {"unmodelled-gpu"}
    assert [ours.cache_of(layer) for layer in (0, 1)] == ["fp8_e4m3", "nvfp4"]
    fp8, nvfp4 = (
        static(windowed, f"--kv-cache-dtype {cache}", gpu="b200").engines["vllm"].capacity.layers
        for cache in ("fp8", "nvfp4")
    )
    assert ours.capacity.layers == (fp8[0], nvfp4[1])
    assert ours.serve_command.endswith(RECIPE)


def test_a_run_does_not_take_a_recipes_layers_for_skipped_ones(windowed):
    ours = static(windowed, RECIPE, gpu="b200").engines["vllm"]
    layers = tuple(LayerState(s, "FLASHINFER", ours.cache_of(s.layer)) for s in ours.layers)
    seen = EngineState("0.36.0", "NVIDIA B200", False, "bfloat16", 512, layers, ())
    observed = as_observed(VLLM, ours, seen, open_checkpoint(windowed))
    assert (observed.cache_name, observed.fp8_layers) == ("nvfp4_swa_fp8", (0,))
    assert observed.layers == ours.layers and not observed.findings


def test_a_recipe_fails_where_vllm_stops(windowed):
    assert codes(static(windowed, RECIPE, gpu="mi300x")) == {"backend-unsupported"}
    skipping = static(windowed, f"{RECIPE} --kv-cache-dtype-skip-layers sliding_window", gpu="b200")
    assert "cannot be skipped" in finding(skipping, "load-failure").message
    with pytest.raises(OptionError, match="has no --kv-cache-dtype"):
        static(windowed, kv_cache_dtype="nvfp4_swa_fp8", engine="vllm==0.35.0")


@pytest.mark.parametrize(("family", "cache"), [("llama", "nvfp4"), ("mistral", "fp8_e4m3")])
def test_a_recipe_is_one_cache_where_the_layers_are_alike(make, family, cache):
    ours = static(make(family, head_dim=128), RECIPE, gpu="b200").engines["vllm"]
    assert (ours.loads, ours.kv_cache_dtype, ours.fp8_layers) == (True, cache, ())


@pytest.mark.slow
def test_the_loader_gives_each_layer_the_cache_that_a_recipe_is_predicted_to(windowed):
    (report,) = vllm_load([windowed], "nvfp4_swa_fp8")
    assert [layer["kv_cache_dtype"] for layer in report["layers"].values()] == ["fp8", "nvfp4"]
    assert loaded_scales(report) == scales_of(static(windowed, RECIPE, gpu="b200").engines["vllm"])


@pytest.mark.slow
def test_a_recipe_is_measured_with_each_layers_own_rounding(windowed):
    fp8, mixed, nvfp4 = (
        verified(windowed, kv_cache_dtype=cache, gpu="b200").quality
        for cache in ("fp8", "nvfp4_swa_fp8", "nvfp4")
    )
    errors = [[layer.attention_error for layer in each.layers] for each in (fp8, mixed, nvfp4)]
    assert errors[1] == pytest.approx([errors[0][0], errors[2][1]], rel=0.05)
    assert errors[2][0] > 2 * errors[0][0]


@pytest.mark.slow
def test_compare_tells_a_recipe_from_its_main_cache(windowed):
    caches = ["nvfp4_swa_fp8", "nvfp4"]
    mixed, plain = kvcalib.compare(windowed, cache=caches, gpu="b200", context=64).candidates
    assert [mixed.cache, plain.cache] == caches and mixed.kl < plain.kl
