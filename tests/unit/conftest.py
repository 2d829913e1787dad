"""Fixtures for the store, the bus and the vault, and for an in-process `icms`.

A test that uses the store, the bus or the vault runs once with each implementation of it. An implementation's driver is
imported only when a test needs it.
"""

import secrets
from contextlib import closing

import pytest

from fnplane_core.bus import is_connected
from fnplane_core.bus.memory import MemoryBus
from fnplane_core.bus.unix import UnixBus, serving_bus
from fnplane_core.store.sqlite import SqliteStore
from fnplane_core.vault.keyfile import FileVault
from fnplane_launcher.processes.forwarding import PrivateSocket
from tests.support.icms_rig import IcmsRig
from tests.support.waiting import DEADLINE, eventually


def real_backend(backend):
    return pytest.param(backend, marks=pytest.mark.real)


@pytest.fixture
def prefix():
    """A unique prefix that keeps this test's data apart on a shared server."""
    return f"t{secrets.token_hex(4)}_"


@pytest.fixture(params=["sqlite", real_backend("cassandra")])
async def store(request, tmp_path, prefix):
    if request.param == "sqlite":
        store = SqliteStore(tmp_path / "store.db")
    else:
        from fnplane_core.store.cassandra import CassandraStore

        store = CassandraStore(
            request.getfixturevalue("cassandra_server").url, timeout=DEADLINE, keyspace_prefix=prefix
        )
    yield store
    await store.close()


@pytest.fixture(params=["memory", "unix", real_backend("nats")])
async def bus(request):
    if request.param == "memory":
        bus = MemoryBus()
        yield bus
        await bus.close()
    elif request.param == "unix":
        with closing(PrivateSocket()) as private:
            async with serving_bus(MemoryBus(), private.listener):
                bus = UnixBus(private.path)
                await eventually(lambda: is_connected(bus))
                yield bus
                await bus.close()
    else:
        from fnplane_core.bus.nats import NatsBus
        from tests.support.servers import NatsServer

        with NatsServer() as server:
            bus = NatsBus(server.url, name="tests")
            await bus.connected()
            yield bus
            await bus.close()


@pytest.fixture(params=["keyfile", real_backend("openbao")])
async def vault(request, tmp_path, prefix):
    if request.param == "keyfile":
        vault = FileVault(tmp_path / "keys.json")
    else:
        from fnplane_core.vault.openbao import OpenBaoVault, TokenAuth

        server = request.getfixturevalue("vault_server")
        vault = OpenBaoVault(server.url, TokenAuth(server.token), timeout=DEADLINE, prefix=prefix)
    yield vault
    await vault.close()


@pytest.fixture
async def icms(tmp_path):
    store = SqliteStore(tmp_path / "store.db")
    yield IcmsRig(store)
    await store.close()
