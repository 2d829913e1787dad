"""The commands that maintain a control plane's data: `migrate`, `backup`, `restore` and `generate-secrets`."""

from pathlib import Path
from typing import Annotated

import typer

from fnplane.commands.options import (
    AllowPlaintext,
    CaFile,
    DataDir,
    Store,
    Vault,
    either,
    option,
)
from fnplane.commands.runner import LinuxCommand, params_except, run_async
from fnplane_contracts.services import services_using

app = typer.Typer()

Blobs = Annotated[str | None, option("Where results and assets are kept. Default: in the data directory.", "LOCATION")]


@app.command(cls=LinuxCommand)
def migrate(
    context: typer.Context,
    service: Annotated[
        str | None, typer.Argument(help=f"The service: {either(sorted(services_using('store')))}. Default: all.")
    ] = None,
    store: Store = None,
    data_dir: Annotated[Path | None, option("Migrate the embedded store in this directory.", "DIR")] = None,
    ca_file: CaFile = None,
    allow_plaintext: AllowPlaintext = None,
) -> None:
    """Migrate the store to this release's schema. Services also do this when they start."""
    from fnplane.admin.migrate import migrate

    run_async(migrate(service, params_except("service", context)))


@app.command(cls=LinuxCommand)
def backup(
    context: typer.Context,
    file: Annotated[Path, typer.Argument(help="The file to create, which must not exist; - for standard output.")],
    data_dir: DataDir = None,
    store: Store = None,
    vault: Vault = None,
    blobs: Blobs = None,
    ca_file: CaFile = None,
    allow_plaintext: AllowPlaintext = None,
) -> None:
    """Back up a control plane to one encrypted file.

    The backup holds the database, the vault's keys and stored files. The control plane can keep serving meanwhile. The
    passphrase is read from FNPLANE_PASSPHRASE or a prompt.
    """
    from fnplane.admin.backup.create import backup

    run_async(backup(file, params_except("file", context)))


@app.command(cls=LinuxCommand)
def restore(
    context: typer.Context,
    file: Annotated[Path, typer.Argument(help="A file from `fnplane backup`; - for standard input.")],
    data_dir: DataDir = None,
    store: Store = None,
    vault: Vault = None,
    blobs: Blobs = None,
    ca_file: CaFile = None,
    allow_plaintext: AllowPlaintext = None,
) -> None:
    """Restore a backup, including stored files, into an empty store and vault.

    A SQLite backup can be restored into Cassandra, for example. If the restore is interrupted, run it again. The
    backup's passphrase is read from FNPLANE_PASSPHRASE or a prompt.
    """
    from fnplane.admin.backup.restore import restore

    run_async(restore(file, params_except("file", context)))


@app.command(cls=LinuxCommand)
def generate_secrets(
    directory: Annotated[Path, typer.Argument(help="Where to write the secrets, with a folder for each service.")],
) -> None:
    """Generate the secrets for separately run services.

    This includes the configuration of their NATS server. Existing secrets are kept.
    """
    from fnplane_launcher.control_plane.service_secrets import generate_service_secrets

    run_async(generate_service_secrets(directory))
