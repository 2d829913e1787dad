"""Generates the commands page from the Typer app."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from typer.core import TyperArgument, TyperGroup
from typer.main import get_command

from docs.generate.markdown import bullets, escape, page, paragraph
from fnplane.commands.common import ApiCommand
from fnplane.main import app

_INTRODUCTION = """
This page lists the commands of `fnplane`, with their arguments and options. `--help` prints the same for one command:

```sh
fnplane task run --help
```

A `TIME` looks like `90s`, `1h30m` or `7d`. The options of the commands that run fnplane itself are also
[settings](settings.md). [Log in and use the command](../how-to/command.md) covers contexts, output and exit codes.
These options go before any command:
"""
_MIN_COMMANDS_TO_SHARE = 3
"""How many commands must have a parameter for it to be described once, at the top of the page."""


def render() -> str:
    root = get_command(app)
    commands = dict(_visible_commands(root, "fnplane"))
    client_options = [_entry(parameter) for parameter in ApiCommand("holder").params]
    own = {name: _own_parameters(command, client_options) for name, command in commands.items()}
    counts = Counter(_entry(parameter) for parameters in own.values() for parameter in parameters)
    shared = [entry for entry, count in counts.items() if count >= _MIN_COMMANDS_TO_SHARE]
    return page(
        "Commands",
        _INTRODUCTION,
        bullets(map(_entry, root.params)),
        "## Client options",
        "A command that is marked with `[CLIENT-OPTIONS]` calls a control plane, and takes all of these:",
        bullets(client_options),
        "## Shared arguments and options",
        "Where a command names one of these without describing it, it has this meaning:",
        bullets(sorted(shared)),
        *(block for name, command in commands.items() for block in _section(name, command, own[name], shared)),
    )


def _visible_commands(group: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    """Yield the full name of each command and group that `--help` lists, with the command."""
    for name, command in group.commands.items():
        if not command.hidden:
            yield f"{prefix} {name}", command
            if isinstance(command, TyperGroup):
                yield from _visible_commands(command, f"{prefix} {name}")


def _own_parameters(command: Any, client_options: list[str]) -> list[Any]:
    """Return a command's visible arguments and options, without the client options if it takes them all."""
    omitted = client_options if isinstance(command, ApiCommand) else []
    return [parameter for parameter in command.params if not parameter.hidden and _entry(parameter) not in omitted]


def _section(name: str, command: Any, parameters: list[Any], shared: list[str]) -> Iterator[str]:
    arguments = [_usage(it) for it in parameters if isinstance(it, TyperArgument)]
    usage = [*arguments, *(["[CLIENT-OPTIONS]"] if isinstance(command, ApiCommand) else [])]
    named = [f"`{it.opts[0]}`" for it in parameters if _entry(it) in shared and not isinstance(it, TyperArgument)]
    yield f"{'#' * len(name.split())} `{' '.join([name, *usage])}`"
    yield paragraph(escape(command.help))
    described = [entry for entry in map(_entry, parameters) if entry not in shared]
    yield bullets([*described, *([f"Shared: {', '.join(named)}."] if named else [])])


def _usage(argument: Any) -> str:
    name = _name(argument) + ("..." if argument.nargs == -1 else "")
    return name if argument.required else f"[{name}]"


def _name(parameter: Any) -> str:
    if isinstance(parameter, TyperArgument):
        return str(parameter.metavar or parameter.name).upper()
    value = "" if parameter.is_flag else f" {parameter.metavar or 'VALUE'}"
    return "/".join([*parameter.opts, *parameter.secondary_opts]) + value


def _entry(parameter: Any) -> str:
    """Return a parameter's names and help text, with its default unless the text gives that."""
    text = escape(parameter.help)
    if parameter.default not in (None, False) and "default" not in text.lower():
        text += f" Default: `{parameter.default}`."
    return f"`{_name(parameter)}`: {text}"
