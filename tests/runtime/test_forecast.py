"""The time to expect, on a clock that the tests move."""

import re

import pytest

import kvcalib
from kvcalib import progress
from kvcalib.calibration import observe
from kvcalib.calibration.edits import find
from kvcalib.checkpoint.contents import open_checkpoint
from kvcalib.errors import ActivationError
from kvcalib.evaluation.simulator.cache import QuantisedCache
from kvcalib.progress import Forecast, Note, Pace
from kvcalib.runtime import forward
from kvcalib.runtime.compute import choose_compute
from kvcalib.runtime.job import Job
from testkit.models.tiny import save_model
from tests.support.runs import write_rows

QUICK = {"device": "cpu", "max_length": 32, "context": 32, "max_kl": 100}


class Clock:
    """Also the progress callback. `said` has each estimate's time and its figure."""

    def __init__(self):
        self.now, self.said, self.events = 0.0, [], []

    def __call__(self, event):
        self.events.append(event)
        if isinstance(event, Note) and (found := re.search(r"take about (\S+) (\w+)", event.text)):
            unit = {"s": 1, "min": 60, "hours": 3600}[found[2]]
            self.said.append((self.now, float(found[1]) * unit))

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


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    """Deep enough to spare a layer for a rehearsal."""
    folder = tmp_path_factory.mktemp("deep")
    model = save_model(folder / "model", num_hidden_layers=8, max_position_embeddings=128)
    return model, write_rows(folder / "rows.jsonl", [32] * 4)


def run(forecast, clock, seconds, kinds=None, stage="Verifying", head=0, on_gpu=False):
    """`seconds` and `kinds` have an entry for each layer."""
    pace = forecast.begin(stage, kinds or [1] * len(seconds), head, on_gpu)
    for layer in pace.samples if forecast.is_rehearsing else range(len(seconds)):
        with forecast.timing(pace, layer):
            clock.now += seconds[layer]


def test_a_steady_job_is_priced_once_and_not_by_its_warming_up(clock):
    run(Forecast(clock), clock, [20] + [2] * 30)
    assert clock.said == [(22, 80)]


@pytest.mark.parametrize(
    ("seconds", "kinds"),
    [([1] * 3 + [9] * 58, [10] * 3 + [11] * 58), (([1] * 5 + [30]) * 10, ([1] * 5 + [4]) * 10)],
    ids=["experts after dense layers", "windows"],
)
def test_the_first_figure_waits_for_each_kind_of_layer(clock, seconds, kinds):
    run(Forecast(clock), clock, seconds, kinds)
    [(when, figure)] = clock.said
    assert figure == pytest.approx(clock.now, rel=0.02) and when < clock.now / 4


def test_a_figure_that_is_well_off_is_corrected(clock):
    run(Forecast(clock), clock, [5] * 10 + [30] * 20)
    assert 1 < len(clock.said) < 8 and clock.now < 1.3 * clock.said[-1][1]


def test_logits_count_by_their_arithmetic(clock):
    run(Forecast(clock), clock, [2] * 10, head=30)
    assert clock.said == [(4, 80)]


def test_a_short_job_says_nothing(clock):
    run(Forecast(clock), clock, [1] * 12)
    assert not clock.said


def test_a_rehearsal_on_a_gpu_leaves_out_the_loading_of_kernels(clock):
    forecast = Forecast(clock)
    with forecast.rehearsal():
        run(forecast, clock, [10] + [2] * 15, on_gpu=True)
    run(forecast, clock, [1] * 16, stage="Calibrating", on_gpu=True)
    run(forecast, clock, [2] * 16, on_gpu=True)
    assert clock.said == [(14, 60)] and clock.now == 60


def test_no_figure_leaves_out_a_pass_that_was_too_shallow_to_rehearse(clock):
    forecast = Forecast(clock)
    with forecast.rehearsal():
        run(forecast, clock, [10] * 4)
    run(forecast, clock, [10] * 4, stage="Calibrating")
    run(forecast, clock, [10] * 4)
    assert clock.said == [(60, 80)]


@pytest.mark.parametrize("depth", range(1, 100, 7))
def test_a_rehearsal_takes_at_most_an_eighth_of_the_layers(depth):
    for tries in (1, 2):
        assert len(Pace([1 + n % 5 for n in range(depth)], tries=tries).samples) <= depth / 8


@pytest.mark.slow
@pytest.mark.parametrize("job", ["calibrate", "fit", "reference", "compare"])
def test_the_first_figure_holds_whatever_each_stage_costs(
    job, deep, tmp_path, clock, monkeypatch, quick_fit
):
    (model, data), output = deep, tmp_path / "out"
    for owner, name, seconds in (
        (find, "_edit_layer", 70),
        (observe, "search_mantissas", 40),
        (QuantisedCache, "attend", 30),
        (forward.LayerStep, "advance", 1),
    ):
        monkeypatch.setattr(owner, name, clock.slowing(getattr(owner, name), seconds))
    flags = QUICK | {"data": data, "progress": clock}
    if job == "reference":
        kvcalib.verify(model, reference=model, kv_cache_dtype="fp8", **flags)
    elif job == "compare":
        kvcalib.compare(model, **flags)
    else:
        kvcalib.calibrate(model, output, samples=2, fit=job == "fit", **flags)
    when, figure = clock.said[0]
    assert figure == pytest.approx(clock.now, rel=0.15) and when < clock.now / 3


@pytest.mark.slow
def test_a_rehearsal_shows_nothing_and_changes_nothing(deep, tmp_path, clock):
    model, data = deep
    flags = QUICK | {"data": data, "reference": model, "kv_cache_dtype": "fp8"}
    heard, unheard = kvcalib.verify(model, progress=clock, **flags), kvcalib.verify(model, **flags)
    assert heard.quality and heard.quality == unheard.quality
    begun = [event.stage for event in clock.events if getattr(event, "done", None) == 0]
    assert begun == ["Running the reference", "Verifying"]


@pytest.fixture
def opened(tiny_llama):
    checkpoint = open_checkpoint(tiny_llama)
    return lambda **more: Job.open(checkpoint, choose_compute(checkpoint, "cpu", "float32"), **more)


def test_only_a_job_that_reports_rehearses_and_a_fault_does_not_end_it(opened, clock):
    calls = []

    def work(name):
        calls.append(name)
        raise ActivationError("K holds nan.", "")

    opened().rehearse(work, "silent")
    opened(progress=clock).rehearse(work, "heard")
    assert calls == ["heard"]


def test_attention_is_priced_by_the_square_of_a_row_s_length(opened):
    short, long = (sum(opened().runner.multiply_adds([n])[0]) for n in (1 << 16, 1 << 17))
    assert long / short == pytest.approx(4, rel=0.02)
