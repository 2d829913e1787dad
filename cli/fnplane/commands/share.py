"""The `fnplane share` command."""

import re
from typing import TYPE_CHECKING, Annotated

import typer

from fnplane.commands.common import ApiCommand, FunctionName, VersionId, connect, report
from fnplane.commands.options import argument, flag, split_commas
from fnplane.commands.output import short_id

if TYPE_CHECKING:
    from fnplane.client import Sharing

app = typer.Typer()


@app.command(cls=ApiCommand)
def share(
    context: typer.Context,
    name: FunctionName,
    accounts: Annotated[list[str] | None, argument("The ids of the accounts.", "ACCOUNT...")] = None,
    public: Annotated[bool, flag("--public", "Share with every account, in place of the listed ones.")] = False,
    stop: Annotated[bool, flag("--stop", "Stop sharing with the given accounts or, by default, with all.")] = False,
    version: VersionId = None,
) -> None:
    """Let other accounts call a function, or show which can. Without --version, this covers future versions too."""
    from fnplane.client.lookup import named_path
    from fnplane.client.sharing import EVERYONE

    if public and accounts:
        raise typer.BadParameter("--public stands for every account, so it cannot be given with some.")
    parties = [EVERYONE] if public else [party for it in accounts or [] for party in split_commas(it) or [it]]
    for party in parties:
        if party != EVERYONE and not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]*", party):
            raise typer.BadParameter(f"{party!r} is not an account's id, such as mail-team.")
    client = connect(context)
    function = client.function(name)
    if function.latest.shared:
        raise typer.BadParameter(f"{name} belongs to another account, and only its owner can share it.")
    target = function.version(version) if version else function
    if stop:
        sharing = client.unshare(target, parties or None)
    else:
        sharing = client.share(target, parties) if parties else client.sharing(function)
    is_shared = bool(sharing.accounts or sharing.versions)
    url = client.server + named_path(function.name, sharing.owner) if is_shared else None
    document = {
        "functionId": function.id,
        "name": function.name,
        "owner": sharing.owner,
        "accounts": sharing.accounts,
        "versions": sharing.versions,
        "url": url,
    }
    report(context, document, _describe(function.name, sharing, url))


def _describe(name: str, sharing: "Sharing", url: str | None) -> str:
    if not url:
        return f"{name} is not shared."
    lists = {name: sharing.accounts} | {f"Version {short_id(id)} of {name}": it for id, it in sharing.versions.items()}
    lines = [
        f"{subject} is shared with {'every account' if accounts == ['*'] else ', '.join(accounts)}."
        for subject, accounts in lists.items()
        if accounts
    ]
    return "\n".join([*lines, f"They call it at {url}"])
