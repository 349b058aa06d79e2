"""The flags that a user really starts an engine with, read as a `Launch`."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TypeVar

from kvcalib.errors import OptionError
from kvcalib.serve_command import Expansion, LineFlag, Word

from . import harmless
from .dialects import DIALECTS, Dialect, Setting
from .judgement import parse_engines
from .launch import AUTO_LENGTH, CORRECT_LINE, TITLES, Engine, Launch, LaunchLine
from .parser import size_of

T = TypeVar("T")
_FLAG = re.compile(r"--?[A-Za-z][\w.+-]*(?==|\Z)")
_PLAIN_FLAG = re.compile(r"--[a-z]+([-_][a-z]+[0-9]{0,2})*(\.[A-Za-z_]+)*\+?")
# vLLM compares a layer's number as text, so 01 names no layer.
_LAYER = re.compile(r"0|[1-9][0-9]{0,8}")


def with_line(
    launch: Launch,
    engines: Sequence[str],
    words: Sequence[str],
    tp: int | None = None,
    revision: str | None = None,
) -> Launch:
    """Join a launch line to kvcalib's own flags: `launch`, and `tp` and `revision` if given."""
    only = _only_engine(engines)
    engine, dialect, flags = only.name, DIALECTS[only.name], flags_in(words, only)
    # As in the engines, the last of a repeated flag wins.
    given = {dialect.settings[flag.name]: flag for flag in flags if flag.name in dialect.settings}
    others = [flag for flag in flags if flag.name not in dialect.settings]
    if "model" in given:
        message = f"{given['model'].spelling} names a model, but the checkpoint is what is judged."
        raise OptionError(message, "Take it off the launch line.")
    layers, types = _skipped(given.get("skip"))
    unknown = (str(flag.spelling) for flag in others if not dialect.follows(flag))
    line = LaunchLine(
        flags=tuple(others),
        unmodelled=tuple(dict.fromkeys(unknown)),
        skip_types=types,
        revision=_agreed("--revision", revision, _value(given.get("revision"))),
        typed=tuple(flags),
        max_length=_length(engine, given.get("length")),
    )
    own_layers = tuple(sorted(set(launch.skip_layers))) or None
    return replace(
        launch,
        # A line that names no cache gets the engine's default, not the flag that kvcalib would add.
        kv_cache_dtype=_named("--kv-cache-dtype", launch.kv_cache_dtype, given, "cache") or "auto",
        backend=_backend(engine, _named("--backend", launch.backend, given, "backend")),
        tp=_agreed("--tp", tp, _count(given.get("tp"), {})) or launch.tp,
        skip_layers=_agreed("--skip-layer", own_layers, layers) or (),
        trust_remote_code=_trust(launch.trust_remote_code, given.get("trust")),
        max_length=line.max_length,
        line=line,
    )


def flags_in(words: Sequence[str], engine: Engine) -> list[LineFlag]:
    """A flag takes every word up to the next flag. What may be a secret is hidden from here on."""
    dialect = DIALECTS[engine.name]
    typed: list[list[str]] = []
    for word in engine.parser.expanded(words):
        if _FLAG.match(word):
            typed.append([word])
        elif typed and word != "--":
            typed[-1].append(word)
        else:
            raise OptionError(
                "There is a word after the checkpoint that is neither a flag nor a flag's value.",
                "After one `--`, give only the engine's flags, without its command or the model.",
            )
    variables: Counter[str] = Counter()
    owner, in_secret = "--flag", False

    def hidden(word: str, secrets: list[str]) -> Word:
        if not secrets:
            return word
        variable = re.sub(r"[^A-Z0-9]", "_", owner.lstrip("-").upper())
        variables[variable] += 1
        number = f"_{variables[variable]}" if variables[variable] > 1 else ""
        return Expansion(word, f'"${{{variable}{number}:?}}"', secrets)

    flags = []
    for word, *values in typed:
        spelling, equals, value = word.partition("=")
        meaning = engine.parser.meaning(spelling)
        name = (meaning or spelling).replace("_", "-")
        if _can_show(spelling, meaning, dialect, in_secret):
            owner, values = spelling, [value, *values] if equals else values
            secrets = harmless.secrets_in(name, values)
            shown = tuple(map(hidden, values, secrets))
            flags.append(LineFlag(spelling, shown, bool(equals), meaning))
            in_secret = any(secrets) or not (values or harmless.is_switch(name))
        else:
            secrets = harmless.secrets_in("", [word, *values])
            first, *rest = map(hidden, [word, *values], secrets)
            flags.append(LineFlag(first, tuple(rest)))
            in_secret = True
    return flags


