import re
from pathlib import Path

import pytest

from kvcalib.cli import main

PAGE = Path(__file__).parents[2] / "docs/commands.md"


@pytest.fixture(params=["calibrate", "verify", "compare", "apply"])
def flags(request, capsys):
    """Each flag of a command's --help, with the value that is shown beside it."""
    assert main.run([request.param, "--help"]) == 0
    terms = re.findall(r"^  (-.*?)(?:  |$)", capsys.readouterr().out, re.MULTILINE)
    return {
        flag: term.rpartition(flag)[2] for term in terms for flag in re.findall(r"--[\w-]+", term)
    }


def test_a_switch_shows_no_value_and_other_flags_do(flags):
    assert flags["--json"] == "" and flags["--engine"] == " NAME[==VERSION]"
    assert not any(flags.get(switch) for switch in ("--strict", "--force", "--no-align"))
    assert not any("<" in value for value in flags.values())


def test_every_flag_is_in_the_manual(flags):
    assert len(flags) > 5 and set(flags) <= set(re.findall(r"--[\w-]+", PAGE.read_text()))
