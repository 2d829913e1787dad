"""Envelope encryption for secrets.

Secrets are encrypted with data keys. The database holds each data key only in wrapped form, that is, encrypted with a
master key. Master keys are kept apart, in the vault (a file or OpenBao).

Rotation adds a master key and a data key, and wraps every data key again with the new master key. The secrets
themselves are not re-encrypted. Old master keys stay in the vault, because older backups of the database need them.
"""

import json
from datetime import datetime, timedelta
from uuid import uuid4

from joserfc import jwe
from joserfc.errors import JoseError
from joserfc.jwk import OctKey

from fnplane_contracts.errors import Misconfigured
from fnplane_contracts.secrets import NAMESPACE
from fnplane_core.clock import Clock
from fnplane_core.store import Keyspace, Record
from fnplane_core.vault import Vault
from fnplane_core.vault.keyring import Jwk, Keyring, KeyringKey


class DataKey(Record):
    """A key that encrypts secrets. It is stored wrapped, that is, encrypted with a master key."""

    table_name = "data_key"
    partition_key = ("namespace",)
    clustering_key = ("number",)

    namespace: str = NAMESPACE
    number: int
    """The key's sequence number.

    If two `ess` processes create the next key at the same time, they pick the same number, so only one key is stored.
    """
    master_id: str
    wrapped: str
    created_at: datetime

    @property
    def address(self) -> str:
        return f"{self.namespace}/data-keys/{self.number}"


class EnvelopeCipher:
    """Encrypts and decrypts secrets, and rotates the keys that protect them."""

    def __init__(self, keyspace: Keyspace, vault: Vault, clock: Clock) -> None:
        self._data_keys = keyspace.table(DataKey)
        self._master_keys = Keyring(vault, "ess/master-keys", _new_key, clock)
        self._clock = clock

    async def encrypt(self, address: str, plaintext: bytes) -> tuple[int, str]:
        """Encrypt a secret with the newest data key, and return that key's number and the ciphertext.

        `address` is the secret's full path. Decryption needs the same address, so a ciphertext that is copied to
        another path cannot be read.
        """
        newest = (await self._list_data_keys())[-1]
        return newest.number, _encrypt(self._unwrap(newest, await self._master_keys.existing()), address, plaintext)

    async def decrypt(self, address: str, number: int, ciphertext: str) -> bytes:
        """Decrypt the secret at `address` (its full path) with the data key that has this `number`.

        Raise Misconfigured if the ciphertext was altered or was copied from another path, or if the data key is
        missing.
        """
        data_key = await self._data_keys.get(NAMESPACE, number)
        plaintext = (
            _decrypt(self._unwrap(data_key, await self._master_keys.existing()), address, ciphertext)
            if data_key
            else None
        )
        if plaintext is None:
            raise Misconfigured(f"The secret at {address} has been altered or moved in the store, or its key is gone.")
        return plaintext

    async def check(self) -> None:
        """Check that the stored secrets can be decrypted, and raise Misconfigured otherwise.

        Secrets are encrypted with data keys, which the database holds encrypted with master keys. The check passes if
        the master keys in the vault can decrypt every data key.
        """
        await self.check_keys(await self._list_data_keys())

    async def check_keys(self, data_keys: list[DataKey]) -> None:
        """Raise Misconfigured unless the master keys in the vault can decrypt the given data keys.

        Data keys are the keys that encrypt secrets. The caller supplies them, so this check needs no database.
        """
        master_keys = await self._master_keys.existing()
        for data_key in data_keys:
            self._unwrap(data_key, master_keys)

    async def rotate(self, if_older_than: timedelta | None = None) -> KeyringKey:
        """Rotate the encryption keys, and return the newest master key.

        Data keys encrypt the secrets, and a master key encrypts the data keys. This method adds one key of each kind,
        and re-encrypts the existing data keys with the new master key. If `if_older_than` is given, a master key is
        added only if the newest one is at least that old.

        The method is safe to repeat, and to run while secrets are read and written. If a crash interrupts a rotation,
        the next call finishes it.
        """
        await self.check()  # Never write to a vault that belongs to another store.
        await self._master_keys.rotate(if_older_than=if_older_than, lead=timedelta(0), keep_replaced=None)
        # Read the data keys before the master keys, so that every master key that they name is in the list.
        data_keys = await self._list_data_keys()
        master_keys = await self._master_keys.existing()
        if data_keys[-1].master_id != master_keys[-1].id:
            await self._add_data_key(data_keys[-1].number + 1, master_keys[-1])
        for data_key in data_keys:
            if data_key.master_id != master_keys[-1].id:
                await self._data_keys.replace(_wrap(data_key, self._unwrap(data_key, master_keys), master_keys[-1]))
        return master_keys[-1]

    async def _list_data_keys(self) -> list[DataKey]:
        """Return all data keys (the keys that encrypt secrets), oldest first. Create one if the store has none."""
        while not (data_keys := await self._data_keys.list(NAMESPACE)):
            # The first master key may be created only while the store has no data key.
            await self._add_data_key(1, (await self._master_keys.keys())[-1])
        return data_keys

    async def _add_data_key(self, number: int, master: KeyringKey) -> None:
        blank = DataKey(number=number, master_id="", wrapped="", created_at=self._clock())
        await self._data_keys.insert(_wrap(blank, _new_key(), master))

    def _unwrap(self, data_key: DataKey, master_keys: list[KeyringKey]) -> Jwk:
        master = next((master for master in master_keys if master.id == data_key.master_id), None)
        plaintext = _decrypt(master.jwk, data_key.address, data_key.wrapped) if master else None
        if plaintext is None:
            raise Misconfigured(
                f"This store's secrets need the master key {data_key.master_id}, which the vault's entry "
                f"{self._master_keys.name} {'has wrong' if master else 'lacks'}. "
                "Use the vault or key file that belongs to the store; nothing has been changed."
            )
        jwk: Jwk = json.loads(plaintext)
        return jwk


def _new_key() -> Jwk:
    return dict(OctKey.generate_key(256, {"kid": str(uuid4())}).as_dict(private=True))


def _wrap(data_key: DataKey, jwk: Jwk, master: KeyringKey) -> DataKey:
    """Encrypt a data key (a key that encrypts secrets) with `master`, and return the record to store for it.

    `jwk` is the data key's plaintext. The result is a copy of `data_key` that holds the ciphertext and the master key's
    id.
    """
    return data_key.changed(
        master_id=master.id, wrapped=_encrypt(master.jwk, data_key.address, json.dumps(jwk).encode())
    )


def _encrypt(key: Jwk, address: str, plaintext: bytes) -> str:
    # The address is encrypted with the secret, so that a row copied to another address fails to decrypt.
    header = {"alg": "dir", "enc": "A256GCM", "kid": key["kid"]}
    return jwe.encrypt_compact(header, address.encode() + b"\n" + plaintext, OctKey.import_key(key))


def _decrypt(key: Jwk, address: str, ciphertext: str) -> bytes | None:
    """Return the plaintext, or None if decryption fails.

    It fails if the key is wrong, if the ciphertext was altered, or if the ciphertext was encrypted for a storage path
    other than `address`.
    """
    try:
        text = jwe.decrypt_compact(ciphertext, OctKey.import_key(key), ["dir", "A256GCM"]).plaintext or b""
    except (JoseError, ValueError):
        return None
    bound_address, _, plaintext = text.partition(b"\n")
    return plaintext if bound_address == address.encode() else None
