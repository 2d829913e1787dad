"""Tests of telemetry endpoints on a real store and a real `ess`, under races and cancelled requests."""

import asyncio
import random
from contextlib import suppress
from datetime import timedelta
from types import SimpleNamespace
from uuid import uuid4

import pytest

import fnplane_api.schema
import fnplane_ess.schema
from fnplane_api.accounts.store import AccountStore
from fnplane_api.telemetries.credentials import TelemetryCredentials
from fnplane_api.telemetries.schemas import NewTelemetry
from fnplane_api.telemetries.service import TelemetryService
from fnplane_api.telemetries.store import AccountTelemetries
from fnplane_api.versions.store import FunctionVersion, VersionStore
from fnplane_contracts.accounts import AccountLimits
from fnplane_contracts.api.functions import FunctionDefinition
from fnplane_contracts.errors import DomainError
from fnplane_contracts.telemetries import Telemetries, destination_path
from fnplane_core.net.egress import EgressGuard
from fnplane_core.store import Keyspace
from fnplane_core.store.sqlite import SqliteStore
from fnplane_core.vault.keyfile import FileVault
from fnplane_ess.envelope import EnvelopeCipher
from fnplane_ess.secrets.service import SecretService
from tests.support.builders import NOW
from tests.support.in_process_ess import InProcessEss
from tests.support.otlp import telemetry


@pytest.fixture
async def api(tmp_path):
    store, api = SqliteStore(tmp_path / "store.db"), SimpleNamespace(now=NOW)
    api_keyspace, ess_keyspace = Keyspace(store, fnplane_api.schema.SCHEMA), Keyspace(store, fnplane_ess.schema.SCHEMA)
    api.ess = InProcessEss(
        SecretService(
            ess_keyspace, EnvelopeCipher(ess_keyspace, FileVault(tmp_path / "keys.json"), lambda: NOW), lambda: NOW
        )
    )
    api.destinations = TelemetryService(
        api_keyspace.table(AccountTelemetries),
        TelemetryCredentials(api_keyspace, api.ess, lambda: api.now),
        VersionStore(api_keyspace),
        AccountStore(api_keyspace, AccountLimits()),
        EgressGuard(()),
        lambda _: None,
        lambda: api.now,
    )
    await api.destinations.add("team", new_telemetry())
    yield api
    await store.close()


def new_telemetry():
    return NewTelemetry.model_validate(telemetry())


async def test_sweep_leaves_one_credential_for_each_telemetry_after_cancelled_requests(api):
    service, rng = api.destinations, random.Random(0)
    for _ in range(15):
        id = (await service.add("team", new_telemetry())).telemetry_id
        requests = (
            service.add("team", new_telemetry()),
            service.replace_secret("team", id, new_telemetry().secret),
            service.delete("team", id),
        )
        tasks = [asyncio.create_task(request) for request in requests]
        await asyncio.wait(tasks, timeout=rng.uniform(0.001, 0.03))
        for task in tasks:
            task.cancel()
            with suppress(asyncio.CancelledError, DomainError):
                await task
    api.now += timedelta(minutes=6)
    await service.credentials.sweep()
    kept = {destination_path("team", it.telemetry_id) for it in await service.all("team")}
    assert await api.ess.paths("telemetries") == kept


async def test_function_registered_during_a_deletion_keeps_its_telemetry(api, monkeypatch):
    service, versions = api.destinations, api.destinations.versions.versions
    (created,) = await service.all("team")
    wanted, listed = Telemetries(logs_telemetry_id=created.telemetry_id), versions.list

    async def list_then_register(account):
        monkeypatch.undo()
        before, definition = await listed(account), FunctionDefinition(name="a", inference_url="/", telemetries=wanted)
        async with service.holding(account, wanted):
            await versions.insert(
                FunctionVersion(account=account, function_id=uuid4(), id=uuid4(), created_at=NOW, definition=definition)
            )
        return before

    monkeypatch.setattr(versions, "list", list_then_register)
    with pytest.raises(DomainError, match=r"Function .* uses"):
        await service.delete("team", created.telemetry_id)


async def test_hold_of_a_crashed_registration_expires(api):
    (created,) = await api.destinations.all("team")
    wanted = Telemetries(logs_telemetry_id=created.telemetry_id)
    await api.destinations.hold("team", uuid4(), wanted, until=NOW + timedelta(minutes=5))
    with pytest.raises(DomainError, match="being registered"):
        await api.destinations.delete("team", created.telemetry_id)
    api.now += timedelta(minutes=6)
    await api.destinations.delete("team", created.telemetry_id)
    assert not await api.destinations.all("team")
