"""The `fnplane cluster` commands that register, install and uninstall a cluster."""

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
    name: Annotated[str, typer.Argument(help="The cluster's name, a lower-case DNS label.")],
    server: Server = None,
    data_dir: Annotated[
        Path | None, option("Register with the local `fnplane up` that uses this data directory.", "DIR")
    ] = None,
    account: Annotated[str | None, option("The account that owns the cluster. Default: nvcf-default.", "ID")] = None,
    open_to: OpenTo = None,
    runtime: Annotated[
        str | None, option("How instances run: process (default), docker or kubernetes.", "KIND")
    ] = None,
    context: KubeContext = None,
    agent_server: Annotated[str | None, option("The control plane's address as the cluster reaches it.", "URL")] = None,
    output: Annotated[
        Path | None, option("The handoff file to write. Default: NAME-register-values.yaml.", "FILE")
    ] = None,
    region: Annotated[str | None, option("The cluster's region, by which deployments can select it.", "NAME")] = None,
    replace_key: Annotated[
        bool | None, flag("--replace-key", "If the cluster exists, keep it and give it a new key.")
    ] = None,
    keep_workers: Annotated[
        bool | None, flag("--keep-workers", "With --replace-key: keep instances running, as the old key did not leak.")
    ] = None,
    ca_file: CaFile = None,
    allow_plaintext: AllowPlaintext = None,
) -> None:
    """Register a host or, with --context, a Kubernetes cluster. Prints the command that starts its agent.

    For a control plane on another machine, log in as an admin, or set FNPLANE_TOKEN or FNPLANE_BOOTSTRAP_SECRET.
    """
    from fnplane.cluster.register import register

    options = {name: value for name, value in given.params.items() if value is not None}
    run_to_end(register(_saved(options) | options))


def _saved(given: dict[str, Any]) -> dict[str, Any]:
    """Return the connection settings from the current context, or none if the user has named a control plane."""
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
    image_pull_secret: Annotated[str | None, option("The Secret with which to pull the image.", "NAME")] = None,
    allowed_hosts: Annotated[
        str | None, option("Private registries and endpoints that functions may use, comma-separated.", "LIST")
    ] = None,
    context: KubeContext = None,
    wait_seconds: WaitSeconds = None,
    dry_run: Annotated[bool | None, flag("--dry-run", "Print the manifests, and change nothing.")] = None,
) -> None:
    """Install or upgrade the operator and the agent on a registered Kubernetes cluster."""
    from fnplane.cluster.install import install

    run_to_end(install(file, without("file", given)))


@app.command()
def uninstall(given: typer.Context, context: KubeContext = None, wait_seconds: WaitSeconds = None) -> None:
    """Drain a Kubernetes cluster's instances, and remove what `install` created."""
    from fnplane.cluster.install import uninstall

    run_to_end(uninstall(given.params))
