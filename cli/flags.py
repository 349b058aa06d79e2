"""A command's flags, made from its options model so that each is defined once."""

import inspect
from collections.abc import Iterator
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin

import typer
from pydantic.fields import FieldInfo

from kvcalib.options import Argument, Flag, Options, marker

_PANELS = ("Output", "Data", "Scales", "Engine", "Verdict", "Running")
_JSON = Flag("Output", "Print one JSON object on stdout.", names=("--json",))


def signature(options: type[Options] | None) -> inspect.Signature:
    """What typer reads. A flag that is not given is None, so that a recipe can fill it."""
    return inspect.Signature([*_arguments(options), *_flags(options)] if options else [])


def _arguments(options: type[Options]) -> Iterator[inspect.Parameter]:
    for name, field in options.public().items():
        if (argument := marker(field, Argument)) is None:
            continue
        place, kind = typer.Argument(help=argument.help), inspect.Parameter.KEYWORD_ONLY
        if field.is_required():
            yield inspect.Parameter(name, kind, annotation=Annotated[str, place])
        else:  # it takes the remaining words
            rest = Annotated[list[str] | None, place]
            yield inspect.Parameter(name, kind, default=None, annotation=rest)


def _flags(options: type[Options]) -> Iterator[inspect.Parameter]:
    fields = options.public() | {"as_json": FieldInfo.from_annotation(Annotated[bool, _JSON])}  # type: ignore[arg-type]
    flags = {name: flag for name, field in fields.items() if (flag := marker(field, Flag))}
    for name, flag in sorted(flags.items(), key=lambda item: _PANELS.index(item[1].panel)):
        kind = _parsed_as(fields[name].annotation)
        option = typer.Option(
            *(flag.names or [f"--{name.replace('_', '-')}"]),
            help=flag.help + _default(fields[name].default),
            metavar=flag.metavar,
            rich_help_panel=flag.panel,
            show_default=False,
        )
        annotation = Annotated[kind | None, option]  # type: ignore[valid-type]
        yield inspect.Parameter(
            name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
        )


def _parsed_as(annotation: Any) -> Any:
    """A number, a switch, text, or a list of one of these. The model checks the rest."""
    origin, inner = get_origin(annotation), get_args(annotation)
    if origin is tuple:
        return list[_parsed_as(inner[0])]  # type: ignore[misc]
    if origin in (Annotated, Union, UnionType):
        return _parsed_as(inner[0])
    return annotation if annotation in (bool, int, float) else str


def _default(value: object) -> str:
    value = ", ".join(value) if isinstance(value, tuple) else value
    shown = type(value) in (int, float, str) and value != ""
    return f" Default: {value}." if shown else ""
