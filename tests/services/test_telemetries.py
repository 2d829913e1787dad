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
from fnplane_api.accounts.store import Accounts
from fnplane_api.functions.model import Definition
from fnplane_api.store import Version, VersionStore
from fnplane_api.telemetries.credentials import Credentials
from fnplane_api.telemetries.schemas import NewTelemetry
from fnplane_api.telemetries.service import Destinations
from fnplane_api.telemetries.store import AccountTelemetries
from fnplane_core.clients.accounts import Limits
from fnplane_core.errors import DomainError
from fnplane_core.outbound import Outbound
from fnplane_core.store import Keyspace
from fnplane_core.store.sqlite import SqliteStore
from fnplane_core.telemetries import Telemetries, destination_path
from fnplane_core.vault.keyfile import KeyFile
from fnplane_ess.envelope import Envelope
from fnplane_ess.secrets.service import Secrets
from tests.e2e.otlp import telemetry
from tests.services.builders import NOW
from tests.services.test_registries import Ess


@pytest.fixture
async def api(tmp_path):
    store, api = SqliteStore(tmp_path / "store.db"), SimpleNamespace(now=NOW)
    ours, theirs = Keyspace(store, fnplane_api.schema.SCHEMA), Keyspace(store, fnplane_ess.schema.SCHEMA)
    api.ess = Ess(Secrets(theirs, Envelope(theirs, KeyFile(tmp_path / "keys.json"), lambda: NOW), lambda: NOW))
    api.destinations = Destinations(
        ours.table(AccountTelemetries),
        Credentials(ours, api.ess, lambda: api.now),
        VersionStore(ours),
        Accounts(ours, Limits()),
        Outbound(()),
        lambda _: None,
        lambda: api.now,
    )
    await api.destinations.add("team", new())
    yield api
    await store.close()


def new():
    return NewTelemetry.model_validate(telemetry())


async def test_after_requests_cut_off_at_any_point_the_sweep_leaves_a_credential_for_each_telemetry(api):
    destinations, dice = api.destinations, random.Random(0)
    for _ in range(15):
        id = (await destinations.add("team", new())).telemetry_id
        requests = (
            destinations.add("team", new()),
            destinations.replace_secret("team", id, new().secret),
            destinations.delete("team", id),
        )
        tasks = [asyncio.create_task(request) for request in requests]
        await asyncio.wait(tasks, timeout=dice.uniform(0.001, 0.03))
        for task in tasks:
            task.cancel()
            with suppress(asyncio.CancelledError, DomainError):
                await task
    api.now += timedelta(minutes=6)
    await destinations.credentials.sweep()
    kept = {destination_path("team", it.telemetry_id) for it in await destinations.all("team")}
    assert await api.ess.paths("telemetries") == kept


async def test_a_function_stored_just_after_a_deletion_has_looked_keeps_its_telemetry(api, monkeypatch):
    destinations, versions = api.destinations, api.destinations.versions.versions
    (made,) = await destinations.all("team")
    wanted, listed = Telemetries(logs_telemetry_id=made.telemetry_id), versions.list

    async def list_then_register(account):
        monkeypatch.undo()
        before, definition = await listed(account), Definition(name="a", inference_url="/", telemetries=wanted)
        async with destinations.holding(account, wanted):
            await versions.insert(
                Version(account=account, function_id=uuid4(), id=uuid4(), created_at=NOW, definition=definition)
            )
        return before

    monkeypatch.setattr(versions, "list", list_then_register)
    with pytest.raises(DomainError, match=r"Function .* uses"):
        await destinations.delete("team", made.telemetry_id)


async def test_the_hold_of_a_registration_that_crashed_lapses(api):
    (made,) = await api.destinations.all("team")
    wanted = Telemetries(logs_telemetry_id=made.telemetry_id)
    await api.destinations.hold("team", uuid4(), wanted, until=NOW + timedelta(minutes=5))
    with pytest.raises(DomainError, match="being registered"):
        await api.destinations.delete("team", made.telemetry_id)
    api.now += timedelta(minutes=6)
    await api.destinations.delete("team", made.telemetry_id)
    assert not await api.destinations.all("team")
