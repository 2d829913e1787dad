"""Replaces the password that Cassandra's superuser starts with, and makes a role for each service."""

import sys
import time
from pathlib import Path

from cassandra.auth import PlainTextAuthProvider
from cassandra.cluster import EXEC_PROFILE_DEFAULT, Cluster, ExecutionProfile, NoHostAvailable, Session
from cassandra.policies import RoundRobinPolicy

SECRETS = Path("/secrets")
SUPERUSER = FACTORY_PASSWORD = "cassandra"
PATIENCE_SECONDS = 180


def connect(password: str) -> Session:
    return Cluster(
        ["cassandra"],
        auth_provider=PlainTextAuthProvider(SUPERUSER, password),
        execution_profiles={EXEC_PROFILE_DEFAULT: ExecutionProfile(RoundRobinPolicy(), request_timeout=60)},
        protocol_version=4,
        schema_metadata_enabled=False,
        connect_timeout=30,
        control_connection_timeout=30,
    ).connect()


def log_in(password: str) -> Session:
    """The port opens before the superuser exists, so a refusal may only mean that it is early."""
    give_up = time.monotonic() + PATIENCE_SECONDS
    while True:
        try:
            return connect(password)
        except NoHostAvailable as error:
            if time.monotonic() > give_up:
                sys.exit(f"Cassandra takes neither the password in the volume secrets-cassandra nor its own: {error}")
        try:
            session = connect(FACTORY_PASSWORD)
        except NoHostAvailable:
            time.sleep(1)
        else:
            session.execute(f"ALTER ROLE {SUPERUSER} WITH PASSWORD = %s", [password])
            return session


def main() -> None:
    passwords = {path.stem: path.read_text().strip() for path in SECRETS.glob("*.password")}
    session = log_in(passwords.pop(SUPERUSER))
    for role, password in passwords.items():
        session.execute("CREATE ROLE IF NOT EXISTS %s WITH LOGIN = true AND PASSWORD = %s", [role, password])
        # A role has every right on the keyspace that it creates, and can read or write no other.
        session.execute("GRANT CREATE ON ALL KEYSPACES TO %s", [role])
    session.cluster.shutdown()
    print(f"Cassandra has the roles {', '.join(sorted(passwords))}.")


if __name__ == "__main__":
    main()
