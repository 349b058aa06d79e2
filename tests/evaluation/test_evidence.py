"""A verdict is confirmed only on enough text that the scales have not seen."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kvcalib
from kvcalib.data.novelty import distinct_tokens
from kvcalib.errors import OptionError
from testkit.models.tiny import edit_json
from tests.support.runs import all_codes, calibrated, codes, enough_rows, finding, gated, write_rows

pytestmark = pytest.mark.slow


def verify(checkpoint, data, **options):
    return kvcalib.verify(checkpoint, data=data, device="cpu", **options)


def test_too_little_text_is_a_doubt_until_it_is_allowed(sound):
    result = verify(sound, [{"text": "Hello"}])
    assert result.verdict == "UNCONFIRMED" and not result.ok and not result.to_json()["confirmed"]
    assert codes(result, "doubt") == {"too-little-text"} and "distinct tokens" in result.doubts[0]
    allowed = verify(sound, [{"text": "Hello"}], allow="too-little-text")
    assert allowed.verdict == "PASSED" and allowed.ok
    assert not allowed.confirmed and not allowed.doubts


def test_an_error_cannot_be_allowed(sound):
    with pytest.raises(OptionError, match="allow"):
        kvcalib.verify(sound, allow="high-kl")


def test_equal_rows_count_once(sound):
    result = verify(sound, [{"input_ids": list(range(200))}] * 16, context=200)
    assert (result.quality.rows, result.quality.distinct_tokens) == (1, 200)
    assert result.quality.kl_interval is None and not result.confirmed


@pytest.mark.parametrize(
    "rows",
    [
        [{"input_ids": [*range(250), last]} for last in range(16)],
        [{"input_ids": [first, *list(range(50)) * 8]} for first in range(16)],
    ],
    ids=["rows that differ in their last token", "a phrase over and over"],
)
def test_repeated_text_is_no_evidence(sound, rows):
    result = verify(sound, rows, context=len(rows[0]["input_ids"]))
    assert result.quality.tokens > 4000 and result.quality.distinct_tokens < 300
    assert not result.confirmed


@settings(max_examples=50, deadline=None, derandomize=True)
@given(st.lists(st.lists(st.integers(0, 3), min_size=1, max_size=30), min_size=1, max_size=5))
def test_copies_and_starts_of_rows_add_no_distinct_token(rows):
    rows = [np.array(row, np.int32) for row in rows]
    count = distinct_tokens(rows)
    assert 0 < count <= sum(map(len, rows))
    assert distinct_tokens([*rows, *rows, *(row[: len(row) // 2 + 1] for row in rows)]) == count


@pytest.mark.parametrize("context", [None, 48])
def test_calibrate_tops_up_its_proof_from_the_built_in_text(tiny_llama, tmp_path, context):
    data = write_rows(tmp_path / "rows.jsonl", [2, 2, 2, 2])
    options = {"data": data, "samples": 3, "method": "amax", "context": context}
    result = kvcalib.calibrate(tiny_llama, tmp_path / "out", device="cpu", **options)
    assert result.quality.distinct_tokens >= 2000 and "too-little-text" not in all_codes(result)
    assert "rows.jsonl and the built-in held-out text" in result.subject.data


@pytest.fixture(scope="module")
def seen(tiny_llama, tmp_path_factory):
    """A checkpoint, and the rows that it was calibrated on, cut short."""
    folder = tmp_path_factory.mktemp("seen")
    data = enough_rows(folder / "rows.jsonl")
    return calibrated(tiny_llama, folder / "out", data=data, samples=8, max_length=200), data


@pytest.mark.parametrize("max_length", [None, 100])
def test_calibration_rows_are_not_called_held_out(seen, tmp_path, max_length):
    checkpoint, data = seen
    renamed = tmp_path / "other.jsonl"
    renamed.write_text("\n".join(reversed(data.read_text().splitlines())))
    result = verify(checkpoint, renamed, max_length=max_length)
    assert "calibration-rows" in codes(result, "doubt") and not result.confirmed


def test_calibration_rows_are_left_out_where_there_are_others(seen, tmp_path):
    checkpoint, data = seen
    mixed = [enough_rows(tmp_path / "new.jsonl", seed=1), data]
    result = verify(checkpoint, mixed, strict=True)
    assert result.ok and result.confirmed and result.quality.rows == 8
    assert finding(result, "calibration-rows").message.endswith("left out: 8.")


def test_calibration_rows_are_recognised_through_apply_and_in_an_older_record(
    seen, tiny_llama, tmp_path
):
    checkpoint, data = seen
    moved = kvcalib.apply(checkpoint, tiny_llama, tmp_path / "moved").output
    assert "calibration-rows" in codes(verify(moved, data), "doubt")
    edit_json(moved / "kvcalib.json", lambda r: r["calibration"]["tokens"].pop("sources"))
    assert "calibration-rows" in codes(verify(moved, data), "doubt")
    assert gated(moved, tmp_path, strict=True).ok


def test_the_record_holds_the_verdict_and_no_path(tiny_llama, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", [260] * 12)
    options = {"data": data, "samples": 4, "method": "amax", "device": "cpu"}
    result = kvcalib.calibrate(tiny_llama, tmp_path / "out", **options)
    text = (tmp_path / "out/kvcalib.json").read_text()
    record = json.loads(text)
    verdict, subject = record["verdict"], result.to_json()["subject"]
    assert verdict["ok"] and verdict["confirmed"] and "rows.jsonl" in subject["data"]
    assert verdict["subject"] == subject | {
        "data": subject["data"].replace("rows.jsonl", "private data")
    }
    assert verdict["engines"]["vllm"]["quality"]["kl"] == result.quality.kl
    assert subject["weights_fingerprint"] == record["weights_fingerprint"]
    assert (subject["model"], subject["device"], subject["dtype"]) == ("out", "cpu", "bfloat16")
    assert str(tmp_path) not in text

    failed = kvcalib.calibrate(tiny_llama, tmp_path / "bad", max_kl=1e-6, **options)
    assert "high-kl" in codes(failed) and failed.quality.max_kl == 1e-6
    assert not json.loads((tmp_path / "bad/kvcalib.json").read_text())["verdict"]["ok"]


def test_calibrate_takes_strict_and_allow(tiny_llama, tmp_path):
    options = {"samples": 2, "max_length": 400, "method": "amax", "device": "cpu", "strict": True}
    assert not kvcalib.calibrate(tiny_llama, tmp_path / "a", **options).ok
    assert kvcalib.calibrate(tiny_llama, tmp_path / "b", allow=["nonsense-model"], **options).ok
