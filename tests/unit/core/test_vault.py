"""Contract tests that every implementation of the vault must pass, and tests of the key file."""

import asyncio
import secrets

import pytest

from fnplane_contracts.errors import Unavailable
from fnplane_core.vault import VaultEntry, read_or_create
from fnplane_core.vault.keyfile import FileVault


async def test_an_entry_is_absent_until_written(vault):
    assert await vault.read("a/key") is None
    assert await vault.names() == []
    assert await vault.write("a/key", "säcret", if_version=0)
    assert await vault.read("a/key") == VaultEntry("säcret", 1)


async def test_a_write_needs_the_current_version(vault):
    assert not await vault.write("a/key", "too early", if_version=1)
    await vault.write("a/key", "first", if_version=0)
    assert not await vault.write("a/key", "stale", if_version=0)
    assert await vault.write("a/key", "second", if_version=1)
    assert await vault.read("a/key") == VaultEntry("second", 2)


async def test_racing_creators_agree(vault):
    entries = await asyncio.gather(*(read_or_create(vault, "a/key", secrets.token_hex) for _ in range(5)))
    assert set(entries) == {await vault.read("a/key")}


async def test_names_lists_every_entry(vault):
    for name in ["b/one", "a/two", "a/one"]:
        await vault.write(name, "x", if_version=0)
    assert await vault.names() == ["a/one", "a/two", "b/one"]


def test_an_entry_does_not_print_its_value():
    assert "hunter2" not in repr(VaultEntry("hunter2", 1))


async def test_only_its_owner_can_read_the_key_file(tmp_path):
    await FileVault(tmp_path / "keys.json").write("a/key", "x", if_version=0)
    assert (tmp_path / "keys.json").stat().st_mode & 0o777 == 0o600


async def test_a_damaged_key_file_is_not_overwritten(tmp_path):
    path = tmp_path / "keys.json"
    path.write_text('{"a/key": {"value": "hunter2"')
    with pytest.raises(Unavailable, match=r"keys\.json is damaged"):
        await FileVault(path).write("a/key", "new", if_version=0)
    assert "hunter2" in path.read_text()
