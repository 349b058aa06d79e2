"""The benchmarks' faulty server, whose verdicts and true KLs the docs' rates rest on."""

import numpy as np
import pytest
import torch

from testkit.engines.faulty_model import Model
from testkit.engines.faulty_server import live_check_fails, scales_of, true_kl
from testkit.engines.server_faults import MAKERS, SOUND
from testkit.models.tiny import save_model
from tests.support.runs import SHORT, calibrated, write_rows

LENGTH = SHORT["max_length"]
ROWS = np.random.default_rng(0).integers(0, 256, (3, LENGTH)).tolist()


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faulty")
    checkpoint = calibrated(save_model(folder / "model", initializer_range=0.09), folder / "out")
    return checkpoint, Model(checkpoint), scales_of(checkpoint)


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_a_fault_grows_with_its_strength_and_is_served_as_it_is_measured(served, make, seed):
    _, model, scales = served
    weak, strong = (make(model.shape(LENGTH), strength, seed) for strength in (0.1, 1))
    sound_kl, weak_kl, strong_kl = (true_kl(model, scales, f, ROWS) for f in (SOUND, weak, strong))
    assert 0 < sound_kl < strong_kl and weak_kl < strong_kl

    prompts = [ROWS[0][:80], ROWS[1][:50]]
    replies = model.complete([{"prompt": p, "max_tokens": 8} for p in prompts], scales, strong)
    for prompt, reply in zip(prompts, replies, strict=True):
        (choice,) = reply["choices"]
        logits = model.logits([prompt + choice["token_ids"]], scales, strong)[0, len(prompt) - 1 :]
        forced = logits.log_softmax(-1)[torch.arange(8), choice["token_ids"]]
        assert choice["logprobs"]["token_logprobs"] == pytest.approx(forced.tolist(), abs=0.03)


def test_a_sound_server_passes(served):
    assert not live_check_fails(*served[:2], **SHORT)


@pytest.mark.parametrize("kind", ["head", "band", "start dropped"])
def test_a_fault_of_over_twice_the_limit_fails(served, kind, tmp_path):
    checkpoint, model, scales = served
    faults = (MAKERS[kind](model.shape(LENGTH), n / 20, 1) for n in range(1, 41))
    mildest = next(fault for fault in faults if true_kl(model, scales, fault, ROWS) > 0.1)
    other_rows = write_rows(tmp_path / "rows.jsonl", [LENGTH] * 4, seed=1)
    assert live_check_fails(checkpoint, model, mildest, data=other_rows, **SHORT)
