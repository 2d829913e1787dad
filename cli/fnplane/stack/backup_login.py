"""The credentials of the container that runs `fnplane backup` and `fnplane restore`."""

from urllib.parse import quote

from fnplane.credentials import Credentials

BACKUP = "backup"


def add_backup_store(credentials: Credentials, host: str) -> None:
    """Give the backup container the superuser's credentials for the bundled Cassandra."""
    password = quote(credentials.kept("cassandra", "cassandra.password"), safe="")
    credentials.files[BACKUP]["fnplane_store"] = f"cassandra://cassandra:{password}@{host}"
