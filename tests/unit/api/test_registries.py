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
from fnplane_api.accounts.store import AccountStore
from fnplane_api.registries import model
from fnplane_api.registries.schemas import CredentialPatch, NewCredential, RegistrySecret
from fnplane_api.registries.secret_sync import RegistrySecrets
from fnplane_api.registries.service import RegistryService
from fnplane_api.versions.store import VersionStore
from fnplane_contracts.accounts import AccountLimits
from fnplane_contracts.errors import DomainError, Invalid
from fnplane_contracts.workloads import pull_secrets_path, registry_of
from fnplane_core.store import Keyspace
from fnplane_core.store.sqlite import SqliteStore
from fnplane_core.vault.keyfile import FileVault
from fnplane_ess.envelope import EnvelopeCipher
from fnplane_ess.secrets.service import SecretService
from tests.support.builders import NOW
from tests.support.in_process_ess import InProcessEss

HOST = "registry.example:5000"


@pytest.fixture
async def api(tmp_path):
    store, api = SqliteStore(tmp_path / "store.db"), SimpleNamespace(now=NOW)
    api_keyspace, ess_keyspace = Keyspace(store, fnplane_api.schema.SCHEMA), Keyspace(store, fnplane_ess.schema.SCHEMA)
    api.ess = InProcessEss(
        SecretService(
            ess_keyspace, EnvelopeCipher(ess_keyspace, FileVault(tmp_path / "keys.json"), lambda: NOW), lambda: NOW
        )
    )
    api.values = RegistrySecrets(api_keyspace, api.ess, lambda: api.now)
    api.registries = RegistryService(
        api_keyspace,
        VersionStore(api_keyspace),
        api.values,
        AccountStore(api_keyspace, AccountLimits(max_registry_credentials_allowed=5)),
        lambda: api.now,
    )
    await api.registries.add("team", new_credential("first"))
    yield api
    await store.close()


def secret_named(name):
    return RegistrySecret(name=name, value=base64.b64encode(f"user:{name}".encode()).decode())


def new_credential(name):
    return NewCredential(registry_hostname=HOST, secret=secret_named(name), artifact_types=["CONTAINER"])


async def assert_ess_agrees(api):
    credentials = await api.registries.all("team")
    assert await api.ess.paths("registry-credentials") == {model.value_path("team", it.value_id) for it in credentials}
    published = [(await api.ess.read(path)).data for path in await api.ess.paths("pull-secrets")]
    assert published == ([{str(it.id): secret_named(it.name).value for it in credentials}] if credentials else [])


async def test_racing_requests_keep_to_the_quota(api):
    results = await asyncio.gather(
        *(api.registries.add("team", new_credential(f"n{n}")) for n in range(7)), return_exceptions=True
    )
    assert [str(it) for it in results if isinstance(it, Invalid)] == [
        "Account 'team': Reached or exceeded the max limit for the number of registry credentials allowed: 5."
    ] * 3
    await assert_ess_agrees(api)


@pytest.mark.parametrize("seed", range(3))
async def test_sweep_makes_ess_consistent_after_cancelled_requests(api, seed):
    rng = random.Random(seed)

    async def request(name):
        existing = rng.choice(await api.registries.all("team") or [None])
        match rng.randrange(3) if existing else 0:
            case 0:
                await api.registries.add("team", new_credential(name))
            case 1:
                await api.registries.patch("team", existing.id, CredentialPatch(secret=secret_named(name)))
            case 2:
                await api.registries.delete("team", existing.id)

    async def send_and_cancel(client):
        for number in range(10):
            with suppress(TimeoutError, DomainError):
                await asyncio.wait_for(request(f"{client}{number}"), rng.uniform(0, 0.03))

    await asyncio.gather(send_and_cancel("a"), send_and_cancel("b"))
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
        ("12345/app", "docker.io"),
    ],
)
def test_an_image_reads_the_credentials_of_its_registry_alone(image, host):
    path = pull_secrets_path("team", registry_of(image))
    assert path == pull_secrets_path("team", host)
    assert path not in (pull_secrets_path("other", host), pull_secrets_path("team", "registry.example"))
