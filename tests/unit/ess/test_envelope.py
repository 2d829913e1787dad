"""Tests of envelope encryption and master key rotation."""

import json
from datetime import timedelta

import pytest

from fnplane_contracts.errors import Misconfigured
from fnplane_core.store import Keyspace
from fnplane_core.store.sqlite import SqliteStore
from fnplane_core.vault.keyfile import FileVault
from fnplane_ess.envelope import DataKey, EnvelopeCipher
from fnplane_ess.schema import SCHEMA
from tests.support.builders import NOW

MASTERS = "ess/master-keys"


@pytest.fixture
async def keyspace(tmp_path):
    store = SqliteStore(tmp_path / "store.db")
    yield Keyspace(store, SCHEMA)
    await store.close()


@pytest.fixture
def vault(tmp_path):
    return FileVault(tmp_path / "keys.json")


async def test_after_a_rotation_the_newest_master_key_alone_opens_old_secrets(keyspace, vault):
    envelope = EnvelopeCipher(keyspace, vault, lambda: NOW)
    old = await envelope.encrypt("here", b"old")
    newest = await envelope.rotate()
    new = await envelope.encrypt("here", b"new")
    assert (old[0], new[0]) == (1, 2)
    entry = await vault.read(MASTERS)
    await vault.write(MASTERS, json.dumps(json.loads(entry.value)[-1:]), if_version=entry.version)
    assert [await envelope.decrypt("here", *sealed) for sealed in (old, new)] == [b"old", b"new"]
    assert {key.master_id async for key in keyspace.table(DataKey).scan()} == {newest.id}


async def test_a_key_is_rotated_only_when_it_is_due(keyspace, vault):
    async def master_on(day):
        return (await EnvelopeCipher(keyspace, vault, lambda: NOW + timedelta(days=day)).rotate(timedelta(days=77))).id

    assert await master_on(0) == await master_on(76) != await master_on(77) == await master_on(78)


async def test_a_secret_opens_only_where_it_was_written(keyspace, vault):
    envelope = EnvelopeCipher(keyspace, vault, lambda: NOW)
    with pytest.raises(Misconfigured, match="altered or moved"):
        await envelope.decrypt("mine", *await envelope.encrypt("theirs", b"secret"))


@pytest.mark.parametrize("fault", ["lacks", "has wrong"])
async def test_a_wrong_master_key_is_named_and_nothing_is_written(keyspace, vault, tmp_path, fault):
    sealed = await EnvelopeCipher(keyspace, vault, lambda: NOW).encrypt("here", b"secret")
    (master,) = json.loads((await vault.read(MASTERS)).value)
    wrong = FileVault(tmp_path / "wrong.json")
    if fault == "has wrong":
        master["jwk"]["k"] = "A" * 43
        await wrong.write(MASTERS, json.dumps([master]), if_version=0)
    before = await wrong.read(MASTERS), await keyspace.table(DataKey).list("nvcf")
    envelope = EnvelopeCipher(keyspace, wrong, lambda: NOW)
    for attempt in (
        envelope.check(),
        envelope.rotate(),
        envelope.encrypt("here", b"x"),
        envelope.decrypt("here", *sealed),
    ):
        with pytest.raises(Misconfigured, match=f"master key {master['jwk']['kid']}, .* {fault}"):
            await attempt
    assert (await wrong.read(MASTERS), await keyspace.table(DataKey).list("nvcf")) == before
