"""The `fnplane doctor` command."""

import textwrap
from typing import Annotated

import typer

from fnplane.commands import output
from fnplane.commands.common import ApiCommand, client_options, wants_json
from fnplane.commands.options import flag, option
from fnplane.commands.runner import require_linux

app = typer.Typer()

_LEVEL_COLOURS = {"ok": "green", "warn": "yellow", "fail": "red"}


@app.command(cls=ApiCommand)
def doctor(
    ctx: typer.Context,
    kubernetes: Annotated[bool, flag("--kubernetes", "Check a Kubernetes cluster before `cluster install`.")] = False,
    context: Annotated[str | None, option("Check the Kubernetes cluster of this kube context.", "NAME")] = None,
) -> None:
    """Check a control plane or cluster, and say what to fix."""
    from dataclasses import asdict

    if kubernetes or context:
        require_linux("doctor --kubernetes")
        from fnplane.admin.doctor.kubernetes import check_cluster

        findings = check_cluster(context)
    else:
        from fnplane.admin.doctor.control_plane import check_control_plane

        findings = check_control_plane(client_options(ctx))
    results = []
    for result in findings:
        results.append(result)
        if not wants_json(ctx):
            typer.secho(f"{result.level:6}", fg=_LEVEL_COLOURS[result.level], nl=False)
            output.print_line(textwrap.indent("\n".join(filter(None, (result.text, result.mend))), " " * 6).lstrip())
    if wants_json(ctx):
        output.print_json([asdict(result) for result in results])
    raise typer.Exit(1 if any(result.level == "fail" for result in results) else 0)
