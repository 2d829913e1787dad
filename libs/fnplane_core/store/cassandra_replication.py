"""Keeps each Cassandra keyspace at the default replication, unless another replication is configured.

The default is three replicas in each datacenter, or one replica on each node if a datacenter has fewer than three
nodes. A keyspace can have too few replicas if an older release created it, or if the ring has grown since. This module
adds replicas while the keyspace is in use.

A new replica starts empty. If a keyspace went from one replica to three at once, the two empty ones would form a
quorum, and a read could miss a row. So replicas are added one at a time. Before each step, every row is read at
consistency ALL, which makes Cassandra copy it to any replica that lacks it. A quorum then always includes a replica
that has the row.
"""

import asyncio
import logging
from collections.abc import Mapping

from fnplane_contracts.errors import Unavailable
from fnplane_core.loops import backoff
from fnplane_core.store.cassandra_session import CassandraSession

log = logging.getLogger(__name__)

Replication = Mapping[str, str | int]

_DEFAULT_REPLICAS = 3
_CHECK_SECONDS = 600
_SIMPLE_FACTOR = "replication_factor"
_MARKED_TABLE, _FILLING_COMMENT = "schema_version", "A new replica is being filled."
"""A table, and the comment that is set on it while a keyspace's new replica may still lack rows.

Every keyspace has this table. The comment is set before a replica is added, and cleared once all rows have been copied
to that replica. If a process is interrupted in between, another process sees the comment and finishes the copying.
"""


def as_cql(replication: Replication) -> str:
    return "{" + ", ".join(f"{quoted(name)}: {quoted(value)}" for name, value in replication.items()) + "}"


def quoted(value: object) -> str:
    """Return a value as a CQL string literal."""
    return "'" + str(value).replace("'", "''") + "'"


def default_for(members: Mapping[str, int]) -> Replication:
    """Return the default replication for a ring, given the number of nodes in each datacenter."""
    return {
        "class": "NetworkTopologyStrategy",
        **{name: min(count, _DEFAULT_REPLICAS) for name, count in members.items()},
    }


def next_step(current: Replication, members: Mapping[str, int]) -> Replication | None:
    """Return a keyspace's replication settings with one more replica in each datacenter that has too few.

    Return None if no datacenter has too few. `members` gives each datacenter's number of nodes. A datacenter with no
    replica at all is assumed to be excluded on purpose.
    """
    wanted = {name: min(count, _DEFAULT_REPLICAS) for name, count in members.items()}
    if str(current["class"]).endswith("SimpleStrategy"):
        # SimpleStrategy ignores datacenters, so with several a local quorum might miss every earlier replica.
        wanted = {_SIMPLE_FACTOR: min(wanted.values())} if len(wanted) == 1 else {}
    replicas = {name: int(count) for name in wanted if str(count := current.get(name, 0)).isdigit()}
    raised = {name: count + 1 for name, count in replicas.items() if 0 < count < wanted[name]}
    return {**current, **raised} if raised else None


async def keep_replicated(session: CassandraSession, keyspace: str) -> None:
    """Keep raising a keyspace's replication factor to fnplane's default as nodes are added, until cancelled.

    The default is three replicas in each datacenter, or one for each node in a smaller datacenter.
    """
    failures = 0
    while True:
        try:
            await replicate(session, keyspace)
        except Unavailable as error:
            if (failures := failures + 1).bit_count() == 1:
                log.warning("The replication of %s cannot be checked or raised yet: %s", keyspace, error)
            await asyncio.sleep(backoff(failures, first=2, maximum=_CHECK_SECONDS))
        else:
            failures = 0
            await asyncio.sleep(_CHECK_SECONDS)


async def replicate(session: CassandraSession, keyspace: str) -> None:
    """Increase a Cassandra keyspace's replication factor to fnplane's default, in steps of one.

    Every node must be up. It is safe to repeat this, to interrupt it, and to run it in several processes at once.
    """
    before = await _replication_of(session, keyspace)
    while before and (step := next_step(before, await session.members())):
        await _fill_replicas(session, keyspace)
        if (current := await _replication_of(session, keyspace)) == before:  # Otherwise another process took the step.
            await _set_comment(session, keyspace, _FILLING_COMMENT)
            await session.run(f'ALTER KEYSPACE "{keyspace}" WITH replication = {as_cql(step)}', changes_schema=True)
            log.info("The keyspace %s now has the replication %s", keyspace, as_cql(current := step))
        before = current
    query = "SELECT comment FROM system_schema.tables WHERE keyspace_name = ? AND table_name = ?"
    if (await session.read(query, [keyspace, _MARKED_TABLE])).rows == [{"comment": _FILLING_COMMENT}]:
        await _fill_replicas(session, keyspace)
        await _set_comment(session, keyspace, "")


async def is_under_replicated(session: CassandraSession, keyspace: str) -> bool:
    current = await _replication_of(session, keyspace)
    return bool(current and next_step(current, await session.members()))


async def _set_comment(session: CassandraSession, keyspace: str, comment: str) -> None:
    await session.run(
        f'ALTER TABLE "{keyspace}"."{_MARKED_TABLE}" WITH comment = {quoted(comment)}', changes_schema=True
    )


async def _replication_of(session: CassandraSession, keyspace: str) -> Replication | None:
    page = await session.read("SELECT replication FROM system_schema.keyspaces WHERE keyspace_name = ?", [keyspace])
    return (
        {name: int(value) if value.isdigit() else value for name, value in page.rows[0]["replication"].items()}
        if page.rows
        else None
    )


async def _fill_replicas(session: CassandraSession, keyspace: str) -> None:
    """Read every table of a keyspace at ALL, so that read repair copies each row to all of its replicas."""
    if not (await session.await_schema_agreement() and await session.all_are_up()):
        raise Unavailable("A member of the ring is down, or has yet to learn of a change of schema.")
    tables = await session.read("SELECT table_name FROM system_schema.tables WHERE keyspace_name = ?", [keyspace])
    for table in tables.rows:
        await session.read_all_replicas(f'SELECT * FROM "{keyspace}"."{table["table_name"]}"')
