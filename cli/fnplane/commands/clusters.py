"""The commands of the `cluster` group that only ask the plane."""

from typing import TYPE_CHECKING, Annotated

import typer

from fnplane.commands import output
from fnplane.commands.options import Yes, argument, listed
from fnplane.commands.remote import Remote, connect, report, wants_json

if TYPE_CHECKING:
    from fnplane.client import Client, Cluster

app = typer.Typer()

ClusterName = Annotated[str, argument("Its name or id.", "CLUSTER")]


def _named(client: "Client", name: str) -> "Cluster":
    from fnplane.client.names import one_of

    return one_of(client.clusters(), name, "cluster")


def free_of(cluster: "Cluster") -> str:
    return ", ".join(f"{gpu} {use['available']}/{use['capacity']}" for gpu, use in sorted(cluster.gpu_usage.items()))


@app.command("list", cls=Remote)
def list_clusters(context: typer.Context) -> None:
    """List the clusters, with their free GPUs."""
    clusters = connect(context).clusters()
    if wants_json(context):
        output.print_json([it.raw for it in clusters])
        return
    rows = [
        (it.name, it.status, it.region, ",".join(it.runtimes), free_of(it), ",".join(it.open_to), it.last_heard_at)
        for it in clusters
    ]
    headings = ("NAME", "STATUS", "REGION", "RUNTIMES", "FREE", "OPEN TO", "HEARD")
    output.table(headings, rows, "There are no clusters. `fnplane cluster register` adds one.")
    for cluster in (it for it in clusters if it.trouble):
        output.say(f"{cluster.name}: {cluster.trouble}")


@app.command(cls=Remote)
def gpus(context: typer.Context) -> None:
    """List the instance types on offer, and how many more of each could start."""
    types = connect(context).instance_types()
    if wants_json(context):
        output.print_json([it.raw for it in types])
        return
    rows = [(it.gpu, it.gpu_count, it.name, it.available) for it in types]
    output.table(("GPU", "COUNT>", "INSTANCE TYPE", "ROOM FOR>"), rows, "No cluster that is ready offers anything.")


@app.command("open", cls=Remote)
def open_cluster(
    context: typer.Context,
    name: ClusterName,
    accounts: Annotated[
        str, argument("With commas; * for all, or '' for none. It replaces the list before.", "ACCOUNTS")
    ],
) -> None:
    """Say which other accounts may run containers on a cluster."""
    client = connect(context)
    client.open_cluster(cluster := _named(client, name), listed(accounts))
    cluster = _named(client, cluster.id)
    report(context, cluster.raw, f"{cluster.name} is open to {', '.join(cluster.open_to) or 'no other account'}.")


@app.command(cls=Remote)
def delete(context: typer.Context, name: ClusterName, yes: Yes = False) -> None:
    """Remove a cluster's registration. It must have no instances, or be lost."""
    client = connect(context)
    cluster = _named(client, name)
    output.confirm(f"Delete the cluster {cluster.name}?", yes)
    client.delete_cluster(cluster)
    report(context, {"deleted": cluster.id}, f"Deleted the cluster {cluster.name}.")
