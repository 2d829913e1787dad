"""A cryptographic key that is rotated. The vault stores the current key together with the earlier ones."""

from collections.abc import Callable
from datetime import datetime, timedelta
from typing import Any

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from fnplane_contracts.errors import Misconfigured
from fnplane_core.clock import Clock
from fnplane_core.vault.interface import Vault, VaultEntry, read_or_create

Jwk = dict[str, Any]


class KeyringKey(BaseModel, frozen=True):
    """One key of a keyring, and the time from which it is the current key."""

    jwk: Jwk = Field(repr=False)
    active_from: datetime

    @property
    def id(self) -> str:
        return str(self.jwk["kid"])


_KEYS = TypeAdapter(list[KeyringKey])


class Keyring:
    """The current and earlier versions of a rotated key, stored oldest first in one vault entry.

    Nothing is cached. So all replicas of a service see a rotation at once, and the keys become unusable as soon as the
    vault is sealed.
    """

    def __init__(self, vault: Vault, name: str, generate: Callable[[], Jwk], clock: Clock) -> None:
        self.name = name
        self._vault = vault
        self._generate = generate
        self._clock = clock

    async def existing(self) -> list[KeyringKey]:
        """Return the stored keys, or an empty list if none has been created yet."""
        entry = await self._vault.read(self.name)
        return self._parse(entry) if entry else []

    async def keys(self) -> list[KeyringKey]:
        """Return this keyring's cryptographic keys from the vault. If it has none yet, create one first."""
        return self._parse(await self._entry())

    async def current(self) -> KeyringKey:
        """Return the key to use now: the newest one whose start time, `active_from`, has been reached."""
        first, *later = await self.keys()
        return next((key for key in reversed(later) if key.active_from <= self._clock()), first)

    async def rotate(
        self, *, if_older_than: timedelta | None, lead: timedelta, keep_replaced: timedelta | None
    ) -> KeyringKey:
        """Add a new key, which becomes the current key after the delay `lead`, and return it.

        The rotation also deletes the keys that a newer key replaced more than `keep_replaced` ago. If `keep_replaced`
        is None, all old keys are kept.

        If `if_older_than` is given, the rotation happens only if the newest existing key has been active for at least
        that long. Otherwise nothing changes, and that existing key is returned.
        """
        while True:
            entry, now = await self._entry(), self._clock()
            keys = self._parse(entry)
            if if_older_than is not None and now - keys[-1].active_from < if_older_than:
                return keys[-1]
            keys.append(KeyringKey(jwk=self._generate(), active_from=now + lead))
            while keep_replaced is not None and keys[1].active_from < now - keep_replaced:
                del keys[0]
            if await self._vault.write(self.name, _KEYS.dump_json(keys).decode(), if_version=entry.version):
                return keys[-1]

    async def _entry(self) -> VaultEntry:
        def first_keyring() -> str:
            return _KEYS.dump_json([KeyringKey(jwk=self._generate(), active_from=self._clock())]).decode()

        return await read_or_create(self._vault, self.name, first_keyring)

    def _parse(self, entry: VaultEntry) -> list[KeyringKey]:
        try:
            return _KEYS.validate_json(entry.value)
        except ValidationError:
            # Do not chain the parser's error, which quotes the keys.
            raise Misconfigured(f"The vault's entry {self.name} is not a list of keys.") from None
