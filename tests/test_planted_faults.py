"""A small part of the fault benchmark, on a tiny model."""

import pytest

from kvcalib.evaluation.figures import MOST_EXCESS
from testkit.faults import SCALE_FAULTS, Subject, plant, run_sound, summary
from testkit.models.tiny import save_model

pytestmark = pytest.mark.slow

KINDS = ("layer", "band", "start corrupted", "late in one row", *SCALE_FAULTS)


@pytest.fixture(scope="module")
def subject(tmp_path_factory):
    folder = tmp_path_factory.mktemp("planted")
    model = save_model(folder / "model", initializer_range=0.09, max_position_embeddings=256)
    settings = {"rows": 2, "max_kl": 0.02, "allow": ("nonsense-model",)}  # its weights are random
    return Subject.prepare(str(model), folder, "float32", **settings)


@pytest.fixture(scope="module")
def planted_rows(subject):
    return [row for kind in KINDS for row in plant(subject, kind, strength=1.0, seed=2)]


@pytest.fixture(scope="module")
def sound_rows(subject):
    return [row for seed in (0, 1) for row in run_sound(subject, seed)]


def test_every_harmful_fault_fails(subject, planted_rows):
    failed, harmful = summary(planted_rows, subject.max_kl)["harmful"]
    assert failed == harmful >= 6, planted_rows


def test_no_sound_run_fails(subject, sound_rows):
    assert summary(sound_rows, subject.max_kl)["sound"] == [0, 2], sound_rows


def test_the_recorded_excess_is_what_the_gate_on_positions_judges(planted_rows, sound_rows):
    (faulty,) = (row for row in planted_rows if (row["kind"], row["place"]) == ("band", "cache"))
    (sound,) = (row for row in sound_rows if row["place"] == "checkpoint")
    assert sound["largest_excess"] <= MOST_EXCESS < faulty["largest_excess"], (sound, faulty)
