"""Stores API keys by owner, with an index by digest. A key's value is never stored."""

from datetime import datetime
from uuid import UUID

from fnplane_apikeys.keys.model import MAX_KEYS_PER_OWNER, Authorizations, KeyStatus
from fnplane_core.store import Keyspace, Record


class ApiKey(Record):
    """An API key's stored details. The value is kept only as a digest and in masked form."""

    table_name = "api_key"
    partition_key = ("account", "owner_id")
    clustering_key = ("issuer", "place")

    account: str
    owner_id: str
    issuer: str
    place: int = 0
    """The slot that the key occupies.

    An owner has a fixed number of slots for each issuer, so concurrent requests cannot exceed the limit on keys.
    """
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
    """The generation that the key's account had when the key was created."""

    def status(self, now: datetime) -> KeyStatus:
        return (
            KeyStatus.SUSPENDED if self.suspended else KeyStatus.EXPIRED if self.expires_at <= now else KeyStatus.ACTIVE
        )


class KeyDigest(Record):
    """An index entry that leads from a key's digest to its owner.

    It is written before the key and removed after it. An entry left behind by a crash matches no key, and expires.
    """

    table_name = "key_digest"
    partition_key = ("digest",)

    digest: str
    account: str
    owner_id: str


class KeyOwner(Record):
    """The status of a key owner. The record exists only once an admin has set the status."""

    table_name = "key_owner"
    partition_key = ("account", "owner_id")

    account: str
    owner_id: str
    suspended: bool
    status_updated_at: datetime
    generation: int = 0


class KeyAccount(Record):
    """The state of an account id, as `api` last reported it. Only ids that have ever been deleted have a record.

    A key works only while its generation equals the account's, so one write of this record revokes all of the account's
    keys.
    """

    table_name = "key_account"
    partition_key = ("id",)

    id: str
    serial: int = 0
    """Increases with each state that `api` reports, so that a late report can be ignored."""
    generation: int = 0
    deleted: bool = False
    swept: bool = False
    """Whether the records of the revoked keys have been removed."""

    def is_current(self, record: ApiKey | KeyOwner) -> bool:
        """Return whether a key or an owner belongs to the current generation of this account, which is not deleted."""
        return not self.deleted and record.generation == self.generation

    def has_revoked(self, record: ApiKey | KeyOwner) -> bool:
        """Return whether a deletion of this account revoked a key or an owner.

        The result is False for a record of a later generation, so that a stale copy of the account cannot remove new
        keys.
        """
        return record.account == self.id and record.generation <= self.generation and not self.is_current(record)


class KeyStore:
    """The tables of API keys, their owners and their accounts, and the index from a key's digest."""

    def __init__(self, keyspace: Keyspace) -> None:
        self.keys = keyspace.table(ApiKey)
        self.owners = keyspace.table(KeyOwner)
        self.accounts = keyspace.table(KeyAccount)
        self._digests = keyspace.table(KeyDigest)

    async def get_account(self, id: str) -> KeyAccount:
        """Return an account's record, or a default one if the account has never been deleted."""
        return await self.accounts.get(id) or KeyAccount(id=id)

    async def add(self, key: ApiKey) -> ApiKey | None:
        """Store a key in one of its owner's free slots. Return None if all slots are taken."""
        taken = {other.place for other in await self.keys.list(key.account, key.owner_id, key.issuer)}
        await self._digests.insert(
            KeyDigest(digest=key.digest, account=key.account, owner_id=key.owner_id, keep_until=key.keep_until)
        )
        for slot in range(MAX_KEYS_PER_OWNER):
            if slot not in taken and (stored := await self.keys.insert(key.changed(place=slot))):
                return stored
        await self._digests.discard(key.digest)
        return None

    async def get_by_digest(self, digest: str) -> ApiKey | None:
        index_entry = await self._digests.get(digest)
        candidates = await self.keys.list(index_entry.account, index_entry.owner_id) if index_entry else []
        return next((key for key in candidates if key.digest == digest), None)

    async def remove(self, key: ApiKey) -> None:
        while (current := await self.get_by_digest(key.digest)) and not await self.keys.delete(current):
            pass
        await self._digests.discard(key.digest)
