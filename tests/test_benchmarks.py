"""The table of `benchmarks.scales` and `benchmarks.served` shows harm where it is."""

import csv

import numpy as np
import pytest

from benchmarks import scales
from benchmarks.cases import Cases, Sample, parser_for
from tests.support.runs import rescaled


def test_harm_in_one_band_of_one_kind_shows_in_those_parts_alone(tiny_llama):
    cases = Cases(parser_for("").parse_args([str(tiny_llama), "unedited", "edited"]))
    ids = np.zeros(1025, np.int32)
    cases.samples = [Sample(1025, "outside", ids, np.full(1025, kind)) for kind in ("docs", "code")]
    unedited, edited = np.full(2048, 0.02), np.full(2048, 0.019)
    edited[1024 + 512 :] = 0.04
    cases.add("unedited", unedited, {})
    cases.add("edited", edited, {})
    worse = {row["part"]: row["worse"] for row in cases.table if row["checkpoint"] == "edited"}
    assert {part for part in worse if worse[part] == "no"} == {"docs", "0-256", "256-512"}
    assert worse["code"] == worse["512-1024"] == "yes"


@pytest.mark.slow
def test_scales_that_clip_are_worse_in_simulation(tiny_llama, sound, tmp_path, monkeypatch):
    clipping, table = rescaled(sound, tmp_path / "clipping", 0.02), tmp_path / "table.csv"
    flags = ["--lengths", 64, 128, "--rows", 3, "--dtype", "float32", "--csv", table]
    monkeypatch.setattr("sys.argv", list(map(str, ["", tiny_llama, sound, clipping, *flags])))
    monkeypatch.setattr("benchmarks.cases.outside_texts", lambda: {"docs": __doc__ * 9})
    scales.main()
    rows = [row for row in csv.DictReader(table.open()) if row["checkpoint"] == "clipping"]
    assert {row["text"] for row in rows} == {"outside", "built in", "quotes"}
    assert all(float(row["alone"]) == 0 for row in rows)
    assert {row["worse"] for row in rows if row["part"] == "all" and row["length"] == "64"} == {
        "yes"
    }
