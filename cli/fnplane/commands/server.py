"""The commands that run fnplane's own processes.

They are `up`, `serve` and `agent`, and some commands that run only inside pods and are hidden from `--help`.
"""

from pathlib import Path
from typing import Annotated, Any

import typer

from fnplane.commands.options import (
    AllowPlaintext,
    AllowProcess,
    CaFile,
    DataDir,
    Domain,
    FakeGpus,
    Gpus,
    GrpcPort,
    Host,
    KeepInstances,
    OpenTo,
    Port,
    Server,
    Store,
    TlsCert,
    TlsKey,
    Vault,
    either,
    flag,
    option,
)
from fnplane.commands.runner import LinuxCommand, params_except, run_async
from fnplane_contracts.enums import RuntimeKind
from fnplane_contracts.services import ALL_SERVICES

app = typer.Typer()


class _ServerCommand(LinuxCommand):
    """A command that starts a server."""

    def invoke(self, ctx: Any) -> Any:
        from fnplane_core.gc_pauses import suspend_during_start

        suspend_during_start()
        return super().invoke(ctx)


@app.command(cls=_ServerCommand)
def up(
    context: typer.Context,
    data_dir: DataDir = None,
    host: Host = None,
    port: Port = None,
    grpc_port: GrpcPort = None,
    workers: Annotated[
        int | None, option("Serve calls in this many more processes, to use several cores. Default: none.", "NUMBER")
    ] = None,
    demo: Annotated[bool | None, flag("--demo", "Deploy an example function and call it.")] = None,
    fake_gpus: FakeGpus = None,
    gpus: Gpus = None,
    open_to: OpenTo = None,
    keep_instances: KeepInstances = None,
    store: Store = None,
    bus: Annotated[
        str | None, option("A NATS server's URL, or `spawn` to run one for other machines.", "URL|spawn")
    ] = None,
    bus_port: Annotated[int | None, option("The port of the spawned NATS server. Default: 4222.", "NUMBER")] = None,
    vault: Vault = None,
    domain: Domain = None,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
    ca_file: CaFile = None,
    allow_process: AllowProcess = None,
    allow_plaintext: AllowPlaintext = None,
) -> None:
    """Run the whole platform. This machine becomes the cluster "local"."""
    from fnplane_launcher.control_plane.up import run

    run_async(run(context.params))


@app.command(cls=_ServerCommand)
def serve(
    context: typer.Context,
    service: Annotated[
        str,
        typer.Argument(help=f"The service: {either(sorted(ALL_SERVICES))}."),
    ],
    host: Host = None,
    port: Port = None,
    grpc_port: GrpcPort = None,
    workers: Annotated[
        int | None, option("For `invocation`: run this many replicas, as processes on the same ports.", "NUMBER")
    ] = None,
    store: Store = None,
    bus: Annotated[
        str | None, option("NATS servers, comma-separated: nats://HOST[:PORT] or tls://HOST[:PORT].", "URL")
    ] = None,
    vault: Vault = None,
    domain: Domain = None,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
    ca_file: CaFile = None,
    allow_plaintext: AllowPlaintext = None,
) -> None:
    """Run one service of the control plane."""
    from fnplane_launcher.control_plane.serve import serve

    run_async(serve(service, params_except("service", context)))


@app.command(cls=_ServerCommand)
def agent(
    context: typer.Context,
    runtime: Annotated[str | None, option(f"How instances run: {either(RuntimeKind)}.", "KIND")] = None,
    server: Server = None,
    bus: Annotated[str | None, option("The bus URL. Default: the one that the control plane announces.", "URL")] = None,
    data_dir: Annotated[
        Path | None, option("The data directory. Default: under ~/.local/share/fnplane-agent.", "DIR")
    ] = None,
    fake_gpus: FakeGpus = None,
    gpus: Gpus = None,
    keep_instances: KeepInstances = None,
    maintenance: Annotated[
        str | None, option("Take no new instances (cordon), or also stop the current ones (drain).", "cordon|drain")
    ] = None,
    host: Host = None,
    port: Annotated[
        int | None, option("Serve probes and metrics on this port. Default: do not listen.", "NUMBER")
    ] = None,
    ca_file: CaFile = None,
    allow_process: AllowProcess = None,
    allow_plaintext: AllowPlaintext = None,
) -> None:
    """Run a registered cluster's agent. Outside Kubernetes, FNPLANE_CLUSTER_KEY identifies the cluster."""
    from fnplane_launcher.cluster.agent_startup import run

    run_async(run(context.params))


@app.command(cls=LinuxCommand, hidden=True)
def operator(context: typer.Context, host: Host = None, port: Port = None) -> None:
    """Run the Kubernetes operator that manages the agent. `fnplane cluster install` starts this in a cluster."""
    from fnplane_launcher.cluster.operator import run

    run_async(run(context.params))


@app.command(cls=LinuxCommand, hidden=True)
def worker(
    context: typer.Context,
    secrets_only: Annotated[bool | None, flag("--secrets-only", "Write the function's secrets, and exit.")] = None,
) -> None:
    """Relay calls to the function in this pod. The agent starts this as its sidecar."""
    from fnplane_launcher.cluster.worker import run

    run_async(run(context.params))


@app.command(cls=LinuxCommand, hidden=True)
def fetch_models() -> None:
    """Download the models of the instance in this pod. The agent starts this as an init container."""
    from fnplane_launcher.cluster.model_cache import fetch

    run_async(fetch())


@app.command(cls=LinuxCommand, hidden=True)
def evict_models() -> None:
    """Remove unused entries from a cluster's model cache. The agent starts this in a pod."""
    from fnplane_launcher.cluster.model_cache import evict

    run_async(evict())


@app.command(cls=LinuxCommand, hidden=True)
def fetch_bundle() -> None:
    """Download the bundle of the instance in this pod. The agent starts this as an init container."""
    from fnplane_launcher.cluster.bundle_cache import fetch

    run_async(fetch())


@app.command(cls=LinuxCommand, hidden=True)
def evict_bundles() -> None:
    """Remove unused bundles and Python environments from a node's cache. The agent starts this in a pod."""
    from fnplane_launcher.cluster.bundle_cache import evict

    run_async(evict())
