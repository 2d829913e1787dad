"""Runs the async implementations of the server and admin commands."""

from collections.abc import Coroutine
from typing import Any

import typer


def params_except(argument: str, context: typer.Context) -> dict[str, Any]:
    """Return the command's parameters without its positional `argument`, leaving those that are settings."""
    return {name: value for name, value in context.params.items() if name != argument}


def run_async(command: Coroutine[Any, Any, None]) -> None:
    """Run a command on uvloop. Report a configuration or domain error in one line, and exit with status 1."""
    import uvloop

    from fnplane_contracts.errors import DomainError, Misconfigured

    try:
        uvloop.run(command)
    except (Misconfigured, DomainError) as error:
        typer.echo(f"fnplane: {error}", err=True)
        raise typer.Exit(1) from None
