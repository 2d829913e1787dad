"""The `fnplane secret` commands.

They never take a secret's value as a command-line argument, because it would show in the process list and in the
shell's history.
"""

from typing import TYPE_CHECKING, Annotated

import typer

from fnplane.commands import output
from fnplane.commands.common import ApiCommand, FunctionName, VersionId, active_versions, connect, report, wants_json
from fnplane.commands.options import argument, flag, option, prompt_secret, read_secret
from fnplane.commands.output import short_id

if TYPE_CHECKING:
    from fnplane.client import Client, Task, Version

app = typer.Typer()

IsTask = Annotated[bool, flag("--task", "Treat FUNCTION as a task's name.")]


def _secret_owners(client: "Client", name: str, version: str | None, is_task: bool) -> "list[Version | Task]":
    """Return the task or the function versions whose secrets a command should act on.

    With `is_task`, that is the task `name`. Otherwise it is the given `version` of the function `name`. If no version
    is given, it is the function's deployed versions, or its latest version if none is deployed.
    """
    if is_task:
        return [client.task(name)]
    function = client.function(name)
    return [client.describe(it) for it in ([function.version(version)] if version else active_versions(function))]


@app.command("set", cls=ApiCommand)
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
    owners = _secret_owners(client, name, version, task)
    value = read_secret(f"@{file}") if file else prompt_secret(f"Value of {secret}")
    if not value.strip():
        output.fail("No value was given.", 2)
    # A version without secrets may reject the change, so try those first.
    for owner in sorted(owners, key=lambda it: bool(it.secrets)):
        client.set_secrets(owner, {secret: value})
    owner_ids = ", ".join(it.id[:8] for it in owners)
    report(
        context, {"name": secret, "of": [it.id for it in owners]}, f"Set {secret} of {owners[0].name} ({owner_ids})."
    )


@app.command("list", cls=ApiCommand)
def list_secrets(context: typer.Context, name: FunctionName, version: VersionId = None, task: IsTask = False) -> None:
    """List the names of a function's or task's secrets. Values cannot be read back."""
    entries = [(secret, it.id) for it in _secret_owners(connect(context), name, version, task) for secret in it.secrets]
    if wants_json(context):
        output.print_json([{"name": secret, "of": id} for secret, id in entries])
    else:
        rows = [(secret, short_id(id)) for secret, id in entries]
        output.print_table(("NAME", "TASK" if task else "VERSION"), rows, f"{name} has no secrets.")
