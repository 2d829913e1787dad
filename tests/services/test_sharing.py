"""Tests that a function's grants and the sharing index stay consistent under crashes and races."""

import asyncio
from datetime import timedelta
from uuid import uuid4

import pytest

from fnplane_api.accounts.store import Accounts
from fnplane_api.functions.model import Definition
from fnplane_api.schema import SCHEMA
from fnplane_api.sharing.schemas import Party
from fnplane_api.sharing.service import PartyList, Sharings
from fnplane_api.sharing.store import SharingLead
from fnplane_api.store import Version, VersionStore
from fnplane_core.clients.accounts import Limits
from fnplane_core.clock import utc_now
from fnplane_core.identity import DEFAULT_ACCOUNT as PARTY
from fnplane_core.store import Keyspace
from fnplane_core.store.sqlite import SqliteStore


@pytest.fixture
async def owned(tmp_path):
    database = SqliteStore(tmp_path / "store.db")
    keyspace = Keyspace(database, SCHEMA)
    store, definition = VersionStore(keyspace), Definition(name="f", inference_url="/")
    version = Version(account="owner", function_id=uuid4(), id=uuid4(), created_at=utc_now(), definition=definition)
    version = await store.versions.insert(version)
    yield store, Sharings(store, Accounts(keyspace, Limits()), lambda _: None, utc_now), version
    await database.close()


def old_lead(version):
    return SharingLead(party=PARTY, function_id=version.function_id, written_at=utc_now() - timedelta(days=1))


async def test_a_lead_that_a_crash_left_grants_nothing_and_is_swept(owned):
    store, sharings, version = owned
    await store.leads.insert(old_lead(version))
    assert await store.shared_with(PARTY) == await store.open_to(PARTY, version.function_id) == []
    await sharings.sweep()
    assert await store.leads.list(PARTY) == []


async def test_a_sweep_that_races_a_grant_never_takes_its_lead(owned):
    store, sharings, version = owned
    which = PartyList(version, version.id)

    async def sweep_after(reads):
        for _ in range(reads):
            await store.leads.list(PARTY)
        await sharings.sweep()

    for reads in range(8):
        await store.leads.update((PARTY, version.function_id), lambda _: old_lead(version))
        await asyncio.gather(sweep_after(reads), sharings.add(which, Party(nca_id=PARTY)))
        assert await store.shared_with(PARTY) == [version]
        await sharings.clear(which)


async def test_a_deleted_function_is_shared_with_nobody_and_its_lists_are_swept(owned):
    store, sharings, version = owned
    await sharings.add(PartyList(version, None), Party(nca_id=PARTY))
    await store.versions.delete(version)
    assert await store.shared_with(PARTY) == []
    await sharings.sweep()
    assert await store.sharings.get(version.function_id) is None
