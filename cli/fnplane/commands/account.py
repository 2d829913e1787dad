"""The `fnplane account` commands, which are for admins."""

import re
from contextlib import suppress
from typing import Annotated

import typer

from fnplane.commands import output
from fnplane.commands.common import ApiCommand, connect, report, wants_json
from fnplane.commands.options import Yes, argument, option
from fnplane.deploy.formatting import format_bytes

app = typer.Typer()

_UNLIMITED = 2**31 - 1

AccountId = Annotated[str, argument("The account's id, such as `vision`.", "ID")]
AccountName = Annotated[str | None, option("The account's display name.", "NAME", "--name")]
MaxGpus = Annotated[int | None, option("Maximum GPUs that the account may use at once.", "NUMBER")]
MaxFunctions = Annotated[int | None, option("Maximum function versions that the account may have.", "NUMBER")]
MaxTasks = Annotated[int | None, option("Maximum tasks that the account may have.", "NUMBER")]


def _parse_size(text: str) -> int:
    from pydantic import ByteSize, TypeAdapter

    # ByteSize ignores whatever follows the unit, and would read `1,000GB` as one byte.
    if re.fullmatch(r"\d{1,19}(\.\d+)? ?([kmgtp]i?b?|b)?", text.strip(), re.IGNORECASE):
        with suppress(ValueError):
            return int(TypeAdapter(ByteSize).validate_python(re.sub(r"(?i)i$", "iB", text.strip())))
    raise typer.BadParameter(f"{text!r} is not a size such as 200GiB, 1.5TB or 0.")


MaxStorage = Annotated[
    int | None,
    typer.Option(
        help="Maximum size of the account's uploaded folders, such as `200GiB`. A new account gets 500 GiB.",
        metavar="SIZE",
        parser=_parse_size,
        show_default=False,
    ),
]


def _account_fields(
    name: str | None, gpus: int | None, functions: int | None, tasks: int | None, storage: int | None
) -> dict[str, object]:
    fields = {
        "name": name,
        "maxGpusAllowed": gpus,
        "maxFunctionsAllowed": functions,
        "maxTasksAllowed": tasks,
        "maxStorageBytesAllowed": storage,
    }
    return {field: value for field, value in fields.items() if value is not None}


@app.command("list", cls=ApiCommand)
def list_accounts(context: typer.Context) -> None:
    """List the accounts, with their limits."""
    accounts = connect(context).accounts()
    if wants_json(context):
        output.print_json([account.raw for account in accounts])
        return
    rows = [
        (
            account.id,
            account.name,
            *(
                None if limit == _UNLIMITED else limit
                for limit in (account.max_gpus, account.max_functions, account.max_tasks)
            ),
            None if account.max_storage_bytes is None else format_bytes(account.max_storage_bytes),
        )
        for account in accounts
    ]
    output.print_table(("ID", "NAME", "MAX GPUS>", "MAX FUNCTIONS>", "MAX TASKS>", "MAX STORAGE>"), rows)


@app.command(cls=ApiCommand)
def create(
    context: typer.Context,
    id: AccountId,
    name: AccountName = None,
    max_gpus: MaxGpus = None,
    max_functions: MaxFunctions = None,
    max_tasks: MaxTasks = None,
    max_storage: MaxStorage = None,
) -> None:
    """Create an account. Omitted limits are unlimited, except for storage."""
    default_name = (id if len(id) >= 4 else f"{id}-team").replace(".", "-")[:36]  # Names have stricter rules than ids.
    account = connect(context).create_account(
        id, _account_fields(name or default_name, max_gpus, max_functions, max_tasks, max_storage)
    )
    report(context, account.raw, f"Made the account {account.id}. `fnplane cluster open` lets it use a cluster.")


@app.command("set", cls=ApiCommand)
def update_account(
    context: typer.Context,
    id: AccountId,
    name: AccountName = None,
    max_gpus: MaxGpus = None,
    max_functions: MaxFunctions = None,
    max_tasks: MaxTasks = None,
    max_storage: MaxStorage = None,
) -> None:
    """Change an account's name or limits."""
    account = connect(context).update_account(
        id, _account_fields(name, max_gpus, max_functions, max_tasks, max_storage)
    )
    report(context, account.raw, f"Changed the account {account.id}.")


@app.command(cls=ApiCommand)
def delete(context: typer.Context, id: AccountId, yes: Yes = False) -> None:
    """Delete an account. It must have no functions, tasks or clusters, and no functions shared with it."""
    output.confirm(f"Delete the account {id}?", yes)
    connect(context).delete_account(id)
    report(context, {"deleted": id}, f"Deleted the account {id}.")
