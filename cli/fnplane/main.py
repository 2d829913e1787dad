"""The command line. Each command imports what it needs when it runs, so that `--help` is quick.

An option defaults to None, which leaves the matter to its `FNPLANE_` variable and then to the setting's default.
"""

from collections.abc import Coroutine
from pathlib import Path
from typing import Annotated, Any

import typer

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


@app.callback()
def fnplane() -> None:
    """Serverless GPU functions on your own machines. Each option is also a variable, FNPLANE_<NAME>."""


def option(help: str, metavar: str | None = None) -> Any:
    return typer.Option(help=help, metavar=metavar, show_default=False)


def flag(name: str, help: str) -> Any:
    return typer.Option(name, help=help, show_default=False)


@app.command()
def up(
    context: typer.Context,
    data_dir: Annotated[Path | None, option("Where all is kept; by default ~/.local/share/fnplane.", "DIR")] = None,
    host: Annotated[str | None, option("The address to listen on; by default 127.0.0.1.", "ADDRESS")] = None,
    port: Annotated[int | None, option("By default 8080; 0 takes any free one.", "PORT")] = None,
    demo: Annotated[bool | None, flag("--demo", "Deploy an example function and call it.")] = None,
    fake_gpus: Annotated[str | None, option("Offer GPUs that are not there, such as H100=8.", "NAME=N")] = None,
    gpus: Annotated[str | None, option("Offer only these of the machine's GPUs, such as 0,1.", "LIST")] = None,
    keep_instances: Annotated[bool | None, flag("--keep-instances", "On exit, leave functions running.")] = None,
    allow_process: Annotated[bool | None, flag("--allow-process", "Run process:// functions off loopback.")] = None,
    allow_plaintext: Annotated[bool | None, flag("--allow-plaintext", "Serve without TLS off loopback.")] = None,
) -> None:
    """Run the whole platform in this process, with this machine as the cluster "local"."""
    from fnplane.up import run

    _run(run(context.params))


def _run(command: Coroutine[Any, Any, None]) -> None:
    import uvloop

    from fnplane_core.errors import DomainError, Misconfigured

    try:
        uvloop.run(command)
    except (Misconfigured, DomainError) as error:
        typer.echo(f"fnplane: {error}", err=True)
        raise typer.Exit(1) from None
