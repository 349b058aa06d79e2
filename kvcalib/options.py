"""Checks on option values, whether they come from flags, a recipe or a Python call."""

import sys
from collections.abc import Sequence
from os import PathLike, fsencode, fspath
from typing import Any

from kvcalib.errors import OptionError

DTYPES = ("auto", "float32", "bfloat16", "float16")
HELD_OUT_SAMPLES = 16
Source = str | PathLike[str]


def check_count(name: str, value: object, least: int = 1) -> None:
    if type(value) is not int or value < least:
        raise _wrong(name, value, f"a whole number of at least {least}")


def check_number(name: str, value: object, least: float) -> None:
    numeric = isinstance(value, int | float) and not isinstance(value, bool)
    if not numeric or not least <= value <= sys.float_info.max:  # type: ignore[operator]
        raise _wrong(name, value, f"a number of at least {least:g}")


def check_choice(name: str, value: object, choices: Sequence[str]) -> None:
    if value not in choices:
        raise _wrong(name, value, f"one of {', '.join(choices)}")


def check_switch(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise _wrong(name, value, "true or false")


def check_text(name: str, value: object) -> None:
    if not isinstance(value, str) or not value:
        raise _wrong(name, value, "text")


def several(name: str, value: object) -> tuple[str, ...]:
    """A repeatable option, given once or as a list."""
    values: Sequence[Any] = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(item, str | PathLike) and _is_name(fspath(item)) for item in values):
        raise _wrong(name, value, "a name or a list of names")
    return tuple(fspath(item) for item in values)


def _is_name(text: str) -> bool:
    """An empty path would mean the current folder, and the system takes none with a NUL."""
    try:
        return bool(text) and b"\0" not in fsencode(text)
    except UnicodeEncodeError:
        return False


def _wrong(name: str, value: object, due: str) -> OptionError:
    shown = (
        f"{value!r:.80}" if isinstance(value, str | int | float | None) else type(value).__name__
    )
    return OptionError(f"{name.replace('_', '-')} is {shown}.", f"Give {due}.")
