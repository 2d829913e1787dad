"""Tests of revoking an API key when the database's response to a write is lost."""

from datetime import timedelta

import pytest

from fnplane_apikeys.keys.service import KeyService, OwnerScope
from fnplane_apikeys.keys.store import KeyStore
from fnplane_apikeys.schema import SCHEMA
from fnplane_contracts.errors import Unavailable
from fnplane_contracts.scopes import ALL_SCOPES
from fnplane_core.bus.memory import MemoryBus
from fnplane_core.bus.notices import KEY_CHANGED
from fnplane_core.clock import utc_now
from fnplane_core.identity import Principal
from fnplane_core.identity.keys import FUNCTIONS_SERVICE
from fnplane_core.store import Keyspace
from fnplane_core.store.sqlite import SqliteStore
from tests.support.plane import policy
from tests.support.waiting import eventually


class DeleteTimesOutStore(SqliteStore):
    async def delete(self, *arguments, **options):
        await super().delete(*arguments, **options)
        raise Unavailable("It timed out.")


async def test_revocation_is_announced_even_if_the_store_response_is_lost(tmp_path):
    store, bus, notices = DeleteTimesOutStore(tmp_path / "store.db"), MemoryBus(), []
    keys = KeyService(KeyStore(Keyspace(store, SCHEMA), 1, utc_now), bus, utc_now)
    holding = OwnerScope(Principal("admin", "team", ALL_SCOPES, 0), "team", "owner", FUNCTIONS_SERVICE)
    key, value = await keys.create(
        holding,
        description="a test",
        expires_at=utc_now() + timedelta(days=1),
        authorizations=policy("invoke_function"),
        audiences=None,
    )
    KEY_CHANGED.listen(bus, notices.append)
    with pytest.raises(Unavailable):
        await keys.revoke(key)
    assert not (await keys.evaluate(value, FUNCTIONS_SERVICE)).allowed
    assert await eventually(lambda: notices) == [key.digest]
    await bus.close()
    await store.close()
