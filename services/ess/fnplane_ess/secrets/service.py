"""Writes, reads, lists and deletes secrets."""

import json
from dataclasses import dataclass
from uuid import UUID, uuid4

from fnplane_contracts.errors import Conflict, Invalid, NotFound
from fnplane_contracts.secrets import (
    FUNCTION_RECORD,
    MAX_FUNCTION_RECORD_BYTES,
    MAX_SECRET_BYTES,
    NO_VERSION,
    SecretData,
    SecretMetadata,
    VersionedSecret,
)
from fnplane_core.clock import Clock
from fnplane_core.store import Keyspace
from fnplane_ess.envelope import EnvelopeCipher
from fnplane_ess.secrets.store import EncryptedVersion, StoredSecret

MAX_VERSIONS = 5


@dataclass(frozen=True)
class SecretAddress:
    """The location of a secret or a folder.

    `entity` is the owner, such as `functions/<id>`, and `path` is the location among that owner's secrets.
    """

    entity: str
    path: str

    def __str__(self) -> str:
        return f"{self.entity}/{self.path}"

    @property
    def max_bytes(self) -> int:
        """The most JSON that the secret may hold. A function's record holds more than one version's secrets."""
        is_record = self.entity.startswith("functions/") and self.path == FUNCTION_RECORD
        return MAX_FUNCTION_RECORD_BYTES if is_record else MAX_SECRET_BYTES


class SecretService:
    """The operations on secrets, which are encrypted before they are stored."""

    def __init__(self, keyspace: Keyspace, cipher: EnvelopeCipher, clock: Clock) -> None:
        self._table = keyspace.table(StoredSecret)
        self._cipher = cipher
        self._clock = clock

    async def write(self, address: SecretAddress, data: SecretData, if_version: UUID | None) -> SecretMetadata:
        """Store a new version of a secret, and return that version's metadata.

        Raise Conflict if `if_version` is given and is not the secret's latest version, which for a new secret is
        `NO_VERSION`. Also raise Conflict if a path would be both a secret and a folder, as with secrets at both `a` and
        `a/b`.
        """
        plaintext = json.dumps(data, separators=(",", ":"), ensure_ascii=False).encode()
        if len(plaintext) > address.max_bytes:
            raise Invalid(f"The secrets at one path can hold {address.max_bytes} bytes of JSON together.")
        for other in await self._table.list(address.entity):
            if other.path.startswith(f"{address.path}/") or address.path.startswith(f"{other.path}/"):
                raise Conflict(f"{address} would be both a secret and a folder, or inside a secret.")
        data_key, ciphertext = await self._cipher.encrypt(str(address), plaintext)
        encrypted = EncryptedVersion(version=uuid4(), created_at=self._clock(), data_key=data_key, text=ciphertext)

        def add(stored: StoredSecret | None) -> StoredSecret:
            stored = stored or StoredSecret(entity=address.entity, path=address.path, versions=[])
            if if_version not in (None, stored.versions[-1].version if stored.versions else NO_VERSION):
                raise Conflict(f"options.cas is not the latest version of {address}.")
            return stored.changed(versions=[*stored.versions, encrypted][-MAX_VERSIONS:])

        await self._table.update((address.entity, address.path), add)
        return _metadata_of(encrypted)

    async def read(self, address: SecretAddress, version: UUID | None) -> VersionedSecret:
        """Return one version of a secret, or the latest if `version` is None."""
        for encrypted in await self._stored_versions(address):
            if version in (None, encrypted.version):
                plaintext = await self._cipher.decrypt(str(address), encrypted.data_key, encrypted.text)
                return VersionedSecret(data=json.loads(plaintext), metadata=_metadata_of(encrypted))
        raise NotFound(f"{address} has no version {version}.")

    async def list_versions(self, address: SecretAddress) -> list[str]:
        return [str(encrypted.version) for encrypted in await self._stored_versions(address)]

    async def list_children(self, folder: SecretAddress) -> list[str]:
        """Return the paths of a folder's direct children, relative to the entity that owns them.

        A subfolder's path ends in a slash.
        """
        prefix = f"{folder.path}/".lstrip("/")
        inside = (
            stored.path.removeprefix(prefix)
            for stored in await self._table.list(folder.entity)
            if stored.path.startswith(prefix)
        )
        return sorted({prefix + "".join(rest.partition("/")[:2]) for rest in inside})

    async def delete(self, address: SecretAddress) -> None:
        await self._table.discard(address.entity, address.path)

    async def delete_entity(self, entity: str) -> None:
        for stored in await self._table.list(entity):
            await self._table.discard(entity, stored.path)

    async def _stored_versions(self, address: SecretAddress) -> list[EncryptedVersion]:
        """Return a secret's versions, newest first, or raise NotFound."""
        stored = await self._table.get(address.entity, address.path)
        if stored is None:
            raise NotFound(f"There is no secret at {address}.")
        return stored.versions[::-1]


def _metadata_of(encrypted: EncryptedVersion) -> SecretMetadata:
    return SecretMetadata(created_time=encrypted.created_at, version=encrypted.version)