def _can_show(spelling: str, meaning: str | None, dialect: Dialect, in_secret: bool) -> bool:
    """Whether this word is surely a flag's name. A key may start with a dash, too."""
    name = (meaning or spelling).replace("_", "-")
    is_listed = bool(meaning) or harmless.is_listed(name)
    if not _PLAIN_FLAG.fullmatch(meaning or spelling):  # such as -O3. Anything may follow a dot
        return is_listed and "." not in name
    return is_listed or name in dialect.settings or dialect.passes(name) or not in_secret


def _only_engine(engines: Sequence[str]) -> Engine:
    (first, _), *more = parse_engines(engines)
    if more:
        raise OptionError("A launch line belongs to one engine.", "Give one --engine.")
    return first


def _agreed(own_flag: str, ours: T | None, theirs: T | None) -> T | None:
    if ours is not None and theirs is not None and ours != theirs:
        raise OptionError(
            f"kvcalib's {own_flag} and the launch line disagree: {ours} against {theirs}.",
            "Give it in one place.",
        )
    return ours if theirs is None else theirs


def _named(
    own_flag: str, ours: str | None, given: Mapping[Setting, LineFlag], setting: Setting
) -> str | None:
    """Two spellings of one cache or backend do not clash."""

    def plain(name: str | None) -> str | None:
        return name and name.lower().replace("-", "_").removesuffix("_e4m3")

    theirs = _value(given.get(setting))
    return theirs if plain(ours) == plain(theirs) else _agreed(own_flag, ours, theirs)


def _backend(engine: str, name: str | None) -> str | None:
    return None if engine == "vllm" and name and name.lower() == "auto" else name


def _value(flag: LineFlag | None) -> str | None:
    if flag and (len(flag.values) != 1 or not flag.values[0]):
        raise OptionError(f"{flag.spelling} takes one value.", CORRECT_LINE)
    return _shown(flag)[0] if flag else None


def _shown(flag: LineFlag) -> list[str]:
    """A setting's values go into messages and results, so none may be hidden."""
    words = [word for word in flag.values if isinstance(word, str)]
    if len(words) < len(flag.values):
        raise OptionError(f"{flag.spelling} cannot take that value.", CORRECT_LINE)
    return words


def _trust(ours: bool, flag: LineFlag | None) -> bool:
    """This is the engine's leave to run the checkpoint's code. It gives kvcalib none."""
    if flag is None:
        return ours
    if flag.values:
        raise OptionError(f"{flag.spelling} takes no value.", CORRECT_LINE)
    return bool(_agreed("--trust-remote-code", ours or None, not flag.name.startswith("--no-")))


def _skipped(flag: LineFlag | None) -> tuple[tuple[int, ...] | None, tuple[str, ...]]:
    """The layers' numbers, and the other words."""
    if flag is None:
        return None, ()
    if not flag.values:
        raise OptionError(f"{flag.spelling} names no layer.", CORRECT_LINE)
    words = _shown(flag)
    numbers = {int(word) for word in words if _LAYER.fullmatch(word)}
    return tuple(sorted(numbers)), tuple(word for word in words if not _LAYER.fullmatch(word))


def _length(engine: str, flag: LineFlag | None) -> int | None:
    if engine == "vllm" and (_value(flag) or "").lower() in ("-1", "auto"):
        return AUTO_LENGTH
    return _count(flag, DIALECTS[engine].units, f" that {TITLES[engine]} reads")


def _count(flag: LineFlag | None, units: Mapping[str, int], reader: str = "") -> int | None:
    if flag is None:
        return None
    text = _value(flag) or ""
    with suppress(ValueError):
        if (count := size_of(text, units)) > 0:
            return count
    raise OptionError(
        f"{flag.spelling} is {text!r:.80}, not a count{reader}.",
        "Give a whole number of at least 1.",
    )
