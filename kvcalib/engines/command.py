"""Serve commands that can be shown in a terminal and pasted into a shell, whatever the path."""

import os
import shlex
from collections.abc import Iterable, Mapping

from kvcalib.checkpoint.contents import Checkpoint


def model_argument(checkpoint: Checkpoint) -> str:
    """The checkpoint's name in a serve command, where it must not pass for a flag."""
    return f"./{checkpoint.name}" if checkpoint.name.startswith("-") else checkpoint.name


def hub_commit(checkpoint: Checkpoint) -> str | None:
    """The commit that was judged. A planned output reads its source's files, but is a folder."""
    commit = checkpoint.files.revision
    return commit if commit and checkpoint.name == checkpoint.files.name else None


def command_line(words: Iterable[str], flags: Mapping[str, object]) -> str:
    """A flag that is True stands alone. One that is None or False is left out."""
    line = list(words)
    for flag, value in flags.items():
        if value:
            line += [flag] if value is True else [flag, str(value)]
    return " ".join(map(quote, line))


def quote(word: str) -> str:
    """What cannot be printed is spelled as bytes in $'...', which bash, zsh and ksh read."""
    if word.isprintable():
        return shlex.quote(word)
    return f"$'{''.join(map(_escaped, word))}'"


def _escaped(character: str) -> str:
    if character.isprintable() and character not in "\\'!":
        return character
    return "".join(f"\\{byte:03o}" for byte in os.fsencode(character))
