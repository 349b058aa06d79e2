"""The SGLang model against SGLang's own loader, launched with the command that kvcalib prints.

KVCALIB_SGLANG_PYTHON names the interpreter that tests/oracles/sglang/setup.sh builds. A seeded
part runs by default, and everything with KVCALIB_DIFFERENTIAL=all.
"""

import os
import random
from dataclasses import dataclass, replace
from itertools import product

import pytest

from kvcalib import apply
from kvcalib.checkpoint.contents import open_checkpoint
from kvcalib.engines import static_check
from kvcalib.engines.launch import Launch
from kvcalib.engines.sglang.release import SGLANG_1_0
from testkit.engines import config_edits
from testkit.engines import sglang_cases as cases
from testkit.engines.sglang_cases import FORMATS, MODELS, NAMES, SIDE_FAULTS, Case
from testkit.models import checkpoints as ck
from tests.oracles.sglang import interpreter
from tests.support.fixtures import FIXTURES

PYTHON = os.environ.get("KVCALIB_SGLANG_PYTHON")
FLAGS = (None, "auto", "fp8", "fp8_e5m2", "bfloat16")
FAULTS = (*cases.VALUE_FAULTS, *cases.FILE_FAULTS)
COMMON = ("llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3")

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not PYTHON, reason="KVCALIB_SGLANG_PYTHON is not set"),
]


@dataclass(frozen=True)
class Edited(Case):
    """`edit` is a key of `config_edits.EDITS`."""

    edit: str = ""

    def __str__(self):
        return f"{super().__str__()},{self.edit}"


@dataclass(frozen=True)
class Written:
    """What `apply` writes for a whole tiny model of one of `ck.FAMILIES`."""

    family: str

    def __str__(self):
        return f"written,{self.family}"


class Saved(Written):
    """The model as transformers saves it, without keys that the published configs have."""

    def __str__(self):
        return f"saved,{self.family}"


# These run by default too: they are configs that kvcalib writes, and refusals of each kind.
PINNED = (
    *map(Written, ("mixtral", "qwen3_moe", "llama4_mm", "gemma4")),
    Edited("gemma4", edit="dequantize"),
    Edited(edit="actorder-group"),
    Edited(edit="unknown-key"),
    Edited(edit="nothing-ignored"),
    Edited("gpt2", names="child", edit="scale_attn_by_inverse_layer_idx"),
)


def every_case():
    yield from (Edited(edit=edit) for edit in (*config_edits.SCHEMES, *config_edits.TARGETS))
    edits = ("placeholder", "dequantize", *config_edits.ACTIVATIONS)
    yield from (Edited(model, names="none", edit=edit) for model, edit in product(MODELS, edits))
    yield from (Edited("gpt2", names="child", edit=key) for key in config_edits.GPT2_KEYS)
    yield from map(Written, ("llama", "gpt_oss"))
    yield from map(Saved, ("gemma2", "qwen3_next"))
    yield from (Case(*axes) for axes in product(MODELS, ("ct", "plain"), NAMES))
    yield from (Case(m, f, "child", dtype="auto") for m, f in product(MODELS, ("ct", "ct-nested")))
    yield from (Case(model, names="module+child", tp=2) for model in MODELS)
    yield from (Case(format=f, dtype=flag) for f, flag in product(FORMATS, (None, "auto")))
    yield from (Case(model, names="child", fault="draft") for model in ("qwen3_next", "qwen3_5"))
    for model, names in (("llama", "module"), ("qwen2", "child"), ("qwen3_next", "module")):
        yield from (Case(model, "ct", names, fault) for fault in FAULTS)
    for side, tp in product((None, *SIDE_FAULTS), (1, 2, 4)):
        yield Case("qwen3", side=side, tp=tp)
    for model, weights in product((*COMMON, "phi3", "glm4"), ("plain", "awq", "gptq")):
        if model != "phi3" or weights == "plain":
            yield Case(model, weights, "none", side="sound")
    yield from (Case("qwen3", side="sound", dtype=flag) for flag in FLAGS)
    yield from (
        Case(model, "ct-nested") for model in MODELS if "vision_config" in MODELS[model].config
    )
    yield from (Case(format=f, names="none", tp=tp) for f in ("awq", "gptq") for tp in (2, 4))
    yield from (Case(tp=tp) for tp in (3, 4, 8))
    pick = random.Random(0).choice
    for _ in range(200):
        names = f"{pick(list(NAMES)[1:7])}+{pick(['none', 'none', *NAMES])}"
        fault = pick([None] * len(FAULTS) + list(FAULTS))
        case = Case(pick(COMMON), pick(list(FORMATS)), names, fault)
        yield replace(case, side=pick([None, "sound"]), dtype=pick(FLAGS), tp=pick([1, 1, 2, 4]))


