import shlex
from dataclasses import replace
from types import SimpleNamespace

import pytest

from kvcalib.checkpoint import edit, filenames
from kvcalib.checkpoint.contents import open_checkpoint
from kvcalib.engines import static_check
from kvcalib.engines.launch import Launch
from kvcalib.engines.layout import place_scales
from kvcalib.errors import OptionError, UnsupportedError
from kvcalib.scales import LayerScales
from testkit.engines.sglang_cases import MODELS, Case, build, mutations, scale
from tests.support.fixtures import FIXTURES

SOUND = tuple(LayerScales(i, (scale("k", i),), (scale("v", i),)) for i in (0, 1))
UNSCALED = (LayerScales(0), LayerScales(1))
NEVER = ("qwen3_moe", "glm4_moe", "gpt_oss", "llama4", "llama4_mm")


@pytest.fixture
def make(tmp_path):
    return lambda case: open_checkpoint(build(case, tmp_path / "a model"))


def verdict(checkpoint, launch=None, engine="sglang"):
    judgement = static_check(checkpoint, [engine], launch or Launch())
    codes = {finding.code for finding in judgement.findings if finding.severity != "info"}
    return judgement.predictions["sglang"], codes - {"unmodelled-setting"}  # see test_guesses.py


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("base", {"uncalibrated"}),
        ("llmc-fp8-weights", {"uncalibrated"}),
        ("llmc-kv-head", {"scheme-ignored", "scale-dropped"}),
        ("llmc-kv-tensor", set()),
        ("llmc-qkv-head", {"load-failure"}),
        ("llmc-w4a16-weights", {"uncalibrated"}),
        ("modelopt-fp8-kv", set()),
        ("modelopt-kv-only", {"load-failure"}),
    ],
)
def test_peers_checkpoints(name, expected):
    assert verdict(open_checkpoint(FIXTURES / f"checkpoints/{name}"))[1] == expected


@pytest.mark.parametrize(
    ("model", "names", "layers", "expected"),
    [
        ("llama", "module", SOUND, set()),
        ("llama", "projection", SOUND, set()),
        ("llama", "fused", UNSCALED, {"scale-dropped"}),
        ("llama", "child", UNSCALED, {"scale-dropped"}),
        ("llama", "single", tuple(replace(s, v_scale=s.k_scale) for s in SOUND), set()),
        ("qwen2", "module", UNSCALED, {"scale-dropped"}),
        ("qwen2", "module+child", SOUND, set()),
        ("gemma2", "projection", (), {"load-failure"}),
        ("gemma3", "module+q", (), {"load-failure"}),
        ("gpt2", "child", SOUND, set()),
    ],
)
def test_each_architecture_takes_its_own_names(make, model, names, layers, expected):
    prediction, codes = verdict(make(Case(model, names=names)))
    assert (prediction.layers, codes) == (layers, expected)


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        (Case(fault="no-v"), {"missing-scale"}),
        (Case(fault="no-k"), {"load-failure", "missing-scale"}),
        (Case(fault="per-head"), {"load-failure"}),
        (Case(tp=3), {"load-failure"}),
        (Case(format="ct-no-strategy"), {"scheme-ignored", "scale-dropped"}),
        (Case(format="modelopt-0.31"), {"scheme-ignored", "scale-dropped"}),
        (Case(format="fp8", fault="16-bit-weights"), {"weights-mismatch"}),
        (Case(format="quark"), set()),
        (Case(format="quark", dtype="auto"), {"cache-unquantised"}),
        (
            Case(format="quark", dtype="auto", backend="triton"),
            {"cache-unquantised", "cache-misread"},
        ),
        (Case("olmo2", names="child", dtype="auto"), {"cache-unquantised"}),
        (Case("qwen3_moe"), {"scales-ignored"}),
        (Case("gemma2", "awq", "none"), {"scales-ruled-out"}),
        (Case(backend="torch_native"), {"scales-ignored"}),
        (Case(backend="fa4"), {"backend-unsupported"}),
        (Case(backend="flashmla"), {"backend-unsupported"}),
        (Case("gpt_oss", backend="flashinfer"), {"backend-unsupported"}),
        (Case("deepseek_v3", names="projection"), {"scales-ignored"}),
        (Case("deepseek_v3", names="projection", backend="flashmla"), {"cache-misread"}),
        (Case("deepseek_v3", names="projection", backend="triton"), {"cache-misread"}),
        (Case("qwen3", side="sound"), set()),
        (Case("qwen3"), {"scale-file-missing"}),
        (Case(format="gptq", names="none"), {"scale-file-missing"}),
        (Case("qwen3", side="sound", dtype="auto"), {"scale-file-unread"}),
        (Case("qwen3", side="model-type"), {"scale-file-invalid"}),
        (Case("qwen3", side="zero"), {"invalid-scale"}),
        (Case("qwen3", side="one"), {"placeholder-scales"}),
        (Case("qwen3", side="small"), {"scale-file-too-small"}),
    ],
    ids=lambda value: str(sorted(value) if isinstance(value, set) else value),
)
def test_verdicts(make, case, expected):
    assert verdict(make(case), case.launch)[1] == expected


