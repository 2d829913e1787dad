"""The commands that look after a plane's store and secrets."""

from pathlib import Path
from typing import Annotated

import typer

from fnplane.commands.options import (
    AllowPlaintext,
    CaFile,
    DataDir,
    Store,
    Vault,
    option,
)
from fnplane.commands.running import run_to_end, without

app = typer.Typer()

Blobs = Annotated[str | None, option("Where results and assets are; by default in the data directory.", "LOCATION")]


@app.command()
def migrate(
    context: typer.Context,
    service: Annotated[
        str | None, typer.Argument(help="api, apikeys, ess, icms, invocation or tasks; by default all.")
    ] = None,
    store: Store = None,
    data_dir: Annotated[Path | None, option("Migrate the embedded store in this directory.", "DIR")] = None,
    ca_file: CaFile = None,
    allow_plaintext: AllowPlaintext = None,
) -> None:
    """Bring the store up to this release. Services also do this when they start."""
    from fnplane.migrate import migrate

    run_to_end(migrate(service, without("service", context)))


@app.command()
def backup(
    context: typer.Context,
    file: Annotated[Path, typer.Argument(help="The file to make, which must not exist; - for standard output.")],
    data_dir: DataDir = None,
    store: Store = None,
    vault: Vault = None,
    blobs: Blobs = None,
    ca_file: CaFile = None,
    allow_plaintext: AllowPlaintext = None,
) -> None:
    """Write the store, the vault's keys and the blobs to one encrypted file. The plane can go on serving.

    The passphrase is FNPLANE_PASSPHRASE, or is asked for.
    """
    from fnplane.backup.take import backup

    run_to_end(backup(file, without("file", context)))


@app.command()
def restore(
    context: typer.Context,
    file: Annotated[Path, typer.Argument(help="A file that `fnplane backup` made; - for standard input.")],
    data_dir: DataDir = None,
    store: Store = None,
    vault: Vault = None,
    blobs: Blobs = None,
    ca_file: CaFile = None,
    allow_plaintext: AllowPlaintext = None,
) -> None:
    """Fill an empty store and vault, of any kind, and the blobs from a backup. If it is interrupted, run it again.

    The passphrase is FNPLANE_PASSPHRASE, or is asked for.
    """
    from fnplane.backup.restore import restore

    run_to_end(restore(file, without("file", context)))


@app.command()
def generate_secrets(directory: Path) -> None:
    """Make the secrets that separate services and their NATS server need. Those that exist are kept."""
    from fnplane.credentials import generate

    run_to_end(generate(directory))
