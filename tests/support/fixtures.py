"""Files that other tools wrote. tests/fixtures/README.md says how."""

from pathlib import Path

FIXTURES = Path(__file__).parents[1] / "fixtures"
