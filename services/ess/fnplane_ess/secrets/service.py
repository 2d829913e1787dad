"""Writes, reads, lists and deletes secrets."""

import json
from dataclasses import dataclass
from uuid import UUID, uuid4

from fnplane_core.clients.ess import MAX_SECRET_BYTES, NO_VERSION, Meta, Secret, SecretData
from fnplane_core.clock import Clock
from fnplane_core.errors import Conflict, Invalid, NotFound
from fnplane_core.store import Keyspace
from fnplane_ess.envelope import Envelope
from fnplane_ess.secrets.store import Sealed, StoredSecret

VERSIONS_KEPT = 5


@dataclass(frozen=True)
class Address:
    """The location of a secret or a folder: an entity, such as `functions/<id>`, and a path within it."""

    entity: str
    path: str

    def __str__(self) -> str:
        return f"{self.entity}/{self.path}"


class Secrets:
    def __init__(self, keyspace: Keyspace, envelope: Envelope, clock: Clock) -> None:
        self._table = keyspace.table(StoredSecret)
        self._envelope = envelope
        self._clock = clock

    async def write(self, address: Address, data: SecretData, if_version: UUID | None) -> Meta:
        """Store a new version of a secret, and return that version's metadata.

        Raise Conflict if `if_version` is given and is not the latest, or if one secret's path would be a folder of
        another's.
        """
        plain = json.dumps(data, separators=(",", ":"), ensure_ascii=False).encode()
        if len(plain) > MAX_SECRET_BYTES:
            raise Invalid(f"The secrets at one path can hold {MAX_SECRET_BYTES} bytes of JSON together.")
        for other in await self._table.list(address.entity):
            if other.path.startswith(f"{address.path}/") or address.path.startswith(f"{other.path}/"):
                raise Conflict(f"{address} would be both a secret and a folder, or inside a secret.")
        data_key, text = await self._envelope.seal(str(address), plain)
        sealed = Sealed(version=uuid4(), created_at=self._clock(), data_key=data_key, text=text)

        def add(stored: StoredSecret | None) -> StoredSecret:
            stored = stored or StoredSecret(entity=address.entity, path=address.path, versions=[])
            if if_version not in (None, stored.versions[-1].version if stored.versions else NO_VERSION):
                raise Conflict(f"options.cas is not the latest version of {address}.")
            return stored.changed(versions=[*stored.versions, sealed][-VERSIONS_KEPT:])

        await self._table.update((address.entity, address.path), add)
        return _meta(sealed)

    async def read(self, address: Address, version: UUID | None) -> Secret:
        """Return one version of a secret, or the latest if `version` is None."""
        for sealed in await self._versions(address):
            if version in (None, sealed.version):
                plain = await self._envelope.open(str(address), sealed.data_key, sealed.text)
                return Secret(data=json.loads(plain), metadata=_meta(sealed))
        raise NotFound(f"{address} has no version {version}.")

    async def versions(self, address: Address) -> list[str]:
        return [str(sealed.version) for sealed in await self._versions(address)]

    async def children(self, folder: Address) -> list[str]:
        """Return the full paths of a folder's direct children. A subfolder's path ends in a slash."""
        prefix = f"{folder.path}/".lstrip("/")
        inside = (
            it.path.removeprefix(prefix) for it in await self._table.list(folder.entity) if it.path.startswith(prefix)
        )
        return sorted({prefix + "".join(rest.partition("/")[:2]) for rest in inside})

    async def delete(self, address: Address) -> None:
        await self._table.discard(address.entity, address.path)

    async def delete_entity(self, entity: str) -> None:
        for stored in await self._table.list(entity):
            await self._table.discard(entity, stored.path)

    async def _versions(self, address: Address) -> list[Sealed]:
        """Return a secret's versions, newest first, or raise NotFound."""
        stored = await self._table.get(address.entity, address.path)
        if stored is None:
            raise NotFound(f"There is no secret at {address}.")
        return stored.versions[::-1]


def _meta(sealed: Sealed) -> Meta:
    return Meta(created_time=sealed.created_at, version=sealed.version)
