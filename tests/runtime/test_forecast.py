"""The time to expect, on a clock that the tests move."""

import re
from itertools import chain

import pytest

import kvcalib
from kvcalib import progress
from kvcalib.calibration.edits import find
from kvcalib.checkpoint.contents import open_checkpoint
from kvcalib.progress import Forecast, Step
from kvcalib.runtime import forward, job
from kvcalib.runtime.compute import choose_compute
from testkit.models.tiny import save_model
from tests.support.runs import write_rows

_TIME = r"(?:under a minute|about (\d+) min)"


class Clock:
    """Also the progress callback. `said` has each estimate's time, stage, and two figures."""

    def __init__(self):
        self.now, self.said, self.started, self.ended = 0.0, [], {}, {}

    def __call__(self, event):
        if isinstance(event, Step):
            self.started.setdefault(event.stage, self.now)
            self.ended[event.stage] = self.now
        elif found := re.match(rf"(.*): {_TIME}\. The whole job: {_TIME}", event.text):
            self.said.append((self.now, found[1], *(60 * int(n or 1) for n in found.groups()[1:])))

    def slowing(self, function, seconds):
        def slow(*args, **kwargs):
            self.now += seconds
            return function(*args, **kwargs)

        return slow


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(progress, "monotonic", lambda: clock.now)
    return clock


def run(forecast, clock, layers, stage="Verifying"):
    """`layers` has the seconds of each layer's steps."""
    report, steps = forecast.timing(stage, len(layers[0])), list(chain(*layers))
    for done, seconds in enumerate([0, *steps]):
        clock.now += seconds
        report(Step(stage, done, len(steps)))


def test_a_stage_is_priced_once_after_its_first_layer_however_uneven_its_steps(clock):
    run(Forecast(clock), clock, [[50, 9, 1]] * 10)
    assert clock.said == [(60, "Verifying", 600, 600)]


@pytest.mark.parametrize(
    "layers",
    [
        [[5]] * 10 + [[30]] * 20,
        [[2, 2]] * 5 + [[40, 40]] + [[2, 2]] * 5 + [[40, 40]] * 2,
        [[1] * 8] * 10 + [[40] * 8],
        [[60]] + [[1]] * 30,
    ],
    ids=["slowing down", "unlike layers", "costly logits", "warming up"],
)
def test_a_figure_that_is_well_off_is_corrected(clock, layers):
    run(Forecast(clock), clock, layers)
    assert 1 < len(clock.said) < 8 and clock.said[-1][2] < 3 * clock.now
    replaced = [*(when for when, *_ in clock.said[1:]), clock.now]
    for (_, _, figure, _), when in zip(clock.said, replaced, strict=True):
        assert when < 1.5 * figure or when - figure <= max(map(max, layers))


def test_the_whole_job_counts_the_stages_before_and_after(clock):
    forecast = Forecast(clock)
    forecast.expect("Calibrating", 60)
    forecast.expect("Verifying", 300)
    run(forecast, clock, [[12]] * 10, "Calibrating")
    run(forecast, clock, [[60]] * 10)
    assert clock.said == [(12, "Calibrating", 120, 720), (180, "Verifying", 600, 720)]


def test_a_pass_that_ends_within_the_next_is_not_priced_again(clock):
    forecast = Forecast(clock)
    reference = forecast.timing("Running the reference", 2)
    for done in range(5):
        clock.now += 1
        reference(Step("Running the reference", done, 6))
    run(forecast, clock, [[100]] * 5)
    reference(Step("Running the reference", 5, 6))
    assert [stage for _, stage, *_ in clock.said] == ["Running the reference", "Verifying"]


def test_no_stage_of_a_fit_takes_half_as_long_again_as_it_first_said(
    tmp_path, clock, monkeypatch, quick_fit
):
    monkeypatch.setattr(find, "choose_factors", clock.slowing(find.choose_factors, 400))
    monkeypatch.setattr(find, "fit", clock.slowing(find.fit, 180))
    monkeypatch.setattr(forward.LayerStep, "advance", clock.slowing(forward.LayerStep.advance, 30))
    model = save_model(tmp_path / "model", max_position_embeddings=128)
    data = write_rows(tmp_path / "rows.jsonl", [64] * 6)
    options = {"fit": True, "data": data, "samples": 3, "device": "cpu", "progress": clock}
    kvcalib.calibrate(model, tmp_path / "out", **options)
    first = {stage: figure for _, stage, figure, _ in reversed(clock.said)}
    assert first.keys() == clock.started.keys() >= {"Editing Q and K", "Calibrating", "Verifying"}
    for stage in first.keys() - {"Running the reference"}:  # which ends with "Verifying"
        assert 0.4 < (clock.ended[stage] - clock.started[stage]) / first[stage] < 1.5, stage
    assert 0.6 < clock.now / clock.said[-1][3] < 1.5


def test_attention_is_priced_by_the_square_of_a_row_s_length(tiny_llama, monkeypatch):
    priced = []
    monkeypatch.setattr(job, "multiply_rate", lambda compute: 1e9)
    monkeypatch.setattr(Forecast, "expect", lambda self, stage, seconds: priced.append(seconds))
    checkpoint = open_checkpoint(tiny_llama)
    opened = job.Job.open(checkpoint, choose_compute(checkpoint, "cpu", "float32"))
    for length in (1 << 16, 1 << 17):
        opened.expect("Verifying", [range(length)])
    assert priced[1] / priced[0] == pytest.approx(4, rel=0.02)
