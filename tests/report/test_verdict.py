"""What a verdict says of itself. Each test reads both the terminal's output and the page."""

import math
from dataclasses import replace

import pytest

from kvcalib.cli.render import render
from kvcalib.findings import Finding
from kvcalib.report import document
from kvcalib.results import KindQuality, PositionQuality, ServerInfo, TensorQuality
from tests.report import results
from tests.report.test_document import Page

WARNING = Finding("attention-error", "warning", "It rounds badly.", "", "vllm", 0)
DOUBT = results.doubt("It is another release.")


@pytest.fixture(params=["terminal", "page"])
def read(request, capsys, monkeypatch):
    """What the reader sees, on one line. Plots are slow to draw, and say none of this."""
    monkeypatch.setattr(document, "range_plots", lambda *_: [])
    monkeypatch.setattr(document, "error_plots", lambda *_: [])

    def read(result):
        if request.param == "page":
            return Page(result).text
        render(result, verbose=True)
        return " ".join(capsys.readouterr().out.split())

    return read


def words(text):
    return {word for word in ("PASSED", "NOT MEASURED", "UNCONFIRMED", "FAILED") if word in text}


@pytest.mark.parametrize(
    ("result", "word", "reason"),
    [
        (results.detailed(), "PASSED", "7,500 distinct and held out (minimum 2,000)"),
        (results.static(), "NOT MEASURED", "tatic check only"),
        (results.dry_run(), "NOT MEASURED", "no checkpoint was written"),
        (results.static(guess="a new release"), "UNCONFIRMED", "a new release"),
        (results.detailed(findings=[DOUBT]), "UNCONFIRMED", "Doubts unmodelled-version"),
        (
            replace(results.detailed(findings=[DOUBT]), allowed=(DOUBT.code,)),
            "PASSED",
            "Allowed un",
        ),
        (results.detailed(findings=[DOUBT, *results.in_layers([0])]), "FAILED", "Doubts"),
        (replace(results.dry_run(), findings=results.in_layers([0])), "FAILED", "K is clipped"),
    ],
    ids=["sound", "static", "dry", "guess", "doubt", "allowed", "error", "dry error"],
)
def test_there_is_one_word_and_its_reason(read, result, word, reason):
    text = read(result)
    assert words(text) == {word} and reason in text


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, "(assumed) on H100 (assumed): predicted by tested rules, not observed"),
        (
            {"basis": "source", "gpu_origin": "named"},
            "(assumed) on H100: predicted from its source",
        ),
        ({"guess": "a new release"}, "(assumed) on H100 (assumed): guessed, not observed"),
        ({"observed": True}, "on H100: observed"),
    ],
    ids=["tested", "source", "guessed", "observed"],
)
def test_an_engine_is_said_to_have_run_only_if_it_did(read, changes, expected):
    text = read(results.static(**changes))
    assert f"Engine vllm 0.35.0 {expected}" in text
    assert ("observed" in text.replace("not observed", "")) == ("observed" in changes)


def test_the_longest_position_stands_against_the_context(read):
    result = results.detailed()
    assert "Tested to 200 of the 8,192 tokens served" in read(result)
    unknown = replace(result, subject=replace(results.SUBJECT, served_length=None))
    assert "to 200 tokens; the served length is not known" in read(unknown)
    assert "Tested" not in read(replace(results.static(), subject=results.SUBJECT))


def test_the_subject_is_shown(read):
    assert (
        "Model org/model, revision c0ffee12 Weights fingerprint ab12ab12ab12ab12 "
        "Reference org/original Data chats.jsonl "
        "Checked 2026-01-02T03:04:05Z, in bfloat16 on cuda:0"
    ) in read(results.detailed())


