"""Tests of revoking a key when the store's response is lost."""

from datetime import timedelta

import pytest

from fnplane_apikeys.keys.service import Holding, Keys
from fnplane_apikeys.keys.store import KeyStore
from fnplane_apikeys.schema import SCHEMA
from fnplane_core.bus.memory import MemoryBus
from fnplane_core.clock import utc_now
from fnplane_core.errors import Unavailable
from fnplane_core.identity import Principal
from fnplane_core.identity.keys import FUNCTIONS_SERVICE
from fnplane_core.identity.scopes import EVERY_SCOPE
from fnplane_core.notices import KEY_CHANGED
from fnplane_core.store import Keyspace
from fnplane_core.store.sqlite import SqliteStore
from tests.e2e.plane import policy
from tests.waiting import eventually


class LosesItsAnswers(SqliteStore):
    async def delete(self, *arguments, **options):
        await super().delete(*arguments, **options)
        raise Unavailable("It timed out.")


async def test_a_revocation_whose_answer_the_store_lost_is_announced(tmp_path):
    store, bus, heard = LosesItsAnswers(tmp_path / "store.db"), MemoryBus(), []
    keys = Keys(KeyStore(Keyspace(store, SCHEMA)), bus, utc_now)
    holding = Holding(Principal("admin", "team", EVERY_SCOPE, 0), "team", "owner", FUNCTIONS_SERVICE)
    key, value = await keys.create(
        holding,
        description="a test",
        expires_at=utc_now() + timedelta(days=1),
        authorizations=policy("invoke_function"),
        audiences=None,
    )
    KEY_CHANGED.listen(bus, heard.append)
    with pytest.raises(Unavailable):
        await keys.revoke(key)
    assert not (await keys.evaluate(value, FUNCTIONS_SERVICE)).allowed
    assert await eventually(lambda: heard) == [key.digest]
    await bus.close()
    await store.close()
