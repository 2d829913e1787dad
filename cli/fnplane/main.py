"""The entry point of the `fnplane` command, which assembles the command groups."""

import atexit
import gc
from typing import Annotated

import typer

from fnplane.commands import (
    account,
    admin,
    cluster,
    deploy,
    doctor,
    functions,
    invoke,
    key,
    login,
    logs,
    secret,
    server,
    task,
    usage,
)
from fnplane.commands.context import contexts_app

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


def _add_group(name: str, help: str, *parts: typer.Typer) -> None:
    group = typer.Typer(no_args_is_help=True, help=help)
    for part in parts:
        group.add_typer(part)
    app.add_typer(group, name=name)


for top_level in (
    deploy.app,
    invoke.app,
    logs.app,
    functions.app,
    functions.changes_app,
    usage.app,
    login.app,
    doctor.app,
    server.app,
    admin.app,
):
    app.add_typer(top_level)
_add_group("task", "Run and manage tasks, which are batch jobs.", task.run_app, task.app)
_add_group("key", "Manage API keys.", key.app)
_add_group("secret", "Manage the secrets of functions and tasks.", secret.app)
_add_group("cluster", "Manage the clusters that run functions.", cluster.app, cluster.registration_app)
_add_group("account", "Manage the accounts that share a control plane.", account.app)
_add_group("context", "Manage the control planes that you have logged in to.", contexts_app)


def _print_version(requested: bool) -> None:
    if requested:
        from importlib.metadata import version

        typer.echo(f"fnplane {version('fnplane')}")
        raise typer.Exit


@app.callback()
def fnplane(
    version: Annotated[
        bool, typer.Option("--version", help="Print fnplane's version.", callback=_print_version)
    ] = False,
) -> None:
    """Serverless GPU functions on your own machines. Begin with `fnplane up`, or `fnplane login`.

    Each option of the commands that run fnplane itself can also be set as a variable, FNPLANE_<NAME>.
    """
    gc.set_threshold(20_000)  # Collect less often: imports and call relaying create few reference cycles.
    atexit.register(gc.freeze)  # Skip garbage collection at exit, which takes a fifth of a short command's time.
