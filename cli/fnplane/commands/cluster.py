"""The `fnplane cluster` commands, which list, share, register and install clusters."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fnplane.commands import output
from fnplane.commands.common import ApiCommand, ErrorReportingCommand, connect, report, wants_json
from fnplane.commands.options import (
    AllowPlaintext,
    CaFile,
    KubeContext,
    OpenTo,
    Server,
    WaitSeconds,
    Yes,
    argument,
    either,
    flag,
    option,
    split_commas,
)
from fnplane.commands.runner import LinuxCommand, params_except, run_async
from fnplane_contracts.enums import RuntimeKind

if TYPE_CHECKING:
    from fnplane.client import Client, Cluster, ClusterOffer

app = typer.Typer()

ClusterName = Annotated[str, argument("The cluster's name or id.", "CLUSTER")]


def _find_cluster(client: "Client", name: str) -> "Cluster":
    from fnplane.client.lookup import find_one

    return find_one(client.clusters(), name, "cluster")


def _find_offer(client: "Client", name: str) -> "ClusterOffer":
    """Find a cluster that another account offers to this one, by the cluster's name or full id.

    Id prefixes are not accepted. A malicious account could name its own cluster after the first characters of another
    cluster's id, and a user who typed that prefix would then pick the wrong cluster.
    """
    from fnplane.client.lookup import find_one, is_uuid

    offers = client.cluster_offers()
    return find_one(
        offers if is_uuid(name) else [offer for offer in offers if offer.name == name], name, "offered cluster"
    )


def _format_free_gpus(cluster: "Cluster") -> str:
    return ", ".join(
        f"{gpu} {usage['available']}/{usage['capacity']}" for gpu, usage in sorted(cluster.gpu_usage.items())
    )


@app.command("list", cls=ApiCommand)
def list_clusters(context: typer.Context) -> None:
    """List the clusters, with their free GPUs."""
    clusters = connect(context).clusters()
    if wants_json(context):
        output.print_json([it.raw for it in clusters])
        return
    rows = [
        (
            cluster.name,
            cluster.status,
            cluster.region,
            ",".join(cluster.runtimes),
            _format_free_gpus(cluster),
            ",".join(cluster.open_to),
            cluster.last_heard_at,
        )
        for cluster in clusters
    ]
    headings = ("NAME", "STATUS", "REGION", "RUNTIMES", "FREE", "OPEN TO", "LAST SEEN")
    output.print_table(headings, rows, "There are no clusters. `fnplane cluster register` adds one.")
    for cluster in clusters:
        for error in filter(None, (cluster.trouble, cluster.firewall_trouble)):
            output.print_line(f"{cluster.name}: {error}")


@app.command(cls=ApiCommand)
def gpus(context: typer.Context) -> None:
    """List the available instance types, and how many more instances of each could start."""
    types = connect(context).instance_types()
    if wants_json(context):
        output.print_json([instance_type.raw for instance_type in types])
        return
    rows = [
        (instance_type.gpu, instance_type.gpu_count, instance_type.name, instance_type.available)
        for instance_type in types
    ]
    output.print_table(
        ("GPU", "COUNT>", "INSTANCE TYPE", "ROOM FOR>"), rows, "No cluster that is ready offers anything."
    )


@app.command("open", cls=ApiCommand)
def open_cluster(
    context: typer.Context,
    name: ClusterName,
    accounts: Annotated[
        str, argument("The new list of accounts, comma-separated: * for all, or '' for none.", "ACCOUNTS")
    ],
) -> None:
    """Set which other accounts may run containers on a cluster.

    Unless you are an admin, each must then run `fnplane cluster accept`.
    """
    client = connect(context)
    client.open_cluster(cluster := _find_cluster(client, name), split_commas(accounts))
    cluster = _find_cluster(client, cluster.id)
    usable = [account for account in cluster.open_to if account not in cluster.pending]
    message = f"{cluster.name} is open to {', '.join(usable) or 'no other account'}."
    if cluster.pending:
        message += (
            f" It is offered to {', '.join(cluster.pending)}, who must run `fnplane cluster accept {cluster.id}`."
        )
    report(context, cluster.raw, message)


@app.command(cls=ApiCommand)
def offers(context: typer.Context) -> None:
    """List the clusters that other accounts offer to this one."""
    offered = connect(context).cluster_offers()
    if wants_json(context):
        output.print_json([offer.raw for offer in offered])
        return
    rows = [
        (offer.name, offer.owner, offer.consent, offer.status, offer.region, ",".join(offer.gpu_types), offer.id)
        for offer in offered
    ]
    headings = ("NAME", "OWNER", "CONSENT", "STATUS", "REGION", "GPUS", "ID")
    output.print_table(headings, rows, "No other account offers a cluster to this one.")


@app.command(cls=ApiCommand)
def accept(context: typer.Context, name: ClusterName, yes: Yes = False) -> None:
    """Let this account's instances run on a cluster that another account offers."""
    client = connect(context)
    offer = _find_offer(client, name)
    output.confirm(
        f"Accept {offer.name}? Account {offer.owner} can read the secrets and calls of what runs there.", yes
    )
    report(context, client.accept_cluster(offer).raw, f"Accepted the cluster {offer.name} of account {offer.owner}.")