def chosen_cases():
    # The default MLA backend disregards the scales that the loader, and so the oracle, holds.
    every = (
        replace(case, backend="triton") if str(case).startswith("deepseek") else case
        for case in every_case()
    )
    unique = [case for case in dict.fromkeys(every) if case not in PINNED]
    peers = [path.name for path in sorted(FIXTURES.glob("checkpoints/*/"))]
    if os.environ.get("KVCALIB_DIFFERENTIAL") == "all":
        return [*PINNED, *unique, *peers]
    return [*PINNED, *random.Random(0).sample(unique, 40), *peers]


CASES = chosen_cases()


def build(case, folder):
    if isinstance(case, str):
        return FIXTURES / "checkpoints" / case
    if isinstance(case, Saved):
        return ck.base_model(case.family)
    if isinstance(case, Written):
        source = ck.make_checkpoint(folder.with_suffix(".source"), case.family)
        return apply(source, ck.base_model(case.family), folder, engine="sglang").output
    cases.build(case, folder)
    if isinstance(case, Edited):
        config_edits.edit_config(folder, case.edit)
    return folder


@pytest.fixture(scope="module")
def outcomes(request, tmp_path_factory):
    """For each case: the checkpoint, kvcalib's judgement, and the real loader's answer."""
    root = tmp_path_factory.mktemp("sglang")
    items = (item for item in request.session.items if item.module is request.module)
    selected = [item.callspec.params["case"] for item in items if hasattr(item, "callspec")]
    judged, jobs = [], []
    for number, case in enumerate(selected):
        checkpoint = open_checkpoint(build(case, root / str(number)))
        judgement = static_check(checkpoint, ["sglang"], getattr(case, "launch", Launch()))
        judged.append((checkpoint, judgement))
        jobs.append(judgement.predictions["sglang"].command.argv()[2:])
    answers = interpreter.sglang_load(jobs)
    return {case: (*pair, real) for case, pair, real in zip(selected, judged, answers, strict=True)}


def by_head(ranks, layer, kind, heads):
    """Each KV head's scale. Of several ranks that hold one head, the smallest."""
    values = [rank[str(layer)][kind] for rank in ranks]
    slots = [value for value in values for _ in range(heads)]
    return [min(slots[head * len(ranks) : (head + 1) * len(ranks)]) for head in range(heads)]


def test_every_modelled_architecture_has_cases():
    assert {model.architecture for model in MODELS.values()} == SGLANG_1_0.tested_architectures


@pytest.mark.parametrize("case", CASES, ids=str)
def test_prediction_equals_the_real_loader(outcomes, case):
    checkpoint, judgement, real = outcomes[case]
    predicted, heads = judgement.predictions["sglang"], checkpoint.decoder.num_kv_heads
    assert predicted.loads == real["loads"], real["error"] or predicted.findings
    if not real["loads"]:
        # A refusal counts only if it is SGLang's own, and no accident of running without a GPU.
        assert not any(word in real["error"] for word in ("CUDA", "No module", "_Anything"))
        assert any(finding.severity == "error" for finding in judgement.findings)
        return
    assert predicted.kv_cache_dtype == real["kv_cache_dtype"]
    assert [used.layer for used in predicted.layers] == sorted(map(int, real["scales"][0]))
    lost = False
    for used, (index, kind) in product(predicted.layers, enumerate("kv")):
        actual = by_head(real["scales"], used.layer, index, heads)
        assert list(used.of(kind)) * (heads // len(used.of(kind))) == pytest.approx(actual)
        lost |= 1.0 in actual  # no sound scale of any case is 1.0
    if lost or not real["kv_cache_dtype"].startswith("fp8"):
        assert any(finding.severity != "info" for finding in judgement.findings)
