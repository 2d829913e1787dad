"""Runs the commands that start or administer fnplane's own processes, most of which need Linux."""

import sys
from collections.abc import Coroutine
from typing import Any

import typer
from typer.core import TyperCommand

from fnplane.commands import output


def require_linux(command: str) -> None:
    """Exit with an error unless this machine runs Linux.

    The packages that commands such as `fnplane up` need are installed only on Linux.
    """
    if sys.platform != "linux":
        output.fail(
            f"`fnplane {command}` needs Linux. Run it on a Linux machine, or in WSL or a virtual machine. "
            "To use a control plane from here, run `fnplane login`."
        )


class LinuxCommand(TyperCommand):
    """A command that needs Linux.

    On any other system it exits with an error message, before it imports the Linux-only code that implements it.
    """

    def invoke(self, ctx: Any) -> Any:
        require_linux(ctx.command_path.removeprefix(ctx.find_root().command_path).strip())
        return super().invoke(ctx)


def params_except(argument: str, context: typer.Context) -> dict[str, Any]:
    """Return a command's options by name, for use as overrides of the command's settings.

    The command's positional argument is not a setting, so it is left out. `argument` gives its name.
    """
    return {name: value for name, value in context.params.items() if name != argument}


def run_async(command: Coroutine[Any, Any, None]) -> None:
    """Run a command's coroutine.

    If it raises `Misconfigured` or a `DomainError`, print the error in one line and exit with status 1.
    """
    from fnplane_contracts.errors import DomainError, Misconfigured

    if sys.platform == "linux":
        from uvloop import run
    else:
        from asyncio import run

    try:
        run(command)
    except (Misconfigured, DomainError) as error:
        typer.echo(f"fnplane: {error}", err=True)
        raise typer.Exit(1) from None
