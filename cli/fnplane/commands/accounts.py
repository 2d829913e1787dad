"""The `fnplane account` commands, which are for admins."""

from typing import Annotated

import typer

from fnplane.commands import output
from fnplane.commands.options import Yes, argument, option
from fnplane.commands.remote import Remote, connect, report, wants_json

app = typer.Typer()

_UNLIMITED = 2**31 - 1

Id = Annotated[str, argument("The account's id, such as vision.", "ID")]
Name = Annotated[str | None, option("The account's display name.", "NAME", "--name")]
MaxGpus = Annotated[int | None, option("Maximum GPUs that the account may use at once.", "NUMBER")]
MaxFunctions = Annotated[int | None, option("Maximum function versions that the account may have.", "NUMBER")]
MaxTasks = Annotated[int | None, option("Maximum tasks that the account may have.", "NUMBER")]


def _settings(name: str | None, gpus: int | None, functions: int | None, tasks: int | None) -> dict[str, object]:
    given = {"name": name, "maxGpusAllowed": gpus, "maxFunctionsAllowed": functions, "maxTasksAllowed": tasks}
    return {field: value for field, value in given.items() if value is not None}


@app.command("list", cls=Remote)
def list_accounts(context: typer.Context) -> None:
    """List the accounts, with their limits."""
    accounts = connect(context).accounts()
    if wants_json(context):
        output.print_json([it.raw for it in accounts])
        return
    rows = [
        (it.id, it.name, *(None if n == _UNLIMITED else n for n in (it.max_gpus, it.max_functions, it.max_tasks)))
        for it in accounts
    ]
    output.table(("ID", "NAME", "MAX GPUS>", "MAX FUNCTIONS>", "MAX TASKS>"), rows)


@app.command(cls=Remote)
def create(
    context: typer.Context,
    id: Id,
    name: Name = None,
    max_gpus: MaxGpus = None,
    max_functions: MaxFunctions = None,
    max_tasks: MaxTasks = None,
) -> None:
    """Create an account. Any limit that is not given is unlimited."""
    fitting = (id if len(id) >= 4 else f"{id}-team").replace(".", "-")[:36]  # Names have stricter rules than ids.
    account = connect(context).create_account(id, _settings(name or fitting, max_gpus, max_functions, max_tasks))
    report(context, account.raw, f"Made the account {account.id}. `fnplane cluster open` lets it use a cluster.")


@app.command("set", cls=Remote)
def change(
    context: typer.Context,
    id: Id,
    name: Name = None,
    max_gpus: MaxGpus = None,
    max_functions: MaxFunctions = None,
    max_tasks: MaxTasks = None,
) -> None:
    """Change an account's name or limits."""
    account = connect(context).update_account(id, _settings(name, max_gpus, max_functions, max_tasks))
    report(context, account.raw, f"Changed the account {account.id}.")


@app.command(cls=Remote)
def delete(context: typer.Context, id: Id, yes: Yes = False) -> None:
    """Delete an account that has no functions or tasks."""
    output.confirm(f"Delete the account {id}?", yes)
    connect(context).delete_account(id)
    report(context, {"deleted": id}, f"Deleted the account {id}.")
