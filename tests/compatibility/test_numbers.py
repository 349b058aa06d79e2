"""The scales and the static verdicts are the release's."""

import pytest

from . import jobs

# Where activations are rounded to 8 bits, another CPU's last bit can flip a rounding.
ROUNDS_ACTIVATIONS = ("llmc-fp8-weights", "modelopt-fp8-kv")


def pairs(new, old, method):
    """Each new value of a scale with its old one, per tensor and per head."""
    for job in (job for job in old if job.startswith(method)):
        assert new[job].keys() == old[job].keys()
        for name, values in old[job].items():
            yield from zip(new[job][name], values, strict=True)


@pytest.mark.slow
@pytest.mark.parametrize("model", jobs.MODELS)
def test_scales_are_the_release_s(model, tmp_path):
    new, old = jobs.calibrated_scales(model, tmp_path), jobs.recorded("scales")[model]
    noise = 0.02 if model in ROUNDS_ACTIVATIONS else 1e-4
    for ours, theirs in pairs(new, old, "amax"):
        assert ours == pytest.approx(theirs, rel=noise)

    # The search picks from a grid over one octave. On another CPU a near tie can fall the other
    # way, and Q's choice follows K's, so a few scales may move, but none out of that octave.
    searched = list(pairs(new, old, "search"))
    assert all(0.5 <= ours / theirs <= 2 for ours, theirs in searched)
    equal = sum(ours == theirs for ours, theirs in searched) / len(searched)
    assert equal >= (0.5 if model in ROUNDS_ACTIVATIONS else 0.85)


@pytest.mark.parametrize("engine", jobs.ENGINES)
@pytest.mark.parametrize("name", jobs.PEERS)
def test_static_verdicts_on_the_peers_checkpoints_are_the_release_s(name, engine):
    verdict = jobs.static_verdict(jobs.CHECKPOINTS / name, engine)
    assert verdict == jobs.recorded("verdicts")[name][engine]
