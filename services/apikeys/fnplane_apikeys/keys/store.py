"""Stores API keys by owner, with an index that finds a key by its hash. A key's value is never stored."""

from datetime import datetime, timedelta
from uuid import UUID

from fnplane_apikeys.keys.model import MAX_KEYS_PER_OWNER, Authorizations, KeyStatus
from fnplane_contracts.errors import Invalid
from fnplane_core.clock import Clock
from fnplane_core.store import Keyspace, Record
from fnplane_core.store.totals import Bucket, Limit, RunningTotal


class ApiKey(Record):
    """An API key's stored details. The value is kept only as a digest and in masked form."""

    table_name = "api_key"
    partition_key = ("account", "owner_id")
    clustering_key = ("issuer", "place")

    account: str
    owner_id: str
    issuer: str
    place: int = 0
    """A number that distinguishes this API key from the other keys with the same owner and `issuer`.

    The number is part of the row's primary key, and only a fixed range of numbers is allowed. Two keys cannot take the
    same number, so even concurrent requests cannot exceed the limit on an owner's keys.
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
    """The number of earlier accounts, now deleted, that had the same id as the key's account.

    It keeps the key from working for a later account that reuses the id.
    """

    def status(self, now: datetime) -> KeyStatus:
        return (
            KeyStatus.SUSPENDED if self.suspended else KeyStatus.EXPIRED if self.expires_at <= now else KeyStatus.ACTIVE
        )


class KeyDigest(Record):
    """An index entry that maps an API key's hash to the key's owner, under whom the key is stored.

    The entry is written before the key and removed after the key. If a crash leaves an entry without a key, lookups
    find nothing, and the entry eventually expires.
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
    """Records whether an account is deleted, as the `api` service last reported, to decide which API keys still work.

    A record exists only if an account with this id has ever been deleted. An id can be reused, and `generation` counts
    the earlier accounts that had it. Each key stores the `generation` of its own account. The key works only while that
    number equals this record's, and the account is not deleted. One write of this record therefore revokes all of an
    account's keys.
    """

    table_name = "key_account"
    partition_key = ("id",)

    id: str
    serial: int = 0
    """The sequence number of the latest update about this account from the `api` service.

    It lets an update that arrives after a newer one be ignored.
    """
    generation: int = 0
    deleted: bool = False
    swept: bool = False
    """Whether the API keys of the deleted account have been removed from the store.

    Deleting an account revokes its keys at once, but their records are removed afterwards.
    """

    def is_current(self, record: ApiKey | KeyOwner) -> bool:
        """Return whether `record`, an API key or a key's owner, belongs to the live account that has this id now.

        An account id can be reused after a deletion. Return False if the account with this id is deleted, or if
        `record` belongs to another of the accounts that have had the id.
        """
        return not self.deleted and record.generation == self.generation

    def has_revoked(self, record: ApiKey | KeyOwner) -> bool:
        """Return whether `record`, an API key or a key's owner, belongs to a deleted account that had this id.

        A new account can reuse a deleted account's id, and this object may have been read before that happened. The
        result is False for a record of such a newer account, so that its keys are not removed by mistake.
        """
        return record.account == self.id and record.generation <= self.generation and not self.is_current(record)


class KeyStore:
    """The tables of API keys, their owners and their accounts, and the index that finds a key by its hash."""

    def __init__(self, keyspace: Keyspace, max_keys: int, clock: Clock) -> None:
        self._count = RunningTotal(keyspace, "keys", clock)
        self._limit = Limit(
            max_keys, lambda _: Invalid(f"The account has {max_keys} keys (FNPLANE_MAX_KEYS). Revoke some.")
        )
        self.keys = keyspace.table(ApiKey)
        self.owners = keyspace.table(KeyOwner)
        self.accounts = keyspace.table(KeyAccount)
        self._digests = keyspace.table(KeyDigest)

    async def get_account(self, id: str) -> KeyAccount:
        """Return the record that says whether an account is deleted.

        A record is stored only once an account with this id has been deleted. Until then, return a default record,
        which says that the account is not deleted.
        """
        return await self.accounts.get(id) or KeyAccount(id=id)

    async def add(self, key: ApiKey) -> ApiKey | None:
        """Store a new key. Return None if its owner already has the maximum number of keys from the issuing service.

        Raise `Invalid` if its account has the maximum number.
        """
        await self._count.add(key.account, _bucket_of(key), 1, self._limit)
        taken = {other.place for other in await self.keys.list(key.account, key.owner_id, key.issuer)}
        await self._digests.insert(
            KeyDigest(digest=key.digest, account=key.account, owner_id=key.owner_id, keep_until=key.keep_until)
        )
        for slot in range(MAX_KEYS_PER_OWNER):
            if slot not in taken and (stored := await self.keys.insert(key.changed(place=slot))):
                return stored
        await self._digests.discard(key.digest)
        await self._count.subtract(key.account, _bucket_of(key), 1)
        return None

    async def get_by_digest(self, digest: str) -> ApiKey | None:
        index_entry = await self._digests.get(digest)
        candidates = await self.keys.list(index_entry.account, index_entry.owner_id) if index_entry else []
        return next((key for key in candidates if key.digest == digest), None)

    async def remove(self, key: ApiKey) -> None:
        while (current := await self.get_by_digest(key.digest)) and not await self.keys.delete(current):
            pass
        await self._digests.discard(key.digest)
        if current:
            await self._count.subtract(key.account, _bucket_of(key), 1)


def _bucket_of(key: ApiKey) -> Bucket:
    return Bucket.expiring(key.expires_at, timedelta(days=1))
