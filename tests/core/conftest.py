"""One fixture for each port, with a parameter for each backend."""

import pytest

from fnplane_core.bus.memory import MemoryBus
from fnplane_core.store.sqlite import SqliteStore
from fnplane_core.vault.keyfile import KeyFile


@pytest.fixture(params=["sqlite"])
async def store(tmp_path):
    store = SqliteStore(tmp_path / "store.db")
    yield store
    await store.close()


@pytest.fixture(params=["memory"])
async def bus():
    bus = MemoryBus()
    yield bus
    await bus.close()


@pytest.fixture(params=["keyfile"])
async def vault(tmp_path):
    vault = KeyFile(tmp_path / "keys.json")
    yield vault
    await vault.close()
