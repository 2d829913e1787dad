"""How the commands that take settings are run."""

from collections.abc import Coroutine
from typing import Any

import typer


def without(argument: str, context: typer.Context) -> dict[str, Any]:
    return {name: value for name, value in context.params.items() if name != argument}


def run_to_end(command: Coroutine[Any, Any, None]) -> None:
    import uvloop

    from fnplane_core.errors import DomainError, Misconfigured

    try:
        uvloop.run(command)
    except (Misconfigured, DomainError) as error:
        typer.echo(f"fnplane: {error}", err=True)
        raise typer.Exit(1) from None
