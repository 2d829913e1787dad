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

A `TIME` looks like `90s`, `1h30m` or `7d`. The options of server commands, such as `up`, are also
[settings](settings.md). [Log in and use the command](../how-to/command.md) covers contexts (saved logins), output and
exit codes. These options go directly after `fnplane`:
"""
_MIN_COMMANDS_TO_SHARE = 3
"""If at least this many commands have the same parameter, the page describes it only once, at the top."""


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
        "Several commands take these, so they are described only here:",
        bullets(sorted(shared)),
        *(block for name, command in commands.items() for block in _section(name, command, own[name], shared)),
    )


def _visible_commands(group: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    """Yield `(full name, command)` for each command and command group that `--help` lists."""
    for name, command in group.commands.items():
        if not command.hidden:
            yield f"{prefix} {name}", command
            if isinstance(command, TyperGroup):
                yield from _visible_commands(command, f"{prefix} {name}")


def _own_parameters(command: Any, client_options: list[str]) -> list[Any]:
    """Return the arguments and options to list in a command's section of the page.

    Hidden ones are left out. For a command that calls the API, so are the options that all such commands share, such as
    `--server`.
    """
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
    """Return the page's entry for a parameter: its names, its help text and its default.

    The default is not added if the help text already mentions one.
    """
    text = escape(parameter.help)
    if parameter.default not in (None, False) and "default" not in text.lower():
        text += f" Default: `{parameter.default}`."
    return f"`{_name(parameter)}`: {text}"
