"""The `fnplane cluster` commands, which list, share, register and install clusters."""

from typing import TYPE_CHECKING, Annotated

import typer

from fnplane.commands import output
from fnplane.commands.options import Yes, argument, listed
from fnplane.commands.remote import Remote, connect, report, wants_json

if TYPE_CHECKING:
    from fnplane.client import Client, Cluster, ClusterOffer

app = typer.Typer()

ClusterName = Annotated[str, argument("The cluster's name or id.", "CLUSTER")]


def _named(client: "Client", name: str) -> "Cluster":
    from fnplane.client.names import one_of

    return one_of(client.clusters(), name, "cluster")


def _offered(client: "Client", name: str) -> "ClusterOffer":
    """Find an offer by its name or full id.

    Id prefixes are not accepted, because an owner could name a cluster after the start of another cluster's id.
    """
    from fnplane.client.names import is_id, one_of

    offers = client.cluster_offers()
    return one_of(offers if is_id(name) else [it for it in offers if it.name == name], name, "offered cluster")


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
    for cluster in clusters:
        for trouble in filter(None, (cluster.trouble, cluster.firewall_trouble)):
            output.say(f"{cluster.name}: {trouble}")


@app.command(cls=Remote)
def gpus(context: typer.Context) -> None:
    """List the available instance types, and how many more instances of each could start."""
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
        str, argument("Comma-separated; * for all, or '' for none. Replaces the current list.", "ACCOUNTS")
    ],
) -> None:
    """Set which other accounts may run containers on a cluster. Unless you are an admin, each must accept."""
    client = connect(context)
    client.open_cluster(cluster := _named(client, name), listed(accounts))
    cluster = _named(client, cluster.id)
    usable = [it for it in cluster.open_to if it not in cluster.pending]
    said = f"{cluster.name} is open to {', '.join(usable) or 'no other account'}."
    if cluster.pending:
        said += f" It is offered to {', '.join(cluster.pending)}, who must run `fnplane cluster accept {cluster.id}`."
    report(context, cluster.raw, said)


@app.command(cls=Remote)
def offers(context: typer.Context) -> None:
    """List the clusters that other accounts offer to this one."""
    found = connect(context).cluster_offers()
    if wants_json(context):
        output.print_json([it.raw for it in found])
        return
    rows = [(it.name, it.owner, it.consent, it.status, it.region, ",".join(it.gpu_types), it.id) for it in found]
    headings = ("NAME", "OWNER", "CONSENT", "STATUS", "REGION", "GPUS", "ID")
    output.table(headings, rows, "No other account offers a cluster to this one.")


@app.command(cls=Remote)
def accept(context: typer.Context, name: ClusterName, yes: Yes = False) -> None:
    """Let this account's instances run on a cluster that another account offers."""
    client = connect(context)
    offer = _offered(client, name)
    output.confirm(
        f"Accept {offer.name}? Account {offer.owner} can read the secrets and calls of what runs there.", yes
    )
    report(context, client.accept_cluster(offer).raw, f"Accepted the cluster {offer.name} of account {offer.owner}.")


@app.command(cls=Remote)
def withdraw(context: typer.Context, name: ClusterName, yes: Yes = False) -> None:
    """Stop using another account's cluster. This account's instances and tasks there are stopped."""
    client = connect(context)
    offer = _offered(client, name)
    output.confirm(f"Stop this account's instances and tasks on {offer.name}, of account {offer.owner}?", yes)
    report(context, client.withdraw_from_cluster(offer).raw, f"Withdrew from the cluster {offer.name}.")


@app.command(cls=Remote)
def delete(context: typer.Context, name: ClusterName, yes: Yes = False) -> None:
    """Delete a cluster's registration. The cluster must have no instances, be lost, or have an unused new key."""
    client = connect(context)
    cluster = _named(client, name)
    output.confirm(f"Delete the cluster {cluster.name}?", yes)
    client.delete_cluster(cluster)
    report(context, {"deleted": cluster.id}, f"Deleted the cluster {cluster.name}.")
