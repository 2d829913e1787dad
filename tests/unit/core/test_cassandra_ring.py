"""Tests of how many copies of its data a Cassandra keyspace keeps when no replication is configured.

They also check that an existing keyspace's replication factor is raised, and is never lowered.
"""

import asyncio
from contextlib import AsyncExitStack, ExitStack
from functools import partial

import pytest

from fnplane_core.loops import retry_while_unavailable
from fnplane_core.store import Keyspace, Migration, Record, Schema
from fnplane_core.store.cassandra import CassandraStore
from fnplane_core.store.cassandra_replication import default_for, next_step
from fnplane_core.store.record import RecordCodec
from fnplane_launcher.backends import SERVICE_TIMEOUT
from tests.support.servers.cassandra import CassandraMember
from tests.support.servers.process import run_in_parallel
from tests.support.waiting import DEADLINE, eventually, until

SIMPLE, BY_DATACENTER = {"class": "SimpleStrategy"}, {"class": "NetworkTopologyStrategy"}


class Note(Record):
    table_name = "note"
    partition_key = ("number",)

    number: int
    text: str = "kept"


def schema(service):
    return Schema(service, (Migration(1, adds=(Note,)),))


def test_default_replication_is_three_or_the_size_of_a_smaller_datacenter():
    assert default_for({"a": 1, "b": 2, "c": 7}) == BY_DATACENTER | {"a": 1, "b": 2, "c": 3}


@pytest.mark.parametrize(
    ("current", "members", "raised"),
    [
        (SIMPLE | {"replication_factor": 1}, {"a": 5}, {"replication_factor": 2}),
        (SIMPLE | {"replication_factor": 1}, {"a": 1}, None),
        (SIMPLE | {"replication_factor": 1}, {"a": 3, "b": 3}, None),
        (BY_DATACENTER | {"a": 2, "b": 1}, {"a": 3, "b": 1}, {"a": 3}),
        (BY_DATACENTER | {"a": 3}, {"a": 9, "b": 3}, None),
        (BY_DATACENTER | {"a": 5}, {"a": 4}, None),
    ],
)
def test_replication_rises_one_step_at_a_time_and_never_falls(current, members, raised):
    assert next_step(current, members) == (raised and current | raised)


@pytest.fixture
def ring():
    with ExitStack() as stack:
        members = CassandraMember.ring(3)
        for member in members:
            stack.callback(member.remove)
        run_in_parallel(CassandraMember.start, members)
        until(lambda: all(member.reaches_its_peers() for member in members))
        yield members


@pytest.mark.real
@pytest.mark.timeout(900)
async def test_new_and_old_keyspaces_survive_losing_one_of_three_nodes(ring):
    def replication_of(service):
        query = f"SELECT replication FROM system_schema.keyspaces WHERE keyspace_name = 'fnplane_{service}'"
        return dict(ring[0].execute(query)[0]["replication"])

    async def numbers():
        return sorted([note.number async for note in notes.scan()])

    async def has_three_copies():
        assert await retry_while_unavailable("Reading", numbers) == list(
            range(40)
        )  # Every row must be readable at every step.
        query = "SELECT comment FROM system_schema.tables WHERE keyspace_name = 'fnplane_old'"
        is_raised = replication_of("old")["replication_factor"] == "3"
        # A table comment marks a copy that is still being filled.
        return is_raised and not any(table["comment"] for table in ring[0].execute(query))

    async with AsyncExitStack() as stack:
        await stack.enter_async_context(asyncio.timeout(5 * DEADLINE))
        earlier = CassandraStore(ring[0].url, timeout=SERVICE_TIMEOUT, replication=SIMPLE | {"replication_factor": 1})
        store = CassandraStore(ring[0].url, timeout=SERVICE_TIMEOUT)  # The URL names only one of the nodes.
        for each in (earlier, store):
            stack.push_async_callback(each.close)
        notes = Keyspace(earlier, schema("old")).table(Note)
        for number in range(40):
            await retry_while_unavailable(
                "Writing", partial(notes.insert, Note(number=number))
            )  # A new ring is slow at first.
        assert replication_of("old")["replication_factor"] == "1"

        await retry_while_unavailable("Creating", partial(store.ensure, RecordCodec("new", Note).layout))
        assert replication_of("new")["datacenter1"] == "3"
        notes = Keyspace(store, schema("old")).table(Note)
        await eventually(has_three_copies, within=3 * DEADLINE)
        ring[2].stop()
        assert await retry_while_unavailable("Reading", numbers) == list(range(40))
