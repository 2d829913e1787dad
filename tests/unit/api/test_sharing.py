"""Tests that the two records of function sharing stay consistent under crashes and races.

One lists the accounts that a function is shared with. The other is an index of the functions shared with an account.
"""

import asyncio
from datetime import timedelta
from uuid import uuid4

import pytest

from fnplane_api.accounts.store import AccountStore
from fnplane_api.schema import SCHEMA
from fnplane_api.sharing.schemas import Party
from fnplane_api.sharing.service import SharingService, SharingTarget
from fnplane_api.versions.sharing import SharingIndex
from fnplane_api.versions.store import FunctionVersion, VersionStore
from fnplane_contracts.accounts import DEFAULT_ACCOUNT as PARTY
from fnplane_contracts.accounts import AccountLimits
from fnplane_contracts.api.functions import FunctionDefinition
from fnplane_core.clock import utc_now
from fnplane_core.store import Keyspace
from fnplane_core.store.sqlite import SqliteStore


@pytest.fixture
async def sharing_rig(tmp_path):
    database = SqliteStore(tmp_path / "store.db")
    keyspace = Keyspace(database, SCHEMA)
    store, definition = VersionStore(keyspace), FunctionDefinition(name="f", inference_url="/")
    version = FunctionVersion(
        account="owner", function_id=uuid4(), id=uuid4(), created_at=utc_now(), definition=definition
    )
    version = await store.versions.insert(version)
    yield store, SharingService(store, AccountStore(keyspace, AccountLimits()), lambda _: None, utc_now), version
    await database.close()


def stale_index_entry(version):
    return SharingIndex(party=PARTY, function_id=version.function_id, written_at=utc_now() - timedelta(days=1))


async def test_index_entry_left_by_a_crash_grants_nothing_and_is_swept(sharing_rig):
    store, sharings, version = sharing_rig
    await store.sharing_index.insert(stale_index_entry(version))
    assert await store.shared_with(PARTY) == await store.open_to(PARTY, version.function_id) == []
    await sharings.sweep()
    assert await store.sharing_index.list(PARTY) == []


async def test_sweep_that_races_a_grant_never_removes_its_index_entry(sharing_rig):
    store, sharings, version = sharing_rig
    party_list = SharingTarget(version, version.id)

    async def sweep_after(reads):
        for _ in range(reads):
            await store.sharing_index.list(PARTY)
        await sharings.sweep()

    for reads in range(8):
        await store.sharing_index.update((PARTY, version.function_id), lambda _: stale_index_entry(version))
        await asyncio.gather(sweep_after(reads), sharings.add(party_list, Party(nca_id=PARTY)))
        assert await store.shared_with(PARTY) == [version]
        await sharings.clear(party_list)


async def test_a_deleted_function_is_shared_with_nobody_and_its_lists_are_swept(sharing_rig):
    store, sharings, version = sharing_rig
    await sharings.add(SharingTarget(version, None), Party(nca_id=PARTY))
    await store.versions.delete(version)
    assert await store.shared_with(PARTY) == []
    await sharings.sweep()
    assert await store.sharings.get(version.function_id) is None
