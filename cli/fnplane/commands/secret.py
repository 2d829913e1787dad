"""The `fnplane secret` commands.

They never take a secret's value as a command-line argument, because it would show in the process list and in the
shell's history.
"""

from typing import TYPE_CHECKING, Annotated

import typer

from fnplane.commands import output
from fnplane.commands.common import ApiCommand, FunctionName, connect, report, wants_json
from fnplane.commands.options import argument, flag, option, prompt_secret, read_secret

if TYPE_CHECKING:
    from fnplane.client import Client, Task, Version

app = typer.Typer()

SecretName = Annotated[str, argument("The secret's name.", "SECRET")]
OneVersion = Annotated[str | None, option("Only this version: an id prefix, or `latest`.", "ID", "--version", "-v")]
IsTask = Annotated[bool, flag("--task", "Treat FUNCTION as a task's name.")]


def _version_or_task(client: "Client", name: str, version: str | None, is_task: bool) -> "Version | Task | None":
    """Return the task or the version that the options select, or None if they select the whole function."""
    if is_task:
        return client.task(name)
    return client.describe(client.function(name).version(version)) if version else None


def _check_name(secret: str) -> None:
    from pydantic import TypeAdapter

    from fnplane_contracts import definitions

    if "=" in secret:
        raise typer.BadParameter("Give only the secret's name. Its value is asked for, piped, or in --file.")
    if not TypeAdapter(definitions.SecretName).validator.isinstance_python(secret):
        raise typer.BadParameter(
            "A secret's name has up to 48 letters, digits, `_`, `.` and `-`, and starts with a letter or digit."
        )


def _read_value(secret: str, file: str | None) -> str:
    value = read_secret(f"@{file}") if file else prompt_secret(f"Value of {secret}")
    if not value.strip():
        output.fail("No value was given.", 2)
    return value


@app.command("set", cls=ApiCommand)
def set_secret(
    context: typer.Context,
    name: FunctionName,
    secret: SecretName,
    file: Annotated[
        str | None, option("Read the value from this file. Default: a prompt or standard input.", "FILE", "--file")
    ] = None,
    version: OneVersion = None,
    task: IsTask = False,
) -> None:
    """Add or replace a function's secret. No deploy or rollback brings the replaced value back.

    If the secret is an environment variable, the instances are replaced one at a time. Otherwise their secrets file
    changes while they run.
    """
    _check_name(secret)
    client = connect(context)
    if owner := _version_or_task(client, name, version, task):
        client.set_secrets(owner, {secret: _read_value(secret, file)})
        title, ids = owner.name, [owner.id]
        is_variable = secret in (owner.raw.get("secretEnvironment") or ())
    else:
        function = client.function(name)
        client.set_secrets(function, {secret: _read_value(secret, file)})
        stored = [it for it in client.secrets(function) if it.name == secret]
        title, ids = function.name, [id for it in stored for id in it.version_ids]
        is_variable = any(it.is_variable for it in stored)
    message = f"Set {secret} of {title} ({', '.join(id[:8] for id in ids)}). {_effect(is_variable, task)}"
    report(context, {"name": secret, "of": ids, "isVariable": is_variable}, message)


def _effect(is_variable: bool, is_task: bool) -> str:
    if is_task:
        return "If the task has started, only its secrets file changes."
    if is_variable:
        return "Running instances are replaced one at a time."
    return (
        "It is only in the secrets file. To make it an environment variable too, list it under `secrets:` and deploy."
    )


@app.command("unset", cls=ApiCommand)
def unset_secret(context: typer.Context, name: FunctionName, secret: SecretName) -> None:
    """Remove a function's secret. If `secrets:` lists it, first take it out there and deploy."""
    _check_name(secret)
    client = connect(context)
    function = client.function(name)
    client.unset_secret(function, secret)
    report(context, {"name": secret, "functionId": function.id}, f"Removed {secret} from {function.name}.")


@app.command("list", cls=ApiCommand)
def list_secrets(context: typer.Context, name: FunctionName, version: OneVersion = None, task: IsTask = False) -> None:
    """List the names of a function's or task's secrets. Values cannot be read back."""
    client = connect(context)
    if owner := _version_or_task(client, name, version, task):
        variables = owner.raw.get("secretEnvironment") or ()
        secrets = [(secret, [owner.id], secret in variables) for secret in owner.secrets]
    else:
        secrets = [(it.name, it.version_ids, it.is_variable) for it in client.secrets(name)]
    if wants_json(context):
        output.print_json(  # `of` is null for a secret that is only kept for a rollback.
            [
                {"name": secret, "of": id, "isVariable": is_variable}
                for secret, ids, is_variable in secrets
                for id in ids or (None,)
            ]
        )
    else:
        rows = [
            (secret, ", ".join(id[:8] for id in ids), _form(bool(ids), is_variable))
            for secret, ids, is_variable in secrets
        ]
        output.print_table(("NAME", "TASK" if task else "VERSION", "GIVEN AS"), rows, f"{name} has no secrets.")


def _form(is_used: bool, is_variable: bool) -> str:
    if not is_used:
        return "kept for a rollback"
    return "variable and file" if is_variable else "file"
