"""The prediction against vLLM's real loader. KVCALIB_DIFFERENTIAL=all runs every case."""

import math
import os
import random
from collections import defaultdict

import pytest

from kvcalib.checkpoint.contents import open_checkpoint
from kvcalib.engines import static_check
from kvcalib.engines.launch import Launch
from kvcalib.findings import passes
from testkit.engines.vllm_cases import MULTIMODAL, Case, all_cases, build, loaded_scales
from testkit.models.checkpoints import FAMILIES
from tests.oracles.vllm import builds_multimodal, loader_command, vllm_load
from tests.support.fixtures import FIXTURES

pytestmark = pytest.mark.slow

# One refusal of each kind, and the configs that kvcalib writes for experts and for Llama 4.
PINNED = (
    Case(fault="actorder-group"),
    Case("gpt2", name="child", fault="scale_attn_by_inverse_layer_idx"),
    Case("llama4", fault="empty-target"),
    Case("mixtral", fault="placeholder"),
    Case("llama4", "modelopt", flag="auto"),
    Case("llama", "modelopt", "projection", "affine"),
)


def chosen_cases():
    cases = all_cases()
    if os.environ.get("KVCALIB_DIFFERENTIAL") == "all":
        return cases
    # Each launch costs a start of the loader on every rank, so the seeded part keeps to two.
    chance = random.Random(0)
    sizes = {("fp8", 1): 24, ("auto", 1): 8}
    text = [case for case in cases if case.family not in MULTIMODAL and case not in PINNED]
    pools = {launch: [c for c in text if (c.flag, c.tp) == launch] for launch in sizes}
    seeded = (case for launch, size in sizes.items() for case in chance.sample(pools[launch], size))
    return [*PINNED, *seeded]


CASES = chosen_cases()
PEERS = sorted(FIXTURES.glob("checkpoints/*/"))


@pytest.fixture(scope="module")
def outcomes(request, tmp_path_factory):
    """`case: (folder, sound scales, the loader's report)`, for the cases that were selected.

    A peer's checkpoint has the report alone.
    """
    loader_command()
    root = tmp_path_factory.mktemp("differential")
    items = (item for item in request.session.items if item.module is request.module)
    cases = list(dict.fromkeys(item.callspec.params["case"] for item in items))
    peers, cases = [c for c in cases if c in PEERS], [c for c in cases if c not in PEERS]
    if any(case.family in MULTIMODAL for case in cases) and not builds_multimodal():
        cases = [case for case in cases if case.family not in MULTIMODAL]
    launches, found = defaultdict(list, {("auto", 1): []} if peers else {}), {}
    for case in cases:
        launches[case.flag, case.tp].append(case)
    for (flag, tp), batch in launches.items():
        folders = [root / str(case) for case in batch]
        sound = [build(case, folder) for case, folder in zip(batch, folders, strict=True)]
        extra = peers if (flag, tp) == ("auto", 1) else []
        reports = vllm_load([*folders, *extra], flag, tp)
        found |= zip(batch, zip(folders, sound, reports, strict=False), strict=True)
        found |= zip(extra, reports[len(batch) :], strict=True)
    return found


@pytest.mark.parametrize("case", PEERS, ids=lambda folder: folder.name)
def test_prediction_equals_the_loader_on_the_peers_checkpoints(case, outcomes):
    report = outcomes[case]
    prediction = static_check(open_checkpoint(case), ["vllm"], Launch(None, "auto")).predictions[
        "vllm"
    ]
    assert prediction.loads == report["loaded"]
    assert loaded_scales(report) == predicted_scales(prediction)
    if prediction.loads:
        assert prediction.kv_cache_dtype.is_fp8 == report["kv_cache_dtype"].startswith("fp8")


@pytest.mark.parametrize("case", CASES, ids=str)
def test_prediction_equals_the_loader_and_wrong_scales_never_pass(case, outcomes):
    if case not in outcomes:
        pytest.skip("vLLM needs torchvision to build multimodal models")
    folder, sound, report = outcomes[case]
    launch = Launch(kv_cache_dtype=case.flag, tp=case.tp)
    judgement = static_check(open_checkpoint(folder), ["vllm"], launch)
    prediction = judgement.predictions["vllm"]
    assert prediction.loads == report["loaded"], (report["error"], prediction.findings)
    if not report["loaded"]:
        assert not passes(judgement.findings)
        return
    model_dtype = "float16" if case.fault == "float16" else "bfloat16"
    (spelled,) = {layer["kv_cache_dtype"] for layer in report["layers"].values()}
    cache = {"auto": model_dtype, "fp8": "fp8_e4m3"}.get(spelled, spelled)
    assert prediction.kv_cache_dtype == cache
    real = loaded_scales(report, FAMILIES[case.family].kv_heads if case.form == "ct-head" else None)
    assert repr(predicted_scales(prediction)) == repr(real)  # exact, and NaN equals NaN
    if not (cache.startswith("fp8") and holds(case, real, sound)):
        # An engine that takes no scales from anyone is a warning, for the measured check to judge.
        assert not passes(judgement.findings, strict=prediction.scale_route == "ignored")


def predicted_scales(prediction):
    return {
        used.layer: {f"{kind}_scale": list(used.of(kind)) for kind in "kvq"}
        for used in prediction.layers
    }


def holds(case, real, sound):
    """Whether the loader has the K and V scales that the checkpoint's author meant."""
    if case.fault.endswith("tiny") or case.fault in ("one", "one-kv"):
        return True  # the author's own values: only measuring can fault them
    module = FAMILIES[case.family].module
    for layer, scales in real.items():
        for name in ("k_scale", "v_scale"):
            meant = sound[f"{module.format(layer)}.{'k_scale' if case.name == 'legacy' else name}"]
            pairs = zip(scales[name], meant, strict=True)
            if not all(math.isclose(a, b, rel_tol=2**-8) for a, b in pairs):
                return False
    return True
