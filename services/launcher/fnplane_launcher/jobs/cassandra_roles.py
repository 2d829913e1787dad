"""Replaces the default password of Cassandra's superuser, and creates a role for each service."""

import asyncio
import ssl
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from fnplane_contracts.errors import Unavailable
from fnplane_core.net.trust import ReloadingTrustContext
from fnplane_core.settings import Settings, load
from fnplane_core.store.cassandra_session import CassandraAddress, CassandraSession
from fnplane_launcher.jobs import entrypoint

_SUPERUSER = _DEFAULT_PASSWORD = "cassandra"
_PORT = 9042
_TIMEOUT = 30  # The same as `backends.COMMAND_TIMEOUT`. Importing that module would load FastAPI for this small job.


class RolesSettings(Settings):
    """The settings of the job that creates Cassandra's roles."""

    cassandra_host: str
    """The Cassandra host to connect to."""
    secrets_dir: Path
    """The directory that holds a file `<role>.password` for each role."""
    ca_file: Path | None = None
    """The CA certificates with which to verify Cassandra. If it is set, the connection uses TLS."""
    patience_seconds: int = 600
    """How many seconds to keep retrying while Cassandra is unavailable."""


async def make_roles(host: str, passwords: dict[str, str], tls: ssl.SSLContext | None) -> None:
    """Create or update a Cassandra role (a login) for each service in `passwords`.

    `passwords` maps role names to passwords. It must also hold the password of Cassandra's superuser, as whom this
    function connects.
    """
    async with _as_superuser(host, passwords[_SUPERUSER], tls) as session:
        existing_roles = {row["role"] for row in (await session.read("SELECT role FROM system_auth.roles", [])).rows}
        result = await session.read("SELECT keyspace_name FROM system_schema.keyspaces", [])
        keyspaces = {row["keyspace_name"] for row in result.rows}
        for role, password in passwords.items():
            if role != _SUPERUSER:
                verb = "ALTER" if role in existing_roles else "CREATE"
                await session.run(
                    f"{verb} ROLE {_cql_string(role)} WITH LOGIN = true AND PASSWORD = {_cql_string(password)}"
                )
                # A role gets all permissions on a keyspace that it creates, and none on any other keyspace.
                await session.run(f"GRANT CREATE ON ALL KEYSPACES TO {_cql_string(role)}")
                if (keyspace := f"fnplane_{role}") in keyspaces:  # After a restore, the superuser owns the keyspace.
                    await session.run(f"GRANT ALL PERMISSIONS ON KEYSPACE {keyspace} TO {_cql_string(role)}")


@asynccontextmanager
async def _as_superuser(host: str, password: str, tls: ssl.SSLContext | None) -> AsyncIterator[CassandraSession]:
    """Yield a connection as the superuser, first replacing its default password if that is still in use."""
    configured, default = (
        CassandraSession(CassandraAddress(((host, _PORT),), _SUPERUSER, candidate), None, tls, timeout=_TIMEOUT)
        for candidate in (password, _DEFAULT_PASSWORD)
    )
    try:
        try:
            await configured.run("SELECT key FROM system.local")
        except Unavailable:
            await default.run(f"ALTER ROLE {_SUPERUSER} WITH PASSWORD = {_cql_string(password)}")
            yield default
        else:
            yield configured
    finally:
        await configured.close()
        await default.close()


def _cql_string(value: str) -> str:
    return "'" + value.replace("'", "''") + "'"


async def main() -> None:
    settings = load(RolesSettings)
    passwords = {path.stem: path.read_text().strip() for path in settings.secrets_dir.glob("*.password")}
    tls = ReloadingTrustContext(settings.ca_file, "FNPLANE_CA_FILE") if settings.ca_file else None
    deadline, last_error = time.monotonic() + settings.patience_seconds, None
    while True:
        try:
            await make_roles(settings.cassandra_host, passwords, tls)
            break
        except Unavailable as error:  # Retry failed logins too: the port opens before the superuser exists.
            if time.monotonic() > deadline:
                raise Unavailable(f"{error} If it refuses the password, restore the secrets of its data.") from None
            if last_error != (last_error := str(error)):
                print(f"Waiting. {error}")
            await asyncio.sleep(1)
    print(f"Cassandra has the roles {', '.join(sorted(passwords))}.")


if __name__ == "__main__":
    entrypoint.run(main)
