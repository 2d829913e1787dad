"""Helpers for the commands that call the API: their shared options, their client, and their exit codes."""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer
from typer.core import TyperCommand

from fnplane.commands import output
from fnplane.commands.options import AllowPlaintext, CaFile, Server, flag, option

if TYPE_CHECKING:
    from fnplane.client import Client, Function, Version

T = TypeVar("T")

_CLIENT_OPTIONS_KEY, _JSON_KEY = "fnplane.client_options", "fnplane.json"


def complete_context_names() -> list[str]:
    from fnplane.client import Error, contexts

    try:
        return [contexts.LOCAL, *contexts.load().contexts]
    except Error:
        return []


def _complete_function_names(context: typer.Context) -> list[str]:
    from fnplane.client import Client, Error

    options: dict[str, Any] = {name: context.params.get(name) for name in ("server", "plane", "data_dir", "account")}
    try:
        with Client(**options) as client:
            return [function.name for function in client.functions()]
    except Error:
        return []


FunctionName = Annotated[
    str, typer.Argument(metavar="FUNCTION", help="The function's name or id.", autocompletion=_complete_function_names)
]
VersionId = Annotated[str | None, option("A version: an id prefix, or `latest`.", "ID", "--version", "-v")]


def _declare_shared_options(
    json: Annotated[bool, flag("--json", "Print JSON, for scripts.")] = False,
    plane: Annotated[
        str | None, typer.Option(help="Use this saved context.", metavar="NAME", autocompletion=complete_context_names)
    ] = None,
    server: Server = None,
    data_dir: Annotated[Path | None, option("Use the local `fnplane up` that has this data directory.", "DIR")] = None,
    account: Annotated[str | None, option("The account to act for (admins only).", "ID")] = None,
    ca_file: CaFile = None,
    allow_plaintext: AllowPlaintext = None,
) -> None:
    """Declare the options, such as `--server`, that all the commands which call the API have in common.

    This function is never called. Typer only reads its parameters.
    """


@cache
def _shared_options() -> list[Any]:
    """Return the options that all the commands which call the API have in common, such as `--server`.

    The result is cached to speed up start-up. Every run of `fnplane` builds all the commands, and would otherwise build
    these options again for each one.
    """
    holder = typer.Typer(add_completion=False)
    holder.command()(_declare_shared_options)
    return typer.main.get_command(holder).params


class ErrorReportingCommand(TyperCommand):
    """A command that turns a `fnplane.client.Error` into a message and an exit code for that kind of error."""

    def invoke(self, ctx: Any) -> Any:
        from fnplane import client

        try:
            return super().invoke(ctx)
        except client.NotFound as error:
            output.fail(str(error), 3)
        except client.Unauthenticated as error:
            output.fail(str(error) if "login" in f"{error} {self.name}" else f"{error} Try `fnplane login`.", 4)
        except client.Forbidden as error:
            output.fail(str(error), 4)
        except client.Unreachable as error:
            output.fail(f"{error} `fnplane doctor` says more.", 5)
        except (client.Unavailable, client.TimedOut) as error:
            output.fail(str(error), 5)
        except client.Error as error:
            output.fail(str(error))


class ApiCommand(ErrorReportingCommand):
    """The Typer command class for commands that call the API.

    Pass it as `cls` to `app.command` to give a command the shared options, such as `--server` and `--json`. The helpers
    `connect` and `wants_json` then read their values.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.params = [*self.params, *_shared_options()]

    def invoke(self, ctx: Any) -> Any:
        options = {shared.name: ctx.params.pop(shared.name) for shared in _shared_options()}
        ctx.meta.update({_JSON_KEY: options.pop("json"), _CLIENT_OPTIONS_KEY: options})
        return super().invoke(ctx)


def client_options(context: typer.Context) -> dict[str, Any]:
    """Return the values of options such as `--server`, as keyword arguments for `Client` or `AsyncClient`."""
    return dict(context.meta[_CLIENT_OPTIONS_KEY])


def connect(context: typer.Context) -> "Client":
    """Return a client for the selected control plane. The client is closed when the command ends."""
    from fnplane.client import Client

    return context.with_resource(Client(**client_options(context)))


def wants_json(context: typer.Context) -> bool:
    return bool(context.meta[_JSON_KEY])


def report(context: typer.Context, document: Any, message: str) -> None:
    """Print a command's result: `document` with `--json`, and `message` otherwise."""
    output.print_json(document) if wants_json(context) else output.print_line(message)


def list_or_empty(fetch: Callable[[], list[T]]) -> list[T]:
    """Return `fetch()`, or an empty list if the API responds with Forbidden or NotFound.

    Use this for details that a command can do without. The API withholds some details if the credential lacks a scope,
    or if the function belongs to another account.
    """
    from fnplane.client import Forbidden, NotFound

    try:
        return fetch()
    except (Forbidden, NotFound):
        return []


def active_versions(function: "Function") -> "list[Version]":
    """Return a function's deployed versions or, if no version is deployed, its latest version."""
    return [version for version in function.versions if version.status != "INACTIVE"] or [function.latest]
