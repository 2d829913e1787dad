import pytest

from fnplane_core.store.sqlite import SqliteStore
from tests.services.icms import Icms


@pytest.fixture
async def icms(tmp_path):
    store = SqliteStore(tmp_path / "store.db")
    yield Icms(store)
    await store.close()
