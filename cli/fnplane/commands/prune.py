"""The `fnplane prune` command."""

from typing import TYPE_CHECKING, Annotated

import typer

from fnplane.commands import output
from fnplane.commands.common import ApiCommand, connect, report, wants_json
from fnplane.commands.options import Yes, flag
from fnplane.deploy.formatting import format_bytes

if TYPE_CHECKING:
    from fnplane.client import Bundle, Client, Version

app = typer.Typer()


@app.command(cls=ApiCommand)
def prune(
    context: typer.Context,
    keep: Annotated[
        int | None,
        typer.Option(
            min=1,
            metavar="N",
            help="Also delete the undeployed versions of uploaded folders, but each function's last N.",
        ),
    ] = None,
    dry_run: Annotated[bool, flag("--dry-run", "Show what is unused, and remove nothing.")] = False,
    yes: Yes = False,
) -> None:
    """Show the storage that uploaded folders use, and free what no version or task needs."""
    client = connect(context)
    storage = client.storage()
    versions = _old_versions(client, keep) if keep else []
    version_ids = {version.id for version in versions}
    unused = [
        bundle for bundle in storage.bundles if not bundle.task_ids and version_ids.issuperset(bundle.version_ids)
    ]
    document = {
        "usedBytes": storage.used_bytes,
        "limitBytes": storage.limit_bytes,
        "bundles": [bundle.digest for bundle in unused],
        "versions": [version.id for version in versions],
        "dryRun": dry_run,
    }
    if not wants_json(context):
        output.print_line(f"Uploads use {format_bytes(storage.used_bytes)} of {format_bytes(storage.limit_bytes)}.")
        _print_unused(unused, versions)
    if not (unused or versions or storage.unused_bytes):
        hint = "" if keep or not storage.bundles else " --keep deletes old versions, and `fnplane task delete` a task."
        report(context, document | {"freedBytes": 0}, f"Nothing is unused.{hint}")
        return
    frees = f"{'at least ' * bool(versions)}{format_bytes(storage.unused_bytes)}"
    if dry_run:
        report(context, document | {"freedBytes": 0}, f"Pruning would free {frees}.")
        return
    output.confirm(f"Delete these{', with no way to roll back to them' * bool(versions)}, and free {frees}?", yes)
    for version in versions:
        if client.describe(version).status == "INACTIVE":  # It may have been deployed while the question was open.
            client.delete(version)
    client.prune()
    # The control plane also collects after each deletion, so only the totals show all that was freed.
    freed = max(0, storage.used_bytes - client.storage().used_bytes)
    report(context, document | {"freedBytes": freed}, f"Freed {format_bytes(freed)}.")


def _old_versions(client: "Client", keep: int) -> list["Version"]:
    """Return the undeployed versions with a bundle, except each function's newest `keep` and its rollback target."""
    old: list[Version] = []
    for function in client.functions():
        if versions := [it for it in function.versions if it.status == "INACTIVE" and it.raw.get("bundle")][:-keep]:
            needed = client.needed_versions(function)
            old += [version for version in versions if version.id not in needed]
    return old


def _print_unused(bundles: list["Bundle"], versions: list["Version"]) -> None:
    rows = [(it.name, output.short_id(it.id), it.created_at) for it in versions]
    output.print_table(("FUNCTION", "OLD VERSION", "MADE"), rows)
    output.print_table(
        ("UNUSED UPLOAD", "FILES>", "SIZE>", "MADE", "FINISHED"),
        [
            (
                output.short_id(it.digest),
                it.files,
                format_bytes(it.size),
                it.created_at,
                "yes" if it.is_complete else "no",
            )
            for it in bundles
        ],
    )
