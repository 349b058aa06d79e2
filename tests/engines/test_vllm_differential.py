"""The prediction against vLLM's real loader. KVCALIB_DIFFERENTIAL=all runs every case."""

import math
import os
import random
from collections import defaultdict

import pytest

from kvcalib.checkpoint.contents import open_checkpoint
from kvcalib.engines import judge
from kvcalib.engines.prediction import Launch
from kvcalib.report.findings import passes
from tests.engines.vllm_cases import MULTIMODAL, all_cases, build
from tests.oracles.vllm import builds_multimodal, loaded_scales, loader_command, vllm_load
from tests.support.checkpoints import FAMILIES


def chosen_cases():
    cases = all_cases()
    if os.environ.get("KVCALIB_DIFFERENTIAL") == "all":
        return cases
    # Each launch costs a start of the loader, so the seeded part keeps to three.
    chance = random.Random(0)
    sizes = {("fp8", 1): 50, ("auto", 1): 15, ("fp8", 2): 8}
    text = [case for case in cases if case.family not in MULTIMODAL]
    pools = {launch: [c for c in text if (c.flag, c.tp) == launch] for launch in sizes}
    return [case for launch, size in sizes.items() for case in chance.sample(pools[launch], size)]


CASES = chosen_cases()


@pytest.fixture(scope="module")
def outcomes(request, tmp_path_factory):
    """`case: (folder, sound scales, the loader's report)`, for the cases that were selected."""
    loader_command()
    root = tmp_path_factory.mktemp("differential")
    items = (item for item in request.session.items if item.module is request.module)
    cases = list(dict.fromkeys(item.callspec.params["case"] for item in items))
    if any(case.family in MULTIMODAL for case in cases) and not builds_multimodal():
        cases = [case for case in cases if case.family not in MULTIMODAL]
    launches, found = defaultdict(list), {}
    for case in cases:
        launches[case.flag, case.tp].append(case)
    for (flag, tp), batch in launches.items():
        folders = [root / str(case) for case in batch]
        sound = [build(case, folder) for case, folder in zip(batch, folders, strict=True)]
        reports = vllm_load(folders, flag, tp)
        found |= zip(batch, zip(folders, sound, reports, strict=True), strict=True)
    return found


@pytest.mark.parametrize("case", CASES, ids=str)
def test_prediction_equals_the_loader_and_wrong_scales_never_pass(case, outcomes):
    if case not in outcomes:
        pytest.skip("vLLM needs torchvision to build multimodal models")
    folder, sound, report = outcomes[case]
    launch = Launch(kv_cache_dtype=case.flag, tp=case.tp)
    judgement = judge(open_checkpoint(folder), ["vllm"], launch)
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
    predicted = {
        used.layer: {f"{kind}_scale": list(used.of(kind)) for kind in "kvq"}
        for used in prediction.layers
    }
    assert repr(predicted) == repr(real)  # exact, and NaN equals NaN
    if not (cache.startswith("fp8") and holds(case, real, sound)):
        # An engine that takes no scales from anyone is a warning, for the measured check to judge.
        assert not passes(judgement.findings, strict=prediction.intake == "ignored")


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
