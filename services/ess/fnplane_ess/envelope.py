"""Envelope encryption. A data key encrypts secrets; the store holds it only wrapped, by a master key in the vault.

Rotation adds a master key and a data key, and wraps every data key anew. Secrets are not encrypted again, and old
master keys stay in the vault, where older snapshots of the store need them.
"""

import json
from datetime import datetime, timedelta
from uuid import uuid4

from joserfc import jwe
from joserfc.errors import JoseError
from joserfc.jwk import OctKey

from fnplane_core.clients.ess import NAMESPACE
from fnplane_core.clock import Clock
from fnplane_core.errors import Misconfigured
from fnplane_core.store import Keyspace, Record
from fnplane_core.vault import Vault
from fnplane_core.vault.keyring import Jwk, Key, Keyring


class DataKey(Record):
    partition_key = ("namespace",)
    clustering_key = ("number",)

    namespace: str = NAMESPACE
    number: int
    """Counted, so that replicas that both make the next one agree on it."""
    master_id: str
    wrapped: str
    created_at: datetime

    @property
    def address(self) -> str:
        return f"{self.namespace}/data-keys/{self.number}"


class Envelope:
    def __init__(self, keyspace: Keyspace, vault: Vault, clock: Clock) -> None:
        self._data_keys = keyspace.table(DataKey)
        self._masters = Keyring(vault, "ess/master-keys", _new_key, clock)
        self._clock = clock

    async def seal(self, address: str, plain: bytes) -> tuple[int, str]:
        """The number of the data key, and a text that opens only at that address."""
        newest = (await self._all())[-1]
        return newest.number, _encrypt(self._unwrap(newest, await self._masters.existing()), address, plain)

    async def open(self, address: str, number: int, sealed: str) -> bytes:
        data_key = await self._data_keys.get(NAMESPACE, number)
        plain = _decrypt(self._unwrap(data_key, await self._masters.existing()), address, sealed) if data_key else None
        if plain is None:
            raise Misconfigured(f"The secret at {address} has been altered or moved in the store, or its key is gone.")
        return plain

    async def check(self) -> None:
        """Raise unless the vault's master keys open every data key."""
        await self.check_keys(await self._all())

    async def check_keys(self, data_keys: list[DataKey]) -> None:
        """As `check`, for data keys that the caller has read. It does not touch the store."""
        masters = await self._masters.existing()
        for data_key in data_keys:
            self._unwrap(data_key, masters)

    async def rotate(self, if_older_than: timedelta | None = None) -> Key:
        """Safe to repeat, and to run beside readers and writers. Repeating it finishes one that a crash cut short."""
        await self.check()  # Nothing is written to a vault that is not this store's.
        await self._masters.rotate(if_older_than=if_older_than, lead=timedelta(0), keep_replaced=None)
        # The rows first: a master key that any of them names is then sure to be in the list.
        data_keys = await self._all()
        masters = await self._masters.existing()
        if data_keys[-1].master_id != masters[-1].id:
            await self._add(data_keys[-1].number + 1, masters[-1])
        for data_key in data_keys:
            if data_key.master_id != masters[-1].id:
                await self._data_keys.replace(_wrapped(data_key, self._unwrap(data_key, masters), masters[-1]))
        return masters[-1]

    async def _all(self) -> list[DataKey]:
        while not (data_keys := await self._data_keys.list(NAMESPACE)):
            # Only a store with no data key may cause a master key to be made.
            await self._add(1, (await self._masters.keys())[-1])
        return data_keys

    async def _add(self, number: int, master: Key) -> None:
        blank = DataKey(number=number, master_id="", wrapped="", created_at=self._clock())
        await self._data_keys.insert(_wrapped(blank, _new_key(), master))

    def _unwrap(self, data_key: DataKey, masters: list[Key]) -> Jwk:
        master = next((master for master in masters if master.id == data_key.master_id), None)
        plain = _decrypt(master.jwk, data_key.address, data_key.wrapped) if master else None
        if plain is None:
            raise Misconfigured(
                f"This store's secrets need the master key {data_key.master_id}, which the vault's entry "
                f"{self._masters.name} {'has wrong' if master else 'lacks'}. Use the vault or key file that belongs to "
                "the store; nothing has been changed."
            )
        jwk: Jwk = json.loads(plain)
        return jwk


def _new_key() -> Jwk:
    return dict(OctKey.generate_key(256, {"kid": str(uuid4())}).as_dict(private=True))


def _wrapped(data_key: DataKey, jwk: Jwk, master: Key) -> DataKey:
    return data_key.changed(
        master_id=master.id, wrapped=_encrypt(master.jwk, data_key.address, json.dumps(jwk).encode())
    )


def _encrypt(key: Jwk, address: str, plain: bytes) -> str:
    # The address is encrypted with the text, so a row copied to another place does not open there.
    header = {"alg": "dir", "enc": "A256GCM", "kid": key["kid"]}
    return jwe.encrypt_compact(header, address.encode() + b"\n" + plain, OctKey.import_key(key))


def _decrypt(key: Jwk, address: str, sealed: str) -> bytes | None:
    try:
        text = jwe.decrypt_compact(sealed, OctKey.import_key(key), ["dir", "A256GCM"]).plaintext or b""
    except (JoseError, ValueError):
        return None
    sealed_at, _, plain = text.partition(b"\n")
    return plain if sealed_at == address.encode() else None
