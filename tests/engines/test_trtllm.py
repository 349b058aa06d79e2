import pytest

import kvcalib
from kvcalib.checkpoint import edit, filenames
from kvcalib.checkpoint.contents import open_checkpoint
from kvcalib.engines import static_check
from kvcalib.engines.launch import Launch
from kvcalib.engines.layout import place_scales
from kvcalib.errors import OptionError, UnsupportedError
from kvcalib.scales import LayerScales
from testkit.engines.sglang_cases import AUTO_FP8, FORMATS, W8A8, Case, build, mutations
from testkit.models import checkpoints as ck
from tests.support.fixtures import FIXTURES

IGNORED = {"scales-ignored"}


@pytest.fixture
def make(tmp_path):
    return lambda case: open_checkpoint(build(case, tmp_path / "a model"))


def verdict(checkpoint, launch=None, engine="trtllm"):
    judgement = static_check(checkpoint, [engine], launch or Launch())
    codes = {finding.code for finding in judgement.findings if finding.severity != "info"}
    codes.remove("unmodelled-version")  # every launch has this doubt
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
        ("modelopt-kv-only", {"load-failure"}, False),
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
    expected = IGNORED | {"undeployable-cache"}
    assert verdict(checkpoint, engine="trtllm==1.2.1")[1] == expected


def test_scales_are_placed_only_beside_weights_that_it_loads(make):
    scales = [LayerScales(layer, (0.5,), (0.25,)) for layer in (0, 1)]
    plain = make(Case(format="plain", names="none"))
    with pytest.raises(UnsupportedError, match="TensorRT-LLM does not start") as refusal:
        place_scales(plain, scales, ["sglang", "trtllm"])
    assert "on the unquantised model" in refusal.value.fix and verdict(plain)[1] == IGNORED
    placed, _ = place_scales(with_block(plain, W8A8), scales, ["sglang", "trtllm"])
    assert placed.side_config is None and verdict(placed)[1] == IGNORED
    assert static_check(placed, ["sglang"], Launch()).predictions["sglang"].layers == tuple(scales)


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_nothing_is_written_for_plain_weights(tmp_path, family):
    source, plain = ck.make_checkpoint(tmp_path / "source", family), ck.base_model(family)
    with pytest.raises(UnsupportedError, match="for the cache alone"):
        kvcalib.apply(source, plain, tmp_path / "out", engine="trtllm")
    with pytest.raises(UnsupportedError, match="for the cache alone"):
        kvcalib.calibrate(plain, tmp_path / "out", engine=["vllm", "trtllm"])
    assert not (tmp_path / "out").exists()


_FP8 = W8A8["config_groups"]["group_0"] | {"targets": ["re:.*self_attn.*"]}
_INT4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 128}
_FP4 = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}
_NVFP4 = {"targets": ["re:.*mlp.*"], "weights": _FP4, "input_activations": _FP4}
_BLOCKS = {"type": "float", "num_bits": 8, "strategy": "block", "block_structure": [128, 128]}
_INLINE = FORMATS["modelopt-inline"][0]


def groups(*found):
    return W8A8 | {"config_groups": {f"group_{i}": group for i, group in enumerate(found)}}


def in_blocks(size):
    inputs = {"strategy": "group", "group_size": size}
    return groups(_FP8 | {"weights": _BLOCKS, "input_activations": inputs})


@pytest.mark.parametrize(
    ("block", "expected"),
    [
        (groups(_NVFP4), IGNORED),
        (in_blocks(128), IGNORED),
        (groups(_FP8, _NVFP4), IGNORED | {"load-uncertain"}),
        (groups(_FP8, {"targets": ["re:.*mlp.*"], "weights": _INT4}), {"load-failure"}),
        (groups(_FP8, {"targets": ["LlamaAttention"], "weights": None}), {"load-failure"}),
        (groups(_FP8 | {"targets": ["Linear"]}, _NVFP4), {"load-failure"}),
        (groups(_NVFP4 | {"weights": _FP4 | {"group_size": 32}}), {"load-failure"}),
        (in_blocks(64), {"load-failure"}),
        (_INLINE | {"quant_algo": None}, {"load-failure"}),
        (_INLINE | {"quant_algo": "FP6"}, {"load-failure"}),
        ({"quant_method": "nvfp4", "group_size": 32}, {"load-failure"}),
        ({"quant_method": "mxfp8", "weight_block_size": [128, 128]}, {"load-failure"}),
    ],
)
def test_every_group_and_name_must_be_one_that_it_parses(make, block, expected):
    assert verdict(with_block(make(Case()), block))[1] == expected


def test_a_side_file_without_a_quant_algo_stops_it(make):
    assert verdict(make(Case(format="ct-and-side")))[1] == {"load-failure"}


def test_no_finding_sends_its_users_to_the_live_check(make):
    findings = static_check(make(Case("gpt2", "fp8")), ["trtllm==1.2.1"], Launch()).findings
    assert {"unmodelled-version", "unmodelled-architecture", "load-uncertain"} <= {
        finding.code for finding in findings
    }
    assert not any("--server" in finding.fix for finding in findings)


@pytest.mark.parametrize("launch", [Launch(kv_cache_dtype="fp8_e5m2"), Launch(backend="fa3")])
def test_unknown_flags(make, launch):
    with pytest.raises(OptionError):
        verdict(make(Case()), launch)


@pytest.mark.parametrize("weights", ["ct-w8a8", "fp8", "modelopt", "modelopt-inline"])
def test_a_malformed_config_gets_a_verdict(make, weights):
    for broken in mutations(make(Case(format=weights))):
        prediction, codes = verdict(broken)
        assert ("scales-ignored" if prediction.loads else "load-failure") in codes
