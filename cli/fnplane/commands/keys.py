"""The `fnplane key` commands, which manage API keys."""

from datetime import UTC, datetime, timedelta
from typing import Annotated

import typer

from fnplane.commands import output
from fnplane.commands.options import argument, duration_option, listed, option
from fnplane.commands.remote import Remote, connect, report, wants_json

app = typer.Typer()

_TO_CALL = ["invoke_function", "list_functions", "queue_details"]
_TO_READ = ["list_functions", "list_functions_details", "list_tasks", "task_details", "list_events", "list_results"]
_TO_CHANGE = ["register_function", "update_function", "delete_function", "deploy_function", "update_secrets"]
_ROLES = {
    "call": _TO_CALL,
    "read": _TO_READ,
    "deploy": [*_TO_CALL, *_TO_READ, *_TO_CHANGE, "launch_task", "cancel_task", "delete_task"],
}

Owner = Annotated[str | None, option("The keys' owner, who may have up to 8. Default: a shared owner.", "NAME")]


def _of(owner: str | None) -> dict[str, str]:
    return {"owner": owner} if owner else {}


@app.command(cls=Remote)
def create(
    context: typer.Context,
    name: Annotated[str, argument("A name that says what the key is for.", "NAME")],
    can: Annotated[
        str, option("Roles (call, read, deploy) or scopes, comma-separated. Default: call.", "LIST")
    ] = "call",
    function: Annotated[list[str] | None, option("Limit the key to this function. Repeatable.", "NAME")] = None,
    expires: Annotated[timedelta | None, duration_option("The key's lifetime, up to 365d. Default: 90d.")] = None,
    owner: Owner = None,
) -> None:
    """Create an API key and print it. It cannot be shown again."""
    from fnplane_core.identity.scopes import KEY_SCOPES

    scopes = list(dict.fromkeys(scope for word in listed(can) for scope in _ROLES.get(word, [word])))
    if not scopes or not KEY_SCOPES.issuperset(scopes):
        raise typer.BadParameter(f"--can takes {', '.join([*_ROLES, *sorted(KEY_SCOPES)])}.")
    client = connect(context)
    ids = [client.function(it).id for it in function or ()]
    expires_at = datetime.now(UTC) + (timedelta(days=90) if expires is None else expires)
    key = client.create_key(name, scopes, expires_at=expires_at, function_ids=ids, **_of(owner))
    output.note(f"Made the key {key.name}, which lasts until {key.expires_at:%Y-%m-%d}. It cannot be shown again.")
    report(context, key.raw, key.value)


@app.command("list", cls=Remote)
def list_keys(context: typer.Context, owner: Owner = None) -> None:
    """List the API keys."""
    keys = connect(context).keys(**_of(owner))
    if wants_json(context):
        output.print_json([it.raw for it in keys])
        return
    rows = [(it.name, it.status, it.value, it.expires_at, output.short(it.id)) for it in keys]
    output.table(("NAME", "STATUS", "KEY", "EXPIRES", "ID"), rows, "There are no keys. `fnplane key create` makes one.")


@app.command(cls=Remote)
def revoke(
    context: typer.Context, name: Annotated[str, argument("The key's name or id.", "KEY")], owner: Owner = None
) -> None:
    """Revoke an API key."""
    from fnplane.client.names import one_of

    client = connect(context)
    key = one_of(client.keys(**_of(owner)), name, "key")
    client.revoke_key(key)
    report(context, {"revoked": key.id}, f"Revoked {key.name} ({output.short(key.id)}).")
