"""The command line. Each command imports what it needs when it runs, so that `--help` is quick.

An option defaults to None, which leaves the matter to its `FNPLANE_` variable and then to the setting's default.
"""

import gc
from collections.abc import Coroutine
from pathlib import Path
from typing import Annotated, Any

import typer

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
cluster = typer.Typer(no_args_is_help=True, help="The machines that run functions.")
app.add_typer(cluster, name="cluster")


@app.callback()
def fnplane() -> None:
    """Serverless GPU functions on your own machines. Each option is also a variable, FNPLANE_<NAME>."""
    gc.set_threshold(20_000)  # Neither importing nor relaying leaves cycles, so looking for them often is waste.


def option(help: str, metavar: str | None = None) -> Any:
    return typer.Option(help=help, metavar=metavar, show_default=False)


def flag(name: str, help: str) -> Any:
    return typer.Option(name, help=help, show_default=False)


DataDir = Annotated[Path | None, option("Where all is kept; by default ~/.local/share/fnplane.", "DIR")]
Host = Annotated[str | None, option("The address to listen on; by default 127.0.0.1.", "ADDRESS")]
Port = Annotated[int | None, option("By default 8080; 0 takes any free one.", "NUMBER")]
Domain = Annotated[str | None, option("The name by which other machines reach this one.", "NAME")]
TlsCert = Annotated[Path | None, option("Serve TLS with this certificate, reloaded when it changes.", "FILE")]
TlsKey = Annotated[Path | None, option("The certificate's key.", "FILE")]
CaFile = Annotated[Path | None, option("Trust the authorities in this file, in place of the system's.", "FILE")]
AllowPlaintext = Annotated[bool | None, flag("--allow-plaintext", "Allow traffic without TLS off loopback.")]
Store = Annotated[str | None, option("sqlite:///FILE or cassandra://[USER:PASSWORD@]HOST[:PORT][,HOST...]", "URL")]
Vault = Annotated[str | None, option("An OpenBao or Vault server, with VAULT_TOKEN or another login.", "URL")]
Server = Annotated[str | None, option("The plane's address.", "URL")]
FakeGpus = Annotated[str | None, option("Offer GPUs that are not there, such as H100=8.", "NAME=N")]
Gpus = Annotated[str | None, option("Offer only these of the machine's GPUs, such as 0,1.", "LIST")]
KeepInstances = Annotated[bool | None, flag("--keep-instances", "On exit, leave functions running.")]
AllowProcess = Annotated[bool | None, flag("--allow-process", "Run process:// functions off loopback.")]


@app.command()
def up(
    context: typer.Context,
    data_dir: DataDir = None,
    host: Host = None,
    port: Port = None,
    demo: Annotated[bool | None, flag("--demo", "Deploy an example function and call it.")] = None,
    fake_gpus: FakeGpus = None,
    gpus: Gpus = None,
    keep_instances: KeepInstances = None,
    store: Store = None,
    bus: Annotated[str | None, option("A NATS server, or spawn to run one for other machines.", "URL|spawn")] = None,
    bus_port: Annotated[int | None, option("The port of a spawned bus; by default 4222.", "NUMBER")] = None,
    vault: Vault = None,
    domain: Domain = None,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
    ca_file: CaFile = None,
    allow_process: AllowProcess = None,
    allow_plaintext: AllowPlaintext = None,
) -> None:
    """Run the whole platform in this process, with this machine as the cluster "local"."""
    from fnplane.up import run

    _run(run(context.params))


@app.command()
def serve(
    context: typer.Context,
    service: Annotated[str, typer.Argument(help="api, apikeys, autoscaler, ess, icms, invocation or gateway.")],
    host: Host = None,
    port: Port = None,
    store: Store = None,
    bus: Annotated[str | None, option("nats://HOST[:PORT] or tls://HOST[:PORT], with commas.", "URL")] = None,
    vault: Vault = None,
    domain: Domain = None,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
    ca_file: CaFile = None,
    allow_plaintext: AllowPlaintext = None,
) -> None:
    """Run one service."""
    from fnplane.serve import serve

    _run(serve(service, _without("service", context)))


