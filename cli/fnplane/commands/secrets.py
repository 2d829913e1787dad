"""The `fnplane secret` commands.

A secret's value is never an argument, because other users and the shell's history would see it.
"""

import sys
from typing import TYPE_CHECKING, Annotated

import typer

from fnplane.commands import output
from fnplane.commands.calls import read_given
from fnplane.commands.options import argument, flag, option
from fnplane.commands.output import short
from fnplane.commands.remote import FunctionName, Remote, VersionId, connect, live, report, wants_json

if TYPE_CHECKING:
    from fnplane.client import Client, Task, Version

app = typer.Typer()

IsTask = Annotated[bool, flag("--task", "The name is that of a task, not a function.")]


def secret_in(source: str) -> str:
    """Read a secret from `@FILE` or `-`, without the final newline and byte-order mark that editors add."""
    try:
        return read_given(source).decode("utf-8-sig").removesuffix("\n").removesuffix("\r")
    except UnicodeDecodeError:
        output.fail("A secret must be text in UTF-8.")


def ask_secret(prompt: str) -> str:
    """Prompt for a secret without echoing it, or read it from standard input if that is not a terminal."""
    return str(typer.prompt(prompt, hide_input=True, err=True)) if sys.stdin.isatty() else secret_in("-")


def _holders(client: "Client", name: str, version: str | None, is_task: bool) -> "list[Version | Task]":
    """Return the task, the chosen version, or else the function's deployed versions."""
    if is_task:
        return [client.task(name)]
    function = client.function(name)
    return [client.describe(it) for it in ([function.version(version)] if version else live(function))]


@app.command("set", cls=Remote)
def set_secret(
    context: typer.Context,
    name: FunctionName,
    secret: Annotated[str, argument("The secret's name.", "SECRET")],
    file: Annotated[
        str | None, option("Read the value from this file. Default: a prompt or standard input.", "FILE", "--file")
    ] = None,
    version: VersionId = None,
    task: IsTask = False,
) -> None:
    """Add or replace a secret of a function's deployed versions. Instances receive it without a restart."""
    if "=" in secret:
        raise typer.BadParameter("Give only the secret's name. Its value is asked for, piped, or in --file.")
    client = connect(context)
    holders = _holders(client, name, version, task)
    value = secret_in(f"@{file}") if file else ask_secret(f"Value of {secret}")
    if not value.strip():
        output.fail("No value was given.", 2)
    # A version without secrets may reject the change, so try those first.
    for holder in sorted(holders, key=lambda it: bool(it.secrets)):
        client.set_secrets(holder, {secret: value})
    where = ", ".join(it.id[:8] for it in holders)
    report(context, {"name": secret, "of": [it.id for it in holders]}, f"Set {secret} of {holders[0].name} ({where}).")


@app.command("list", cls=Remote)
def list_secrets(context: typer.Context, name: FunctionName, version: VersionId = None, task: IsTask = False) -> None:
    """List the names of a function's or task's secrets. Values cannot be read back."""
    held = [(secret, it.id) for it in _holders(connect(context), name, version, task) for secret in it.secrets]
    if wants_json(context):
        output.print_json([{"name": secret, "of": id} for secret, id in held])
    else:
        rows = [(secret, short(id)) for secret, id in held]
        output.table(("NAME", "TASK" if task else "VERSION"), rows, f"{name} has no secrets.")
