"""Keys by owner, and by digest. A key itself is never stored."""

from datetime import datetime
from uuid import UUID

from fnplane_apikeys.keys.model import MAX_KEYS_PER_OWNER, Authorizations, Status
from fnplane_core.store import Keyspace, Record


class ApiKey(Record):
    partition_key = ("account", "owner_id")
    clustering_key = ("issuer", "place")

    account: str
    owner_id: str
    issuer: str
    place: int = 0
    """An owner has a fixed number of places with each issuer, so racing requests cannot pass the limit."""
    id: UUID
    digest: str
    masked: str
    suspended: bool = False
    description: str
    audiences: list[str]
    authorizations: Authorizations
    created_at: datetime
    expires_at: datetime
    generation: int = 0
    """That of its account when it was made."""

    def status(self, now: datetime) -> Status:
        return Status.SUSPENDED if self.suspended else Status.EXPIRED if self.expires_at <= now else Status.ACTIVE


class KeyDigest(Record):
    """Written before its key and removed after it. One left by a crash leads to no key, and expires."""

    partition_key = ("digest",)

    digest: str
    account: str
    owner_id: str


class KeyOwner(Record):
    """Only owners whose status has been set have one."""

    partition_key = ("account", "owner_id")

    account: str
    owner_id: str
    suspended: bool
    status_updated_at: datetime
    generation: int = 0


class KeyAccount(Record):
    """What `api` last said of an account id. Only ids that have been deleted have one.

    A key works only while its generation is the live one, so the one write of this row revokes all of an account's.
    """

    partition_key = ("id",)

    id: str
    serial: int = 0
    generation: int = 0
    deleted: bool = False
    swept: bool = False
    """The rows of the keys that it revoked have been removed."""

    def has(self, record: ApiKey | KeyOwner) -> bool:
        return not self.deleted and record.generation == self.generation

    def has_revoked(self, record: ApiKey | KeyOwner) -> bool:
        """False for a record of a later generation, which an outdated copy of this row must leave alone."""
        return record.account == self.id and record.generation <= self.generation and not self.has(record)


class KeyStore:
    def __init__(self, keyspace: Keyspace) -> None:
        self.keys = keyspace.table(ApiKey)
        self.owners = keyspace.table(KeyOwner)
        self.accounts = keyspace.table(KeyAccount)
        self._digests = keyspace.table(KeyDigest)

    async def account(self, id: str) -> KeyAccount:
        return await self.accounts.get(id) or KeyAccount(id=id)

    async def add(self, key: ApiKey) -> ApiKey | None:
        """Store the key in a free place, or return None if there is none."""
        taken = {other.place for other in await self.keys.list(key.account, key.owner_id, key.issuer)}
        await self._digests.insert(
            KeyDigest(digest=key.digest, account=key.account, owner_id=key.owner_id, keep_until=key.keep_until)
        )
        for place in range(MAX_KEYS_PER_OWNER):
            if place not in taken and (stored := await self.keys.insert(key.changed(place=place))):
                return stored
        await self._digests.discard(key.digest)
        return None

    async def by_digest(self, digest: str) -> ApiKey | None:
        pointer = await self._digests.get(digest)
        candidates = await self.keys.list(pointer.account, pointer.owner_id) if pointer else []
        return next((key for key in candidates if key.digest == digest), None)

    async def remove(self, key: ApiKey) -> None:
        while (current := await self.by_digest(key.digest)) and not await self.keys.delete(current):
            pass
        await self._digests.discard(key.digest)
