"""Stops `fnplane up` from starting on a data directory that has lost its database or its key file.

With an empty database, the control plane would not recognise the instances that it had left running, and would stop
them.
"""

from pathlib import Path

from fnplane_contracts import local_paths
from fnplane_contracts.errors import Misconfigured
from fnplane_core.store import Store
from fnplane_core.store.keyspace import SchemaVersion
from fnplane_core.store.sqlite import SqliteStore
from fnplane_core.vault import Vault
from fnplane_core.vault.keyfile import FileVault
from fnplane_ess.envelope import DataKey
from fnplane_launcher.raw_store import read_records


async def require_intact(directory: Path, store: Store, vault: Vault) -> None:
    """Raise `Misconfigured` if the data directory has lost the contents of its database or its key file.

    Empty files do not prove a loss. They are normal in a new directory, or after a first start that was killed partway.

    A first start always writes five things in the same order: the database's schema, the master key, the data key
    (which encrypts secrets, and is kept in the database), the signing keys, and the file with the server's URL. So if
    one of these exists while an earlier one is missing, the earlier one was lost.
    """
    keys = await vault.names() if isinstance(vault, FileVault) else []
    has_served = (directory / local_paths.URL_FILE).exists() or any(not name.startswith("ess/") for name in keys)
    has_data_key = False
    if isinstance(store, SqliteStore):
        # Do not open an empty file: SQLite would delete its write-ahead log, which may hold the only remaining data.
        versions = await read_records(store, "ess", SchemaVersion) if _size(store.path) else []
        if any(version.restoring for version in versions):
            return  # The services reject a partly restored store, and say what to do.
        has_data_key = bool(versions and await read_records(store, "ess", DataKey))
        if (keys and not versions) or (has_served and not has_data_key):
            raise _lost_file_error(store.path, directory, "records", "--store")
    if isinstance(vault, FileVault) and not keys and (has_served or has_data_key):
        raise _lost_file_error(vault.path, directory, "master key", "--vault")


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _lost_file_error(path: Path, directory: Path, contents: str, option: str) -> Misconfigured:
    return Misconfigured(
        f"{path} is {'empty' if path.exists() else 'missing'}, but the data directory {directory} has been used and "
        f"needs its {contents}. Put the file back, run `fnplane restore`, or give the {option} that it was used with. "
        "To begin again with nothing, choose another --data-dir."
    )
