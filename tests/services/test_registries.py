"""Tests of registry credentials on a real store and a real `ess`, under races and cancelled requests."""

import asyncio
import base64
import random
from contextlib import suppress
from datetime import timedelta
from types import SimpleNamespace

import pytest

import fnplane_api.schema
import fnplane_ess.schema
from fnplane_api.accounts.store import Accounts
from fnplane_api.registries import model
from fnplane_api.registries.schemas import CredentialPatch, Login, NewCredential
from fnplane_api.registries.service import Registries
from fnplane_api.registries.values import Values
from fnplane_api.store import VersionStore
from fnplane_core.clients.accounts import Limits
from fnplane_core.errors import DomainError, Invalid
from fnplane_core.store import Keyspace
from fnplane_core.store.sqlite import SqliteStore
from fnplane_core.vault.keyfile import KeyFile
from fnplane_core.workloads import pull_secrets_path, registry_of
from fnplane_ess.envelope import Envelope
from fnplane_ess.secrets.service import Address, Secrets
from tests.services.builders import NOW

HOST = "registry.example:5000"
ENTITY = "accounts/team"


class Ess:
    """A stand-in for the `ess` client that calls the service's code directly, for the account `team`."""

    def __init__(self, secrets):
        self.secrets = secrets

    def _at(self, path):
        return Address(ENTITY, path.removeprefix(f"{ENTITY}/"))

    async def read(self, path):
        return await self.secrets.read(self._at(path), None)

    async def write(self, path, data, *, if_version=None):
        await self.secrets.write(self._at(path), data, if_version)

    async def delete(self, path):
        await self.secrets.delete(self._at(path))

    async def paths(self, folder):
        return {f"{ENTITY}/{path}" for path in await self.secrets.children(Address(ENTITY, folder))}


@pytest.fixture
async def api(tmp_path):
    store, api = SqliteStore(tmp_path / "store.db"), SimpleNamespace(now=NOW)
    ours, theirs = Keyspace(store, fnplane_api.schema.SCHEMA), Keyspace(store, fnplane_ess.schema.SCHEMA)
    api.ess = Ess(Secrets(theirs, Envelope(theirs, KeyFile(tmp_path / "keys.json"), lambda: NOW), lambda: NOW))
    api.values = Values(ours, api.ess, lambda: api.now)
    api.registries = Registries(
        ours,
        VersionStore(ours),
        api.values,
        Accounts(ours, Limits(max_registry_credentials_allowed=5)),
        lambda: api.now,
    )
    await api.registries.add("team", new("first"))
    yield api
    await store.close()


def login(name):
    return Login(name=name, value=base64.b64encode(f"user:{name}".encode()).decode())


def new(name):
    return NewCredential(registry_hostname=HOST, secret=login(name), artifact_types=["CONTAINER"])


async def assert_ess_agrees(api):
    credentials = await api.registries.all("team")
    assert await api.ess.paths("registry-credentials") == {model.value_path("team", it.value_id) for it in credentials}
    published = [(await api.ess.read(path)).data for path in await api.ess.paths("pull-secrets")]
    assert published == ([{str(it.id): login(it.name).value for it in credentials}] if credentials else [])


async def test_racing_requests_keep_to_the_quota(api):
    results = await asyncio.gather(
        *(api.registries.add("team", new(f"n{n}")) for n in range(7)), return_exceptions=True
    )
    assert [str(it) for it in results if isinstance(it, Invalid)] == [
        "Account 'team': Reached or exceeded the max limit for the number of registry credentials allowed: 5."
    ] * 3
    await assert_ess_agrees(api)


@pytest.mark.parametrize("seed", range(3))
async def test_after_requests_cut_off_at_any_point_the_sweep_makes_ess_agree(api, seed):
    chance = random.Random(seed)

    async def request(name):
        some = chance.choice(await api.registries.all("team") or [None])
        match chance.randrange(3) if some else 0:
            case 0:
                await api.registries.add("team", new(name))
            case 1:
                await api.registries.patch("team", some.id, CredentialPatch(secret=login(name)))
            case 2:
                await api.registries.delete("team", some.id)

    async def cut_off(client):
        for number in range(10):
            with suppress(TimeoutError, DomainError):
                await asyncio.wait_for(request(f"{client}{number}"), chance.uniform(0, 0.03))

    await asyncio.gather(cut_off("a"), cut_off("b"))
    api.now += timedelta(minutes=6)
    await api.values.sweep()
    await assert_ess_agrees(api)


@pytest.mark.parametrize(
    ("image", "host"),
    [
        ("vllm/vllm-openai:latest", "docker.io"),
        ("ubuntu:24.04", "index.docker.io"),
        ("registry.hub.docker.com/a/b", "docker.io"),
        ("Registry.Example:5000/a@sha256:00", HOST),
        ("localhost/a", "localhost"),
    ],
)
def test_an_image_reads_the_credentials_of_its_registry_alone(image, host):
    path = pull_secrets_path("team", registry_of(image))
    assert path == pull_secrets_path("team", host)
    assert path not in (pull_secrets_path("other", host), pull_secrets_path("team", "registry.example"))
