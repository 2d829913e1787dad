"""The logins of the container that runs `fnplane backup` and `fnplane restore`. They reach every service's data."""

from urllib.parse import quote

from fnplane.credentials import Credentials

BACKUP = "backup"


def add_backup_store(credentials: Credentials, host: str) -> None:
    """Give the backup container the superuser of the plane's own Cassandra."""
    password = quote(credentials.kept("cassandra", "cassandra.password"), safe="")
    credentials.files[BACKUP]["fnplane_store"] = f"cassandra://cassandra:{password}@{host}"
