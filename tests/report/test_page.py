"""Where the page may go, and what happens when it cannot be written."""

import errno
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import kvcalib
from kvcalib.errors import OutputError
from kvcalib.report import document
from kvcalib.report.page import ReportError, check_report_path, write_report
from testkit.models.checkpoints import make_checkpoint
from tests.report import results

WRITTEN = replace(results.static(layers=()), output=Path("out"))


def test_verify_writes_the_page_of_what_it_measured(tmp_path):
    checkpoint, report = make_checkpoint(tmp_path / "a<i>&b"), tmp_path / "report.html"
    result = kvcalib.verify(checkpoint, samples=2, max_length=32, device="cpu", report=report)
    page = report.read_text()
    assert f"<dd>{result.quality.kl:#.3g} nats" in page
    assert "a&lt;i&gt;&amp;b" in page and "<i>" not in page


@pytest.mark.parametrize(
    "name",
    [
        "config.json",
        "new.json",
        "folder.html",
        "link.html",
        "config.json/a.html",
        "x" * 300 + ".html",
    ],
    ids=lambda name: name[:20],
)
def test_a_bad_path_is_refused(tmp_path, name):
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "folder.html").mkdir()
    (tmp_path / "link.html").symlink_to("config.json")
    with pytest.raises(OutputError, match=name):
        check_report_path(tmp_path / name)


def test_the_page_may_go_in_a_folder_that_is_yet_to_be_made(tmp_path):
    report = tmp_path / "out" / "report.html"
    check_report_path(report)
    assert not list(tmp_path.iterdir())
    write_report(WRITTEN, "model", report)
    assert list(report.parent.iterdir()) == [report]


def test_a_dry_run_does_not_occupy_the_output_folder(tmp_path):
    with pytest.raises(ReportError, match="makes no folder"):
        write_report(results.dry_run(), "model", tmp_path / "out" / "report.html")
    assert not list(tmp_path.iterdir())


def test_an_old_page_is_replaced_and_not_written_through(tmp_path):
    report, kept = tmp_path / "report.html", tmp_path / "kept.html"
    kept.write_text("old")
    report.hardlink_to(kept)
    check_report_path(report)
    write_report(WRITTEN, "model", report)
    assert report.read_text().lstrip().startswith("<!DOCTYPE html>") and kept.read_text() == "old"


@pytest.mark.parametrize(
    ("module", "step", "error"),
    [
        (os, "fsync", OSError(errno.ENOSPC, "No space left")),
        (document, "render_page", ValueError("No space left")),
    ],
)
def test_a_failure_keeps_the_verdict_and_the_old_page(tmp_path, monkeypatch, module, step, error):
    def fail(*_):
        raise error

    report = tmp_path / "report.html"
    report.write_text("old")
    monkeypatch.setattr(module, step, fail)
    with pytest.raises(ReportError, match="No space left") as caught:
        write_report(WRITTEN, "model", report)
    assert caught.value.result == WRITTEN and caught.value.finding.code == "report-not-written"
    assert list(tmp_path.iterdir()) == [report] and report.read_text() == "old"


@pytest.mark.parametrize("rank", [0, 1])
def test_only_the_first_rank_writes(tmp_path, monkeypatch, rank):
    for name, value in {"WORLD_SIZE": "2", "TORCHELASTIC_RUN_ID": "a", "RANK": str(rank)}.items():
        monkeypatch.setenv(name, value)
    write_report(WRITTEN, "model", tmp_path / "report.html")
    assert (tmp_path / "report.html").exists() == (rank == 0)


def test_heavy_libraries_load_only_for_a_page(tmp_path):
    program = """
import sys
from kvcalib.report.page import Result, check_report_path, write_report
heavy = {"jinja2", "matplotlib", "matplotlib.pyplot", "torch"}
check_report_path(sys.argv[1])
print(sorted(heavy & set(sys.modules)))
write_report(Result(()), "model", sys.argv[1])
print(sorted(heavy & set(sys.modules)))
"""
    command = [sys.executable, "-c", program, tmp_path / "report.html"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert printed.splitlines() == ["[]", "['jinja2', 'matplotlib']"]