@pytest.mark.parametrize(
    ("case", "flags", "backend", "fp8_query"),
    [
        (Case(), "", "fa3", (True, True)),
        (Case(format="fp8-static"), "--kv-cache-dtype fp8_e4m3", "fa3", (True, True)),
        (Case(dtype="fp8", tp=2), "--kv-cache-dtype fp8_e4m3 --tp-size 2", "fa3", (True, True)),
        (Case(dtype="fp8_e5m2"), "--kv-cache-dtype fp8_e5m2", "triton", (True, True)),
        (Case(dtype="bf16"), "--kv-cache-dtype bf16", "fa3", (False, False)),
        (
            Case(backend="FLASHINFER"),
            "--attention-backend flashinfer",
            "flashinfer",
            (False, False),
        ),
        (Case(backend="trtllm_mha"), "--attention-backend trtllm_mha", "trtllm_mha", (True, False)),
        (Case("gemma4"), "", "triton", (True, True)),
    ],
    ids=lambda value: str(sorted(value) if isinstance(value, set) else value),
)
def test_launch(make, case, flags, backend, fp8_query):
    checkpoint = make(case)
    prediction, _ = verdict(checkpoint, case.launch)
    words = ["sglang", "serve", "--model-path", checkpoint.name, *flags.split()]
    assert shlex.split(prediction.serve_command) == words
    assert prediction.backend == backend
    assert (prediction.fp8_query_in_prefill, prediction.fp8_query_in_decode) == fp8_query


@pytest.mark.parametrize("model", MODELS)
def test_every_architecture_gets_a_layout(make, model):
    checkpoint = make(Case(model, "plain", "none"))
    scales = [LayerScales(i, (0.5,), (0.25,), (0.125,)) for i in checkpoint.decoder.attention]
    prediction, codes = verdict(place_scales(checkpoint, scales, ["sglang"])[0])
    ignored = model in NEVER or checkpoint.decoder.is_mla
    assert codes == ({"scales-ignored"} if ignored else set())
    assert {used.k_scale for used in prediction.layers} == {(1.0,) if ignored else (0.5,)}


def test_scale_files_hold_the_larger_scale_for_each_fitting_size(make):
    scales = [LayerScales(0, (0.5,), (0.25,)), LayerScales(1, (0.125,), (0.75,))]
    placed, _ = place_scales(make(Case(format="awq", names="none")), scales, ["sglang"])
    written = {tp for tp, file in filenames.SGLANG_SCALES.items() if file in placed.documents}
    assert written == {1, 2, 4}  # four query heads
    prediction, codes = verdict(placed, Launch(tp=2))
    assert (codes, prediction.scale_route) == (set(), "side-file")
    assert prediction.layers == (LayerScales(0, (0.5,), (0.5,)), LayerScales(1, (0.75,), (0.75,)))
    path = f"{placed.name}/{filenames.SGLANG_SCALES[2]}"
    assert shlex.split(prediction.serve_command)[-2:] == ["--quantization-param-path", path]


def test_per_head_scales_are_refused(make):
    scales = [LayerScales(layer, (0.5, 0.25), (0.5, 0.25)) for layer in (0, 1)]
    with pytest.raises(UnsupportedError, match="one scale per tensor"):
        place_scales(make(Case(format="plain", names="none")), scales, ["sglang"])


def test_a_hub_model_has_its_scale_file_downloaded(make):
    checkpoint = make(Case("qwen3", side="sound"))
    files = SimpleNamespace(name="org/model", revision="abc")
    on_hub = replace(checkpoint, name="org/model", files=files)
    command = verdict(on_hub)[0].serve_command
    assert '"$(hf download org/model kv_cache_scales.tp1.json --revision abc --quiet ' in command


def test_what_is_not_modelled_says_so(make):
    checkpoint = make(Case())
    assert verdict(checkpoint)[0].basis == "run"
    prediction, codes = verdict(checkpoint, engine="sglang==0.5.0")
    assert (codes, prediction.basis) == ({"unmodelled-version"}, "source")
    config = checkpoint.config | {"architectures": ["NovelForCausalLM"]}
    prediction, codes = verdict(edit.with_documents(checkpoint, {filenames.CONFIG: config}))
    assert (codes, prediction.basis) == ({"unmodelled-architecture"}, "source")
    assert prediction.layers == UNSCALED


@pytest.mark.parametrize("launch", [Launch(kv_cache_dtype="int8"), Launch(backend="FLASH_ATTN")])
def test_unknown_flags(make, launch):
    with pytest.raises(OptionError):
        verdict(make(Case()), launch)


@pytest.mark.parametrize(
    "case",
    [
        *(Case(format=f) for f in ("ct-w8a8", "fp8", "modelopt-side", "nvfp4", "mixed", "quark")),
        Case(format="gptq", names="none", side="sound"),
    ],
    ids=lambda value: str(sorted(value) if isinstance(value, set) else value),
)
def test_a_malformed_config_never_passes_at_scale_one(make, case):
    for broken in mutations(make(case)):
        prediction, codes = verdict(broken)
        assert codes or (prediction.loads and prediction.layers != UNSCALED)


@pytest.mark.parametrize(
    ("form", "severity"), [("mixed", "info"), ("modelopt-side-declares", "error")]
)
def test_a_kv_key_in_the_side_file_alone_counts_only_for_mixed_precision(tmp_path, form, severity):
    checkpoint = open_checkpoint(build(Case(format=form), tmp_path / "model"))
    findings = static_check(checkpoint, ["sglang"], Launch()).findings
    assert [f.severity for f in findings if f.code == "config-conflict"] == [severity]
    assert all(f.severity == "info" for f in findings) == (severity == "info")


@pytest.mark.parametrize(
    ("engine", "flags", "is_nan"),
    [
        ("sglang", {}, False),
        ("sglang==1.1.0", {}, False),
        ("sglang==0.5.9", {}, True),
        ("sglang", {"kv_cache_dtype": "fp8_e5m2"}, True),
        ("sglang", {"gpu": "mi300x"}, True),
    ],
)
def test_only_the_pinned_torch_s_cast_to_e4m3_is_known_to_clamp(make, engine, flags, is_nan):
    assert verdict(make(Case()), Launch(**flags), engine)[0].overflow_is_nan == is_nan