@app.command(cls=ApiCommand)
def withdraw(context: typer.Context, name: ClusterName, yes: Yes = False) -> None:
    """Stop using another account's cluster. This account's instances and tasks there are stopped."""
    client = connect(context)
    offer = _find_offer(client, name)
    output.confirm(f"Stop this account's instances and tasks on {offer.name}, of account {offer.owner}?", yes)
    report(context, client.withdraw_from_cluster(offer).raw, f"Withdrew from the cluster {offer.name}.")


@app.command(cls=ApiCommand)
def delete(context: typer.Context, name: ClusterName, yes: Yes = False) -> None:
    """Delete a cluster's registration. Refused if the cluster has instances and its agent is connected."""
    client = connect(context)
    cluster = _find_cluster(client, name)
    output.confirm(f"Delete the cluster {cluster.name}?", yes)
    client.delete_cluster(cluster)
    report(context, {"deleted": cluster.id}, f"Deleted the cluster {cluster.name}.")


@app.command(cls=ErrorReportingCommand)
def register(
    ctx: typer.Context,
    name: Annotated[str, typer.Argument(help="The cluster's name, a lower-case DNS label.")],
    server: Server = None,
    data_dir: Annotated[
        Path | None, option("Register with the local `fnplane up` that uses this data directory.", "DIR")
    ] = None,
    account: Annotated[str | None, option("The account that owns the cluster. Default: `nvcf-default`.", "ID")] = None,
    open_to: OpenTo = None,
    runtime: Annotated[
        str | None, option(f"Use {either(RuntimeKind)}. Default: `process`, or `kubernetes` with --context.", "KIND")
    ] = None,
    context: KubeContext = None,
    agent_server: Annotated[str | None, option("The control plane's address as the cluster reaches it.", "URL")] = None,
    output: Annotated[
        Path | None, option("The handoff file to write. Default: NAME-register-values.yaml.", "FILE")
    ] = None,
    region: Annotated[str | None, option("The cluster's region, which deployments can select.", "NAME")] = None,
    replace_key: Annotated[bool | None, flag("--replace-key", "Give an existing cluster a new key.")] = None,
    keep_workers: Annotated[
        bool | None,
        flag("--keep-workers", "With --replace-key: keep instances running. Use only if the old key did not leak."),
    ] = None,
    ca_file: CaFile = None,
    allow_plaintext: AllowPlaintext = None,
) -> None:
    """Register a host or, with --context, a Kubernetes cluster. Prints its agent's start command.

    A remote control plane needs admin credentials: log in, or set FNPLANE_TOKEN or FNPLANE_BOOTSTRAP_SECRET.
    """
    from fnplane.admin.cluster.register import register

    options = {name: value for name, value in ctx.params.items() if value is not None}
    run_async(register(_context_settings(options) | options))


def _context_settings(options: dict[str, Any]) -> dict[str, Any]:
    """Return the server, token and other connection settings of the user's current login.

    If that login is to the local `fnplane up`, return only its data directory. Return an empty dict if an option or an
    environment variable already gives a server, a data directory or a secrets directory.
    """
    from fnplane.client import config, contexts
    from fnplane.client.blocking import client_for_context

    if any(name in options or os.getenv(f"FNPLANE_{name.upper()}") for name in ("server", "data_dir", "secrets_dir")):
        return {}
    name, resolved = config.resolve_context(ca_file=options.get("ca_file"))
    if name == contexts.LOCAL:
        return {"data_dir": config.local_data_dir()}
    with client_for_context(name, resolved) as client:
        settings = {
            "server": resolved.server,
            "token": client.token(),
            "account": resolved.account,
            "ca_file": resolved.ca_file,
        }
    return settings | {"allow_plaintext": resolved.allow_plaintext}


@app.command(cls=LinuxCommand)
def install(
    ctx: typer.Context,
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
    from fnplane.admin.cluster.install import install

    run_async(install(file, params_except("file", ctx)))


@app.command(cls=LinuxCommand)
def uninstall(ctx: typer.Context, context: KubeContext = None, wait_seconds: WaitSeconds = None) -> None:
    """Drain a Kubernetes cluster's instances, and remove what `install` created."""
    from fnplane.admin.cluster.install import uninstall

    run_async(uninstall(ctx.params))
