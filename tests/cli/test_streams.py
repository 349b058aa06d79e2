"""The program's stdout and stderr: closed, full, or given names that are not plain text."""

import io
import json
import os
import resource
import subprocess
import sys
from contextlib import redirect_stdout

import pytest

import kvcalib
from kvcalib.cli import main
from kvcalib.progress import Note, Step
from tests.report import results

pytestmark = pytest.mark.slow

ESCAPES = "\x1b]0;title\x07\x1b[A\r\x9b2J"


def program(*arguments, redirect="", **options):
    command = ["sh", "-c", f'exec "$@" {redirect}', "sh", sys.executable, "-m", "kvcalib"]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    return subprocess.run([*command, *arguments], **options)


def is_plain(output):
    return output.replace("\n", "").isprintable()


@pytest.mark.parametrize("flags", [(), ("--json",), ("--help",)], ids=str)
@pytest.mark.parametrize("redirect", [">&-", ">/dev/full"])
def test_a_closed_or_full_stdout_is_status_2_and_one_message(sound, redirect, flags):
    done = program("verify", sound, "--static", *flags, redirect=redirect)
    assert done.returncode == 2
    assert done.stderr.startswith(b"error cannot-write: Cannot write to stdout")
    assert done.stderr.count(b"\n") == 2


@pytest.mark.parametrize("flags", [(), ("--json",), ("--strict",)], ids=str)
def test_a_report_that_cannot_be_written_is_status_2_beside_the_verdict(sound, tmp_path, flags):
    def small_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (512, 512))

    arguments = ("verify", sound, "--static", "--report", tmp_path / "page.html", *flags)
    done = program(*arguments, preexec_fn=small_files)
    assert done.returncode == 2 and b"report-not-written" in done.stderr
    assert b"vllm serve" in done.stdout and b"FAILED" not in done.stdout
    assert not list(tmp_path.iterdir())


def test_a_reader_that_has_left_is_no_failed_check_and_loses_no_checkpoint(sound, tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    done = program("apply", sound, sound, "-o", tmp_path / "out", stdout=writer)
    os.close(writer)
    assert done.returncode == 2 and b"Broken pipe" in done.stderr
    assert kvcalib.verify(tmp_path / "out", static=True).ok


@pytest.mark.parametrize("redirect", ["2>&-", "2>/dev/full"])
def test_a_closed_or_full_stderr_changes_no_status(sound, redirect):
    assert program("verify", sound, "--static", redirect=redirect).returncode == 0
    done = program("verify", "./absent", "--json", redirect=redirect)
    assert (done.returncode, json.loads(done.stdout)["ok"]) == (2, False)


@pytest.mark.parametrize("name", [ESCAPES, os.fsdecode(b"caf\xe9")], ids=["escapes", "latin-1"])
def test_an_odd_name_reaches_the_terminal_as_text(sound, tmp_path, name):
    link = tmp_path / name
    link.symlink_to(sound)
    for arguments in (
        ("verify", link, "--static"),
        ("verify", tmp_path / f"absent{name}"),
        ("verify", sound, f"--{name}"),
        ("apply", sound, sound, "-o", tmp_path / f"out{name}"),
    ):
        done = program(*arguments)
        output = (done.stdout + done.stderr).decode()
        assert done.returncode in (0, 2) and output and is_plain(output)
        assert "Traceback" not in output and "internal-error" not in output


def test_an_ascii_terminal_is_told_that_the_command_is_escaped(sound, tmp_path):
    (link := tmp_path / "café").symlink_to(sound)
    done = program("verify", link, "--static", env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert done.returncode == 0
    assert b"--json has the exact command" in done.stdout and rb"caf\xe9" in done.stdout


def test_progress_libraries_and_tracebacks_cannot_send_escape_codes(monkeypatch, capsys):
    def job(progress, **_):
        progress(Note(ESCAPES))
        progress(Step(ESCAPES, 1, 1))
        print(f"Reading {ESCAPES}")
        raise ValueError(ESCAPES)

    monkeypatch.setattr(kvcalib, "verify", job)
    assert main.run(["verify", "model"]) == 2
    out, err = capsys.readouterr()
    assert not out and is_plain(err) and err.count(r"\x1b]0;title\x07\x1b[A\r\x9b2J") == 5


@pytest.mark.parametrize(
    ("error", "status"), [(SystemExit(1), 2), (SystemExit(0), 2), (KeyboardInterrupt(), 130)]
)
def test_a_job_that_is_cut_short_gives_no_verdict(monkeypatch, error, status):
    def job(**_):
        raise error

    monkeypatch.setattr(kvcalib, "verify", job)
    assert main.run(["verify", "model", "--static"]) == status


def test_a_program_that_calls_main_gets_the_output_where_it_asked(monkeypatch, capsys):
    monkeypatch.setattr(kvcalib, "verify", lambda **_: results.static(guess="a guess"))
    monkeypatch.setattr(sys, "argv", ["kvcalib", "verify", "model", "--static"])
    with redirect_stdout(io.StringIO()) as out, pytest.raises(SystemExit) as exit:
        main.main()
    assert exit.value.code == 3 and "UNCONFIRMED" in out.getvalue()
