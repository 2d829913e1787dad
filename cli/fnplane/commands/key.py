"""The `fnplane key` commands, which manage API keys."""

from datetime import UTC, datetime, timedelta
from typing import Annotated

import typer

from fnplane.commands import output
from fnplane.commands.common import ApiCommand, connect, report, wants_json
from fnplane.commands.options import argument, duration_option, option, split_commas

app = typer.Typer()

_CALL_SCOPES = ["invoke_function", "list_functions", "queue_details"]
_READ_SCOPES = ["list_functions", "list_functions_details", "list_tasks", "task_details", "list_events", "list_results"]
_WRITE_SCOPES = ["register_function", "update_function", "delete_function", "deploy_function", "update_secrets"]
_ROLES = {
    "call": _CALL_SCOPES,
    "read": _READ_SCOPES,
    "deploy": [*_CALL_SCOPES, *_READ_SCOPES, *_WRITE_SCOPES, "launch_task", "cancel_task", "delete_task"],
}

Owner = Annotated[
    str | None,
    option(
        "Any name to group keys under. Each holds 8 at most. Default: `svc@nvcf-api.local`, as in NVIDIA's CLI.",
        "NAME",
    ),
]


def _owner_kwargs(owner: str | None) -> dict[str, str]:
    return {"owner": owner} if owner else {}


@app.command(cls=ApiCommand)
def create(
    context: typer.Context,
    name: Annotated[str, argument("A name that says what the key is for.", "NAME")],
    can: Annotated[
        str, option("Roles (`call`, `read`, `deploy`) or scopes, comma-separated. Default: `call`.", "LIST")
    ] = "call",
    function: Annotated[list[str] | None, option("Limit the key to this function. Repeatable.", "NAME")] = None,
    expires: Annotated[timedelta | None, duration_option("The key's lifetime, up to 365d. Default: 90d.")] = None,
    owner: Owner = None,
) -> None:
    """Create an API key and print it. It cannot be shown again."""
    from fnplane_contracts.scopes import KEY_SCOPES

    scopes = list(dict.fromkeys(scope for word in split_commas(can) for scope in _ROLES.get(word, [word])))
    if not scopes or not KEY_SCOPES.issuperset(scopes):
        raise typer.BadParameter(f"--can takes {', '.join([*_ROLES, *sorted(KEY_SCOPES)])}.")
    client = connect(context)
    ids = [client.function(it).id for it in function or ()]
    expires_at = datetime.now(UTC) + (timedelta(days=90) if expires is None else expires)
    key = client.create_key(name, scopes, expires_at=expires_at, function_ids=ids, **_owner_kwargs(owner))
    output.print_note(
        f"Made the key {key.name}, which lasts until {key.expires_at:%Y-%m-%d}. It cannot be shown again."
    )
    report(context, key.raw, key.value)


@app.command("list", cls=ApiCommand)
def list_keys(context: typer.Context, owner: Owner = None) -> None:
    """List one owner's API keys."""
    keys = connect(context).keys(**_owner_kwargs(owner))
    if wants_json(context):
        output.print_json([key.raw for key in keys])
        return
    rows = [(key.name, key.status, key.value, key.expires_at, output.short_id(key.id)) for key in keys]
    output.print_table(
        ("NAME", "STATUS", "KEY", "EXPIRES", "ID"), rows, "There are no keys. `fnplane key create` makes one."
    )


@app.command(cls=ApiCommand)
def revoke(
    context: typer.Context, name: Annotated[str, argument("The key's name or id.", "KEY")], owner: Owner = None
) -> None:
    """Revoke an API key."""
    from fnplane.client.lookup import find_one

    client = connect(context)
    key = find_one(client.keys(**_owner_kwargs(owner)), name, "key")
    client.revoke_key(key)
    report(context, {"revoked": key.id}, f"Revoked {key.name} ({output.short_id(key.id)}).")
