"""`--gpu`: the backend, the treatment of Q, per-head scales, and ROCm's encoding."""

import json
import random
import subprocess
from itertools import product
from pathlib import Path

import pytest
import torch

import kvcalib
from kvcalib.cache_format import CacheDtype
from kvcalib.engines.startup import LoadFailure
from kvcalib.engines.vllm.backends import Choice, Needs
from kvcalib.engines.vllm.surveys import nearest_release
from kvcalib.errors import OptionError, UnsupportedError
from kvcalib.options import GPUS
from tests.engines.test_guesses import configured, make, predicted  # noqa: F401
from tests.oracles.vllm import loader_command
from tests.support.runs import calibrated, codes, verified

FEATURES = ("per_head", "sinks", "images", "window", "float32")


def questions(release, gpu):
    """Every usual one, and seeded others with sizes that the table was not made from."""
    chance, takes = random.Random(0), release.selectors[gpu].takes
    sizes = {"full": (64, 128, 256), "mla": (576,), "sparse": (576,)}
    for kind, cache, feature in product(sizes, release.caches, (None, *FEATURES)):
        for size in sizes[kind]:
            yield None, kind, size, cache, [feature] * bool(feature), None
    if gpu == "h100":
        for size, version in product((32, 64, 80, 96, 128, 192, 256), (2, 3, 4)):
            yield None, "full", size, "fp8", [], version
    backends = [*takes["full"], "TRITON_MLA"]
    for _ in range(2000):
        size = chance.choice((16, 20, 32, 33, 50, 64, 80, 96, 128, 192, 256, 384, 512))
        cache = chance.choice(("fp8", "fp8_e4m3", "fp8_e5m2", "bfloat16", "int8_per_token_head"))
        features = chance.sample(FEATURES, chance.randrange(4))
        yield chance.choice([None, chance.choice(backends)]), "full", size, cache, features, None


@pytest.mark.slow
@pytest.mark.parametrize("gpu", GPUS)
def test_the_backend_is_the_one_that_vllms_selector_picks(gpu, monkeypatch):
    release, keys = nearest_release(None), ("backend", "kind", "head_size", "kv_cache_dtype")
    asked = list(questions(release, gpu))
    jobs = (dict(zip((*keys, "features", "flash_version"), each, strict=True)) for each in asked)
    run = subprocess.run(
        [loader_command()[0], "-m", "survey.selector", gpu],
        input="\n".join(map(json.dumps, jobs)),
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        check=False,
    )
    assert run.returncode == 0, run.stderr[-3000:]
    monkeypatch.setattr(Choice, "_building_fault", lambda *_: None)  # that comes after the choice

    def ours(backend, kind, size, flag, features, version):
        cache = CacheDtype.FP8_E4M3 if flag == "fp8" else CacheDtype(flag)
        needs = Needs(kind, size, frozenset(features), cache, flash_version=version, flag=flag)
        choice = Choice(gpu, release.selectors[gpu], needs, None, release.flash_attention_4)
        try:
            return choice.select(backend).name
        except LoadFailure:
            return None

    answers = zip(asked, map(json.loads, run.stdout.splitlines()), strict=True)
    wrong = [(*each, ours(*each), real) for each, real in answers if ours(*each) != real]
    assert not wrong, "\n".join(map(str, wrong[:20]))


@pytest.mark.parametrize(
    ("family", "config", "gpu", "backend", "query"),
    [
        ("llama", {}, "h100", "FLASH_ATTN", (True, True)),
        ("llama", {}, "a100", "FLASHINFER", (False, False)),
        ("llama", {}, "l40s", "FLASHINFER", (False, False)),
        ("llama", {}, "b200", "FLASHINFER", (True, True)),
        ("llama", {}, "mi300x", "ROCM_ATTN", (False, False)),
        ("llama", {"head_dim": 96}, "a100", "none", (False, False)),
        ("llama", {"alibi": True}, "h100", "TRITON_ATTN", (True, True)),
        ("gemma3_mm", {"head_dim": 256}, "h100", "TRITON_FLASH_ATTN", (True, True)),
        ("gemma3_mm", {}, "h100", "TRITON_ATTN", (True, True)),
        ("deepseek_v3", {}, "b200", "FLASHINFER_MLA", (False, True)),
        ("deepseek_v3", {"index_topk": 2048}, "h100", "FLASHMLA_SPARSE", (False, False)),
    ],
    ids=str,
)
def test_the_gpu_decides_the_backend_and_q(make, family, config, gpu, backend, query):  # noqa: F811
    checkpoint = configured(make(family), **{"head_dim": 128} | config)
    prediction = predicted(checkpoint, "vllm", gpu=gpu)
    assert (prediction.gpu, prediction.backend) == (gpu, backend)
    assert (prediction.fp8_query_in_prefill, prediction.fp8_query_in_decode) == query
    assert (prediction.kv_cache_dtype == "fp8_ds_mla") == ("index_topk" in config)
    assert gpu == "h100" or not prediction.loads or prediction.guesses


def test_alibi_stops_the_backend_that_vllm_would_pick(make):  # noqa: F811
    prediction = predicted(configured(make("llama"), alibi=True), "vllm", kv_cache_dtype="fp8")
    assert not prediction.loads and "--backend TRITON_ATTN" in prediction.findings[0].fix


def test_per_head_scales_are_refused_for_a_gpu_that_takes_none(tiny_llama, tmp_path):
    with pytest.raises(UnsupportedError, match="per-head"):
        calibrated(tiny_llama, tmp_path / "out", granularity="head", gpu="L40S")


def test_a_gpu_is_named_in_any_case(sound):
    assert kvcalib.verify(sound, static=True, gpu="H200").engines["vllm"].gpu == "h100"
    with pytest.raises(OptionError, match="gpu is 'v100'"):
        kvcalib.verify(sound, static=True, gpu="v100")


def test_rocms_encoding_at_twice_the_scale_rounds_as_e4m3():
    x = torch.randn(100_000, generator=torch.Generator().manual_seed(0)).mul(3).exp().clamp(max=448)
    assert torch.equal(
        (x / 2).to(torch.float8_e4m3fnuz).float() * 2, x.to(torch.float8_e4m3fn).float()
    )


def test_scales_that_a_release_does_not_double_for_rocm_clip(tiny_llama, tmp_path):
    tight = calibrated(tiny_llama, tmp_path / "out", headroom=1.2)
    stored = kvcalib.verify(tight, static=True).engines["vllm"].layers
    doubled = verified(tight, gpu="mi300x")
    assert not codes(doubled)
    assert doubled.engines["vllm"].layers == tuple(s.times(2) for s in stored)
    halved = verified(tight, gpu="mi300x", engine="vllm==0.24.0")
    assert "range-halved" in codes(halved, "warning") and "clipping" in codes(halved)
