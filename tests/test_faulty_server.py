"""The benchmarks' faulty server, whose verdicts and true KLs the docs' rates rest on."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from kvcalib.evaluation.server import replies
from testkit.engines.faulty_model import Model
from testkit.engines.faulty_server import live_check, live_check_fails, scales_of, true_kl
from testkit.engines.server_faults import MAKERS, SOUND
from testkit.models.tiny import save_model
from tests.support.runs import SHORT, WAIVED, calibrated, codes, finding, write_rows

pytestmark = pytest.mark.slow

LENGTH = SHORT["max_length"]
ROWS = np.random.default_rng(0).integers(0, 256, (3, LENGTH)).tolist()


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faulty")
    checkpoint = calibrated(save_model(folder / "model", initializer_range=0.09), folder / "out")
    return checkpoint, Model(checkpoint), scales_of(checkpoint)


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize("kind", [kind for kind in MAKERS if "late" not in kind])
def test_a_fault_grows_with_its_strength_and_is_served_as_it_is_measured(served, kind, seed):
    (_, model, scales), make = served, MAKERS[kind]
    weak, strong = (make(model.shape(LENGTH), strength, seed) for strength in (0.1, 1))
    sound_kl, weak_kl, strong_kl = (true_kl(model, scales, f, ROWS) for f in (SOUND, weak, strong))
    assert 0 < sound_kl < strong_kl and weak_kl < strong_kl

    prompts = [ROWS[0][:80], ROWS[1][:50]]
    answers = model.complete([{"prompt": p, "max_tokens": 8} for p in prompts], scales, strong)
    for prompt, reply in zip(prompts, answers, strict=True):
        (choice,) = reply["choices"]
        logits = model.logits([prompt + choice["token_ids"]], scales, strong)[0, len(prompt) - 1 :]
        forced = logits.log_softmax(-1)[torch.arange(8), choice["token_ids"]]
        assert choice["logprobs"]["token_logprobs"] == pytest.approx(forced.tolist(), abs=0.03)


def test_a_late_fault_in_one_row_is_recited_as_it_is_decoded(served):
    checkpoint, model, scales = served
    fault = replace(MAKERS["late"](model.shape(LENGTH), 1, 0), after=5, row=1)
    asked = [{"prompt": row[:20], "max_tokens": 12, "temperature": 1, "seed": 0} for row in ROWS]

    def answer(model, fault):
        return replies.read_completion(model.complete(asked, scales, fault)[1])

    decoded = answer(model, fault)
    reciting = Model(checkpoint, scripts=[decoded.token_ids])
    assert answer(reciting, fault).logprobs == pytest.approx(decoded.logprobs, abs=0.03)
    sound = answer(reciting, replace(fault, row=0)).logprobs
    differs = np.abs(np.subtract(sound, answer(reciting, fault).logprobs)) > 1e-4
    assert differs.tolist() == [False] * 5 + [True] * 7


@pytest.fixture(scope="module")
def long_served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("long")
    source = save_model(folder / "model", initializer_range=0.09, max_position_embeddings=3000)
    checkpoint = calibrated(source, folder / "out")
    scripts = np.random.default_rng(1).integers(0, 256, (8, 1024)).tolist()
    return checkpoint, Model(checkpoint, scripts=scripts)


@pytest.fixture
def live_alone(monkeypatch):
    monkeypatch.setattr("kvcalib.evaluation.simulator.score", lambda given, launches: launches)
    monkeypatch.setattr("kvcalib.evaluation.server.ask._CUTS_A_BAND", 32)
    monkeypatch.setattr("kvcalib.evaluation.server.ask._CHEAP_TOKENS", 512)
    monkeypatch.setattr("kvcalib.evaluation.server.ask._TOKENS_A_BAND", 0)
    return WAIVED | {"context": 1100, "samples": 4, "dtype": "float32"}


def test_a_fault_after_900_tokens_in_one_row_fails_and_is_named(long_served, live_alone):
    checkpoint, model = long_served
    late = replace(MAKERS["late"](model.shape(1024), 0.5, 0), after=900, row=2)
    result = live_check(checkpoint, model, late, **live_alone)
    failed = [gap for gap in result.server if not gap.gap <= gap.limit]
    assert codes(result) == {"server-mismatch"}
    assert all(gap.prompts.startswith("long generation") for gap in failed)
    assert any(" of 4 at " in gap.prompts for gap in failed)


def test_a_sound_server_passes_4_times_1024_sampled_tokens(long_served, live_alone):
    checkpoint, _ = long_served
    result = live_check(checkpoint, Model(checkpoint), **live_alone)
    assert result.ok and "1,024 generated in a row" in finding(result, "server-sound").message
    assert {gap.tokens for gap in result.server if gap.prompts == "long generations"} == {4096}


def test_a_fault_in_a_far_band_fails(long_served, live_alone):
    checkpoint, model = long_served
    result = live_check(checkpoint, model, replace(SOUND, sees_last=400), **live_alone)
    failed = {gap.prompts for gap in result.server if not gap.gap <= gap.limit}
    assert "later tokens at 512-1,091" in failed and any("first tokens" in part for part in failed)
    assert not any(part.endswith(("0-127", "128-255")) for part in failed)


def test_a_sound_server_passes(served):
    assert not live_check_fails(*served[:2], **SHORT)


@pytest.mark.parametrize("kind", ["head", "band", "start dropped"])
def test_a_fault_of_over_twice_the_limit_fails(served, kind, tmp_path):
    checkpoint, model, scales = served
    faults = (MAKERS[kind](model.shape(LENGTH), n / 20, 1) for n in range(1, 41))
    mildest = next(fault for fault in faults if true_kl(model, scales, fault, ROWS) > 0.1)
    other_rows = write_rows(tmp_path / "rows.jsonl", [LENGTH] * 4, seed=1)
    assert live_check_fails(checkpoint, model, mildest, data=other_rows, **SHORT)
