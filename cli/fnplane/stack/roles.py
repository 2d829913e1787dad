"""Replaces the default password of Cassandra's superuser, and creates a role for each service."""

import asyncio
import ssl
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from fnplane.stack import program
from fnplane_core.errors import Unavailable
from fnplane_core.settings import Settings, load
from fnplane_core.store.cassandra_link import Address, Link
from fnplane_core.trust import Trust

_SUPERUSER = _FACTORY_PASSWORD = "cassandra"
_PORT = 9042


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
    async with _as_superuser(host, passwords[_SUPERUSER], tls) as link:
        known = {row["role"] for row in (await link.read("SELECT role FROM system_auth.roles", [])).rows}
        found = await link.read("SELECT keyspace_name FROM system_schema.keyspaces", [])
        keyspaces = {row["keyspace_name"] for row in found.rows}
        for role, password in passwords.items():
            if role != _SUPERUSER:
                verb = "ALTER" if role in known else "CREATE"
                await _run(link, f"{verb} ROLE {_text(role)} WITH LOGIN = true AND PASSWORD = {_text(password)}")
                # A role gets all permissions on a keyspace that it creates, and none on any other keyspace.
                await _run(link, f"GRANT CREATE ON ALL KEYSPACES TO {_text(role)}")
                if (keyspace := f"fnplane_{role}") in keyspaces:  # After a restore, the superuser owns the keyspace.
                    await _run(link, f"GRANT ALL PERMISSIONS ON KEYSPACE {keyspace} TO {_text(role)}")


@asynccontextmanager
async def _as_superuser(host: str, password: str, tls: ssl.SSLContext | None) -> AsyncIterator[Link]:
    """Yield a connection as the superuser, first replacing its default password if that is still in use."""
    ours, factory = (Link(Address(((host, _PORT),), _SUPERUSER, it), None, tls) for it in (password, _FACTORY_PASSWORD))
    try:
        try:
            await _run(ours, "SELECT key FROM system.local")
        except Unavailable:
            await _run(factory, f"ALTER ROLE {_SUPERUSER} WITH PASSWORD = {_text(password)}")
            yield factory
        else:
            yield ours
    finally:
        await ours.close()
        await factory.close()


async def _run(link: Link, statement: str) -> None:
    await link.run(statement, changes_schema=True)  # Marked as a schema change to get the longer timeout.


def _text(value: str) -> str:
    return "'" + value.replace("'", "''") + "'"


async def main() -> None:
    settings = load(RolesSettings)
    passwords = {path.stem: path.read_text().strip() for path in settings.secrets_dir.glob("*.password")}
    tls = Trust(settings.ca_file, "FNPLANE_CA_FILE") if settings.ca_file else None
    give_up, said = time.monotonic() + settings.patience_seconds, None
    while True:
        try:
            await make_roles(settings.cassandra_host, passwords, tls)
            break
        except Unavailable as error:  # Retry failed logins too: the port opens before the superuser exists.
            if time.monotonic() > give_up:
                raise Unavailable(f"{error} If it refuses the password, restore the secrets of its data.") from None
            if said != (said := str(error)):
                print(f"Waiting. {error}")
            await asyncio.sleep(1)
    print(f"Cassandra has the roles {', '.join(sorted(passwords))}.")


if __name__ == "__main__":
    program.run(main)
