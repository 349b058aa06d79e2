"""docs/findings.md against the table of codes: every code is on the page, and has a test."""

import re
from pathlib import Path

from kvcalib.findings import Code

ROOT = Path(__file__).parents[1]
SEVERITIES = re.compile(r"(error|doubt|warning|info)((, | or )(error|doubt|warning|info))*")


def documented():
    """Each row's code and its severities, the usual one first.

    The table of jobs that cannot be done has no such column, since all of those are errors.
    """
    page = (ROOT / "docs/findings.md").read_text()
    for code, cell in re.findall(r"^\| `([^`]+)` \| ([^|]*) \|", page, re.MULTILINE):
        severities = SEVERITIES.fullmatch(cell)
        yield code, tuple(re.split(", | or ", cell)) if severities else ("error",)


def test_the_page_lists_each_code_once_with_its_severity():
    assert sorted(documented()) == sorted((code.value, code.severities) for code in Code)


def test_the_source_raises_every_code_of_the_table():
    files = (file for package in ("kvcalib", "cli") for file in (ROOT / package).rglob("*.py"))
    used = {name for file in files for name in re.findall(r"\bCode\.(\w+)", file.read_text())}
    assert not sorted(code.value for code in Code if code.name not in used)


def test_every_code_is_named_by_another_test():
    files = (file for file in (ROOT / "tests").rglob("test_*.py") if file != Path(__file__))
    tests = "".join(file.read_text() for file in files)
    named = (rf'"{code}"|\bCode\.{code.name}\b' for code in Code)
    assert not sorted(pattern for pattern in named if not re.search(pattern, tests))
