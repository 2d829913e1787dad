"""The entry point of the `fnplane` command, which assembles the command groups."""

import atexit
import gc
import io
import sys
from typing import Annotated

import typer

from fnplane.commands import (
    account,
    admin,
    browse,
    cluster,
    context,
    deploy,
    doctor,
    down,
    functions,
    init,
    invoke,
    key,
    login,
    logs,
    prune,
    registry,
    rollout,
    secret,
    server,
    share,
    status,
    task,
    usage,
)

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


for top_level in (
    init.app,
    deploy.app,
    invoke.app,
    browse.app,
    logs.app,
    status.app,
    functions.app,
    share.app,
    usage.app,
    prune.app,
    login.app,
    doctor.app,
    server.app,
    down.app,
    admin.app,
):
    app.add_typer(top_level)
app.add_typer(rollout.app, name="rollout", help="Follow, promote or abandon rollouts.", no_args_is_help=True)
app.add_typer(task.app, name="task", help="Run and manage tasks, which are batch jobs.", no_args_is_help=True)
app.add_typer(key.app, name="key", help="Manage API keys.", no_args_is_help=True)
app.add_typer(secret.app, name="secret", help="Manage the secrets of functions and tasks.", no_args_is_help=True)
app.add_typer(registry.app, name="registry", help="Manage the credentials of private registries.", no_args_is_help=True)
app.add_typer(cluster.app, name="cluster", help="Manage the clusters that run functions.", no_args_is_help=True)
app.add_typer(account.app, name="account", help="Manage the accounts that share a control plane.", no_args_is_help=True)
app.add_typer(
    context.app, name="context", help="Manage the control planes that you have logged in to.", no_args_is_help=True
)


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

    The options of server commands, such as `up`, can also be set as environment variables, FNPLANE_<NAME>.
    """
    gc.set_threshold(20_000)  # Collect less often: imports and call relaying create few reference cycles.
    atexit.register(gc.freeze)  # Skip garbage collection at exit, which takes a fifth of a short command's time.
    if sys.platform == "win32" and isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A pipe uses a legacy code page, not Unicode.