def test_perplexity_follows_the_kl_and_each_has_its_limit(read):
    text = read(results.detailed())
    after_kl = text.rpartition("0.0110 to 0.0130")[2].lstrip(")")
    assert after_kl.startswith("; limit 0.07 Perplexity")
    for expected in ("17.6", "17.4 with a 16-bit cache (limit 1,000)", "16.9 for the reference"):
        assert expected in after_kl
    assert "Decode KL 0.0119" in text and "limit 0.1% 10% 20% 5%" in text


def test_a_perplexity_that_is_absent_or_not_finite_is_not_left_out(read):
    assert "not measured" in read(results.measured()).partition("Perplexity")[2][:25]
    assert "inf" in read(results.detailed(perplexity=math.inf)).partition("Perplexity")[2][:15]


def test_weights_and_cache_are_parted_only_with_a_reference(read):
    parted = read(results.detailed(kl_weights=0.123, kl_cache=0.456))
    assert "0.123 from the weights" in parted or "from the weights 0.123" in parted
    assert "0.456 from the cache" in parted or "from the cache 0.456" in parted
    plain = read(results.detailed(kl_weights=None, kl_cache=None))
    assert "from the weights" not in plain and "for the reference" not in plain


def test_bad_positions_and_kinds_have_rows(read):
    positions, kind = PositionQuality(150, 200, 90, 0.4, 0.41), KindQuality("sql", 70, 0.3, 0.31)
    text = read(results.detailed(bad_positions=(positions,), bad_kinds=(kind,)))
    for row in ("150-199 90 0.400 0.410 0.07", "sql 70 0.300 0.310 0.07", "prose 6,000 0.0110"):
        assert row in text


def test_the_worst_head_is_the_faulty_one_and_never_an_idle_one(read):
    result = results.detailed()
    first, second = result.quality.layers
    lost = TensorQuality(1e-9, 0.0, 1.0)
    idle = replace(first.heads[3], v=lost, output_error=1e-6, range_error=1e-6)
    layers = (replace(first, heads=(*first.heads[:3], idle)), second)
    text = read(replace(result, qualities={"vllm": replace(result.quality, layers=layers)}))
    assert "limit 1 2 0 50.00% 0.4% 1.3% 1.2% 1%" in text
    assert "100%" not in text


def test_a_server_is_shown_with_its_measures_and_what_it_publishes(read):
    gaps = (*results.GAPS, replace(results.GAPS[0], measure="first token"))
    result = replace(results.detailed(), server=gaps, server_info=results.SERVER)
    text = read(result)
    assert "short 40 64 0.0210 0.0200 0.110 first token" in text
    assert "version 0.35.1, fp8 cache, room for 123,456 tokens" in text
    assert "Live test to 900 of the 8,192 tokens served" in text
    silent = replace(result, server_info=ServerInfo("http://127.0.0.1:8000", "served"))
    assert "(version not published, cache size not published)" in read(silent)


def test_strict_names_the_warnings_that_fail_and_marks_those_allowed(read):
    strict = replace(results.static(findings=[WARNING]), strict=True)
    text = read(strict)
    assert words(text) == {"FAILED"} and "fail under --strict: attention-error" in text
    assert "allowed" not in text
    text = read(replace(strict, allowed=("attention-error",)))
    assert words(text) == {"NOT MEASURED"} and "allowed" in text and "--strict" not in text


def test_skipped_layers_are_named(read):
    assert "(16 bits in layers 2-3)" in read(results.static(skip_layers=(2, 3)))


def test_every_name_in_a_verdict_stays_text(read):
    name = "<i>\x1b[2J\udcff"
    fields = dict.fromkeys(("model", "revision", "data", "reference", "device"), name)
    result = replace(
        results.detailed(bad_kinds=(KindQuality(name, 1, 0.0, 0.0),)),
        findings=(results.doubt(name),),
        subject=replace(results.SUBJECT, **fields),
        server=(replace(results.GAPS[0], measure=name),),
        server_info=ServerInfo(name, name, name, name),
    )
    text = read(result)
    assert text.isprintable() and text.count(r"<i>\x1b[2J\udcff") == 12
