"""The command line, put together from `commands`."""

import atexit
import gc
import sys
from typing import Annotated

import typer

from fnplane.commands import (
    accounts,
    calls,
    changes,
    clusters,
    doctor,
    functions,
    joining,
    keys,
    launching,
    login,
    logs,
    processes,
    secrets,
    storage,
    tasks,
    usage,
)
from fnplane.rollout import commands as rollout

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


def _group(name: str, help: str, *parts: typer.Typer) -> None:
    group = typer.Typer(no_args_is_help=True, help=help)
    for part in parts:
        group.add_typer(part)
    app.add_typer(group, name=name)


for module in (rollout, calls, logs, functions, changes, usage, login, doctor, processes, storage):
    app.add_typer(module.app)
_group("task", "Batch jobs, which run once to their end.", launching.app, tasks.app)
_group("key", "API keys, for programs.", keys.app)
_group("secret", "The secrets of functions and tasks.", secrets.app)
_group("cluster", "The machines that run functions.", clusters.app, joining.app)
_group("account", "The teams that share a plane.", accounts.app)
_group("context", "The planes that you have logged in to.", login.contexts_app)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        typer.echo(f"fnplane {version('fnplane')}")
        raise typer.Exit


@app.callback()
def fnplane(
    version: Annotated[bool, typer.Option("--version", help="Print the release.", callback=_print_version)] = False,
) -> None:
    """Serverless GPU functions on your own machines. Begin with `fnplane up`, or `fnplane login`.

    Each option of the commands that run fnplane itself is also a variable, FNPLANE_<NAME>.
    """
    gc.set_threshold(20_000)  # Neither importing nor relaying leaves cycles, so looking for them often is waste.
    atexit.register(gc.freeze)  # Taking the modules apart, for a process that is ending, is a fifth of a short command.
    sys.modules.setdefault("httpx._main", None)  # type: ignore[arg-type] # Its command would load Rich and Pygments.