@app.command()
def agent(
    context: typer.Context,
    runtime: Annotated[str | None, option("How instances are run: process.", "KIND")] = None,
    server: Server = None,
    bus: Annotated[str | None, option("The bus, if not at the address that the plane gives.", "URL")] = None,
    data_dir: Annotated[Path | None, option("By default under ~/.local/share/fnplane-agent.", "DIR")] = None,
    fake_gpus: FakeGpus = None,
    gpus: Gpus = None,
    keep_instances: KeepInstances = None,
    host: Host = None,
    port: Annotated[int | None, option("Serve probes and metrics here; by default nothing listens.", "NUMBER")] = None,
    ca_file: CaFile = None,
    allow_process: AllowProcess = None,
    allow_plaintext: AllowPlaintext = None,
) -> None:
    """Run a registered cluster's instances on this machine. FNPLANE_CLUSTER_KEY says which cluster it is."""
    from fnplane.agent import run

    _run(run(context.params))


@cluster.command()
def register(
    context: typer.Context,
    name: Annotated[str, typer.Argument(help="A lower-case DNS label.")],
    server: Server = None,
    data_dir: Annotated[
        Path | None, option("That of the `up` on this machine, which needs no other option.", "DIR")
    ] = None,
    account: Annotated[str | None, option("The owner; by default nvcf-default.", "ID")] = None,
    region: Annotated[str | None, option("For deployments to select by.", "NAME")] = None,
    replace_key: Annotated[bool | None, flag("--replace-key", "If it exists, keep it and give it a new key.")] = None,
    ca_file: CaFile = None,
    allow_plaintext: AllowPlaintext = None,
) -> None:
    """Register a host, and print the command that runs its agent.

    For another machine's plane, set FNPLANE_TOKEN to an admin token, or FNPLANE_BOOTSTRAP_SECRET.
    """
    from fnplane.cluster import register

    _run(register(context.params))


@app.command()
def migrate(
    context: typer.Context,
    service: Annotated[
        str | None, typer.Argument(help="api, apikeys, ess, icms or invocation; by default all.")
    ] = None,
    store: Store = None,
    data_dir: Annotated[Path | None, option("Migrate the embedded store in this directory.", "DIR")] = None,
    ca_file: CaFile = None,
    allow_plaintext: AllowPlaintext = None,
) -> None:
    """Bring the store up to this release. Services also do this when they start."""
    from fnplane.serve import migrate

    _run(migrate(service, _without("service", context)))


@app.command()
def backup(
    context: typer.Context,
    file: Annotated[Path, typer.Argument(help="The file to make; it must not exist.")],
    data_dir: DataDir = None,
    store: Store = None,
    vault: Vault = None,
    ca_file: CaFile = None,
    allow_plaintext: AllowPlaintext = None,
) -> None:
    """Write the store and the vault's keys to one encrypted file. Stop the plane first.

    The passphrase is FNPLANE_PASSPHRASE, or is asked for.
    """
    from fnplane.backup.take import backup

    _run(backup(file, _without("file", context)))


@app.command()
def restore(
    context: typer.Context,
    file: Annotated[Path, typer.Argument(help="A file that `fnplane backup` made.")],
    data_dir: DataDir = None,
    store: Store = None,
    vault: Vault = None,
    ca_file: CaFile = None,
    allow_plaintext: AllowPlaintext = None,
) -> None:
    """Fill an empty store and vault, of any kind, from a backup. If it is interrupted, run it again.

    The passphrase is FNPLANE_PASSPHRASE, or is asked for.
    """
    from fnplane.backup.restore import restore

    _run(restore(file, _without("file", context)))


@app.command()
def generate_secrets(directory: Path) -> None:
    """Make the secrets that separate services and their NATS server need. Those that exist are kept."""
    from fnplane.credentials import generate

    _run(generate(directory))


def _without(argument: str, context: typer.Context) -> dict[str, Any]:
    return {name: value for name, value in context.params.items() if name != argument}


def _run(command: Coroutine[Any, Any, None]) -> None:
    import uvloop

    from fnplane_core.errors import DomainError, Misconfigured

    try:
        uvloop.run(command)
    except (Misconfigured, DomainError) as error:
        typer.echo(f"fnplane: {error}", err=True)
        raise typer.Exit(1) from None
