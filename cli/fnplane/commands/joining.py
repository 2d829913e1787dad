"""The commands by which a cluster joins a plane and leaves it."""

import os
from pathlib import Path
from typing import Annotated, Any

import typer

from fnplane.commands.options import (
    AllowPlaintext,
    CaFile,
    KubeContext,
    OpenTo,
    Server,
    WaitSeconds,
    flag,
    option,
)
from fnplane.commands.remote import Reporting
from fnplane.commands.running import run_to_end, without

app = typer.Typer()


@app.command(cls=Reporting)
def register(
    given: typer.Context,
    name: Annotated[str, typer.Argument(help="A lower-case DNS label.")],
    server: Server = None,
    data_dir: Annotated[
        Path | None, option("That of the `up` on this machine, which needs no other option.", "DIR")
    ] = None,
    account: Annotated[str | None, option("The owner; by default nvcf-default.", "ID")] = None,
    open_to: OpenTo = None,
    runtime: Annotated[str | None, option("process, the default, docker or kubernetes.", "KIND")] = None,
    context: KubeContext = None,
    agent_server: Annotated[str | None, option("The plane's address as the cluster sees it.", "URL")] = None,
    output: Annotated[Path | None, option("The handoff file; by default NAME-register-values.yaml.", "FILE")] = None,
    region: Annotated[str | None, option("For deployments to select by.", "NAME")] = None,
    replace_key: Annotated[bool | None, flag("--replace-key", "If it exists, keep it and give it a new key.")] = None,
    keep_workers: Annotated[
        bool | None, flag("--keep-workers", "With --replace-key: the old key did not leak, so replace no instance.")
    ] = None,
    ca_file: CaFile = None,
    allow_plaintext: AllowPlaintext = None,
) -> None:
    """Register a host or, with --context, a Kubernetes cluster. It prints the command that starts the agent.

    For another machine's plane, log in as an admin, or set FNPLANE_TOKEN or FNPLANE_BOOTSTRAP_SECRET.
    """
    from fnplane.cluster.register import register

    options = {name: value for name, value in given.params.items() if value is not None}
    run_to_end(register(_saved(options) | options))


def _saved(given: dict[str, Any]) -> dict[str, Any]:
    """The settings that the current context, or the `up` on this machine, supplies."""
    from fnplane.client import contexts, finding
    from fnplane.client.blocking import client_of

    if any(name in given or os.getenv(f"FNPLANE_{name.upper()}") for name in ("server", "data_dir", "secrets_dir")):
        return {}
    name, found = finding.find(ca_file=given.get("ca_file"))
    if name == contexts.LOCAL:
        return {"data_dir": finding.local_directory()}
    with client_of(name, found) as client:
        settings = {"server": found.server, "token": client.token(), "account": found.account, "ca_file": found.ca_file}
    return settings | {"allow_plaintext": found.allow_plaintext}


@app.command()
def install(
    given: typer.Context,
    file: Annotated[Path, typer.Argument(help="The handoff file that `register` wrote.")],
    image: Annotated[str | None, option("An image of fnplane that the cluster can pull.", "REPOSITORY:TAG")] = None,
    image_pull_secret: Annotated[str | None, option("The Secret that it is pulled with.", "NAME")] = None,
    allowed_hosts: Annotated[
        str | None, option("Private registries and endpoints that functions may use.", "LIST")
    ] = None,
    context: KubeContext = None,
    wait_seconds: WaitSeconds = None,
    dry_run: Annotated[bool | None, flag("--dry-run", "Print the objects, and change nothing.")] = None,
) -> None:
    """Install or upgrade the operator and the agent on a registered Kubernetes cluster."""
    from fnplane.cluster.install import install

    run_to_end(install(file, without("file", given)))


@app.command()
def uninstall(given: typer.Context, context: KubeContext = None, wait_seconds: WaitSeconds = None) -> None:
    """Drain a Kubernetes cluster's instances, and remove what `install` made."""
    from fnplane.cluster.install import uninstall

    run_to_end(uninstall(given.params))
