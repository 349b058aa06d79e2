"""The --help pages. typer's own put `<bool>` beside switches, and take long to import."""

from collections import defaultdict
from typing import Any

from typer.core import TyperCommand, TyperGroup


class Command(TyperCommand):
    def format_help(self, ctx: Any, formatter: Any) -> None:
        _write_page(self, ctx, formatter, {})


class Group(TyperGroup):
    def format_help(self, ctx: Any, formatter: Any) -> None:
        commands = {name: command.help or "" for name, command in self.commands.items()}
        _write_page(self, ctx, formatter, commands)


def _write_page(command: Any, context: Any, formatter: Any, commands: dict[str, str]) -> None:
    sections: dict[str, list[tuple[str, str]]] = defaultdict(list)
    usage, rest = [], []
    if commands:
        sections["Commands"] += commands.items()
        usage.append("COMMAND")
    for parameter in command.get_params(context):
        if parameter.param_type_name == "argument":
            name = parameter.name.upper()
            sections["Arguments"].append((name, parameter.help))
            if parameter.nargs == -1:
                rest.append(f"[-- {name}]")
            else:
                usage.append(name if parameter.required else f"[{name}]")
        else:
            names = ", ".join([*parameter.opts, *parameter.secondary_opts])
            term = f"{names} {parameter.metavar}" if parameter.metavar else names
            sections[parameter.rich_help_panel or "Options"].append((term, parameter.help))

    formatter.write_usage(context.command_path, " ".join([*usage, "[OPTIONS]", *rest]))
    formatter.write_paragraph()
    formatter.write_text(command.help)
    for title, rows in sections.items():
        with formatter.section(title):
            formatter.write_dl(rows)
