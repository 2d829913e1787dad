"""The `fnplane doctor` command."""

import textwrap
from typing import Annotated

import typer

from fnplane.commands import output
from fnplane.commands.options import flag, option
from fnplane.commands.remote import Remote, finding, wants_json

app = typer.Typer()

_COLOURS = {"ok": "green", "warn": "yellow", "fail": "red"}


@app.command(cls=Remote)
def doctor(
    given: typer.Context,
    kubernetes: Annotated[bool, flag("--kubernetes", "Check a Kubernetes cluster before `cluster install`.")] = False,
    context: Annotated[str | None, option("Check the Kubernetes cluster of this kube context.", "NAME")] = None,
) -> None:
    """Check a control plane or cluster, and say what to fix."""
    from dataclasses import asdict

    if kubernetes or context:
        from fnplane.checkup.kubernetes import check_cluster

        findings = check_cluster(context)
    else:
        from fnplane.checkup.plane import check_plane

        findings = check_plane(finding(given))
    seen = []
    for found in findings:
        seen.append(found)
        if not wants_json(given):
            typer.secho(f"{found.level:6}", fg=_COLOURS[found.level], nl=False)
            output.say(textwrap.indent("\n".join(filter(None, (found.text, found.mend))), " " * 6).lstrip())
    if wants_json(given):
        output.print_json([asdict(found) for found in seen])
    raise typer.Exit(1 if any(found.level == "fail" for found in seen) else 0)
