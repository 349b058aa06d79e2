import pytest

from kvcalib.checkpoint import edit, filenames
from kvcalib.checkpoint.contents import open_checkpoint
from kvcalib.engines import judge
from kvcalib.engines.engine import Launch
from kvcalib.engines.layout import place_scales
from kvcalib.errors import OptionError
from kvcalib.scales import LayerScales
from tests.oracles.sglang.cases import AUTO_FP8, FORMATS, W8A8, Case, build, mutations
from tests.support.fixtures import FIXTURES

IGNORED = {"scales-ignored"}


@pytest.fixture
def make(tmp_path):
    return lambda case: open_checkpoint(build(case, tmp_path / "a model"))


def verdict(checkpoint, launch=None, engine="trtllm"):
    judgement = judge(checkpoint, [engine], launch or Launch())
    codes = {finding.code for finding in judgement.findings if finding.severity != "info"}
    return judgement.predictions["trtllm"], codes


def with_block(checkpoint, block):
    config = checkpoint.config | {"quantization_config": block}
    return edit.with_documents(checkpoint, {filenames.CONFIG: config})


@pytest.mark.parametrize(
    ("name", "expected", "flagged"),
    [
        ("base", IGNORED, True),
        ("llmc-fp8-weights", IGNORED, True),
        ("llmc-kv-head", {"load-failure"}, False),
        ("llmc-kv-tensor", {"load-failure"}, False),
        ("llmc-qkv-head", {"load-failure"}, False),
        ("llmc-w4a16-weights", {"load-failure"}, True),
        ("modelopt-fp8-kv", IGNORED, False),
        ("modelopt-kv-only", IGNORED | {"load-uncertain"}, False),
    ],
)
def test_peers_checkpoints(name, expected, flagged):
    prediction, codes = verdict(open_checkpoint(FIXTURES / f"checkpoints/{name}"))
    assert codes == expected
    assert prediction.loads == ("load-failure" not in expected)
    assert prediction.serve_command.endswith("--kv_cache_dtype fp8") == flagged


@pytest.mark.parametrize("names", ["module", "projection", "fused", "single"])
def test_no_name_reaches_an_fp8_cache(make, names):
    prediction, codes = verdict(make(Case(format="modelopt", names=names)))
    assert prediction.layers == (LayerScales(0), LayerScales(1))
    assert (codes, prediction.scale_route, prediction.basis) == (IGNORED, "ignored", "source")


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        (Case(format="ct-w8a8"), IGNORED),
        (Case(format="modelopt-side"), IGNORED),
        (Case(format="modelopt-0.31", dtype="auto"), IGNORED),
        (Case(format="nvfp4-side", dtype="auto"), IGNORED),
        (Case(format="modelopt", names="projection", fault="no-k"), IGNORED),
        (Case(format="modelopt", names="projection", fault="no-v"), {"load-failure"}),
        (Case(format="modelopt", names="projection", fault="per-head"), {"load-failure"}),
        (Case(format="modelopt", tp=3), {"load-failure"}),
        (Case(format="quark"), {"load-failure"}),
        (Case(format="awq"), {"load-failure"}),
        (Case(format="fp8"), IGNORED | {"load-uncertain"}),
        (Case(format="modelopt-side-undeclared", dtype="auto"), {"cache-unquantised"}),
        (Case("gpt2", "plain", "none"), IGNORED | {"unmodelled-architecture"}),
    ],
    ids=lambda value: str(sorted(value) if isinstance(value, set) else value),
)
def test_verdicts(make, case, expected):
    assert verdict(make(case), case.launch)[1] == expected


def test_block_fp8_needs_the_flag_whatever_it_declares(make):
    block = AUTO_FP8 | {"weight_block_size": [128, 128], "kv_cache_quant_algo": "FP8"}
    checkpoint = with_block(make(Case(format="fp8")), block)
    prediction, codes = verdict(checkpoint, Launch(tp=2))
    assert codes == IGNORED
    command = f"trtllm-serve '{checkpoint.name}' --kv_cache_dtype fp8 --tp_size 2"
    assert prediction.serve_command == command


@pytest.mark.parametrize("inline", [W8A8, FORMATS["nvfp4"][0]])
def test_a_side_file_hides_the_weights_format(make, inline):
    assert "weights-mismatch" in verdict(with_block(make(Case(format="ct-and-side")), inline))[1]


def test_undeployable_cache_and_pinned_version(make):
    block = FORMATS["modelopt-inline"][0] | {"kv_cache_deployment_supported": False}
    checkpoint = with_block(make(Case(format="modelopt-inline")), block)
    expected = IGNORED | {"undeployable-cache", "unmodelled-version"}
    assert verdict(checkpoint, engine="trtllm==1.2.1")[1] == expected


def test_only_a_kv_only_config_gets_the_side_file(make):
    scales = [LayerScales(layer, (0.5,), (0.25,)) for layer in (0, 1)]
    plain = make(Case(format="plain", names="none"))
    placed, _ = place_scales(plain, scales, ["sglang", "trtllm"])
    assert placed.side_config["quantization"] == {"quant_algo": None, "kv_cache_quant_algo": "FP8"}
    assert verdict(placed)[1] == IGNORED | {"load-uncertain"}
    assert judge(placed, ["sglang"], Launch()).predictions["sglang"].layers == tuple(scales)
    assert place_scales(with_block(plain, W8A8), scales, ["trtllm"])[0].side_config is None


@pytest.mark.parametrize("launch", [Launch(kv_cache_dtype="fp8_e5m2"), Launch(backend="fa3")])
def test_unknown_flags(make, launch):
    with pytest.raises(OptionError):
        verdict(make(Case()), launch)


@pytest.mark.parametrize("weights", ["ct-w8a8", "fp8", "modelopt", "modelopt-inline"])
def test_a_malformed_config_gets_a_verdict(make, weights):
    for broken in mutations(make(Case(format=weights))):
        prediction, codes = verdict(broken)
        assert ("scales-ignored" if prediction.loads else "load-failure") in codes
