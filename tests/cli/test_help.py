import re
from pathlib import Path

import pytest

from kvcalib.cli import main

PAGE = Path(__file__).parents[2] / "docs/commands.md"


@pytest.fixture(params=["calibrate", "verify", "compare", "apply"])
def flags(request, capsys, monkeypatch):
    """Each flag of a command's --help, with the value that is shown beside it."""
    monkeypatch.setenv("COLUMNS", "200")
    assert main.run([request.param, "--help"]) == 0
    page = capsys.readouterr().out
    assert f"kvcalib {request.param} " in page.partition("Examples:")[2] and "Exit status" in page
    rows = re.findall(r"^. (--.*?)  (?:[A-Z][a-z]|[a-z]+[,: ]|--align,)", page, re.MULTILINE)
    terms = [" ".join(row.split()) for row in rows]
    return {
        flag: term.rpartition(flag)[2] for term in terms for flag in re.findall(r"--[\w-]+", term)
    }


def test_a_switch_shows_no_value_and_other_flags_do(flags):
    assert flags["--json"] == "" and flags["--engine"] == " NAME[==VERSION]"
    assert not any(flags.get(switch) for switch in ("--strict", "--force", "--no-align"))
    assert [flag for flag, value in flags.items() if "<" in value] == ["--help"]


def test_every_flag_is_in_the_manual(flags):
    assert len(flags) > 5 and set(flags) <= set(re.findall(r"--[\w-]+", PAGE.read_text()))
