"""Stored records of rollouts: one row for each that may be in progress, and a history of those that have ended."""

from bisect import insort
from collections.abc import Awaitable, Callable
from datetime import timedelta
from functools import partial
from uuid import NAMESPACE_OID, UUID, uuid5

from fnplane_api.rollouts.model import Rollout
from fnplane_core.store import BUCKETS, Keyspace, Record, bucket_of

_HISTORY_RETENTION = timedelta(days=7)

LockKey = tuple[int, str, str]


class RolloutLock(Record):
    """The row that a rollout holds while it is in progress, so that a function has one rollout at a time.

    `subject` is the function's id or, for a rollout that creates a function, its name. Writing the row thus claims the
    name. A request reads the row before it plans, and writes it only if it is unchanged. The row stays for some minutes
    after its rollout has ended, so that a slow request also notices a rollout that has run meanwhile.
    """

    table_name = "rollout_lock"
    partition_key = ("bucket",)
    clustering_key = ("account", "subject")

    bucket: int
    account: str
    subject: str
    current: Rollout
    superseded: Rollout | None = None
    """The rollout before `current`, until it is in the history. It resumes if the new version cannot be stored."""

    @property
    def key(self) -> LockKey:
        return self.bucket, self.account, self.subject


class EndedRollout(Record):
    """A rollout that has ended. It is written before the rollout leaves its lock, and expires after a week."""

    table_name = "ended_rollout"
    partition_key = ("account",)
    clustering_key = ("id",)

    account: str
    id: UUID
    rollout: Rollout


def bucket_of_account(account: str) -> int:
    return bucket_of(uuid5(NAMESPACE_OID, account))


class RolloutStore:
    """The tables of rollouts, and the queries that read both."""

    def __init__(self, keyspace: Keyspace) -> None:
        self.locks = keyspace.table(RolloutLock)
        self._history = keyspace.table(EndedRollout)

    async def locks_of(self, account: str) -> list[RolloutLock]:
        return await self.locks.list(bucket_of_account(account), account)

    async def lock_keys(self) -> list[LockKey]:
        return [(bucket, str(key[1]), str(key[2])) for bucket in BUCKETS for key in await self.locks.keys(bucket)]

    async def in_progress(self, account: str) -> list[Rollout]:
        return [lock.current for lock in await self.locks_of(account) if not lock.current.status.has_ended]

    async def find(self, account: str, id: UUID, locks: list[RolloutLock]) -> Rollout | None:
        """Return a rollout. `locks` are the account's, and must be read first so that a rollout is never missed."""
        if held := next((rollout for rollout in _held(locks) if rollout.id == id), None):
            return held
        ended = await self._history.get(account, id)
        return ended.rollout if ended else None

    async def latest(self, account: str, is_wanted: Callable[[Rollout], bool], count: int) -> list[Rollout]:
        """Return up to `count` of an account's rollouts, newest first. No more than that are held in memory."""
        held = {rollout.id: rollout for rollout in _held(await self.locks_of(account))}
        newest: list[Rollout] = []

        def consider(rollout: Rollout) -> None:
            if is_wanted(rollout):
                insort(newest, rollout, key=lambda it: it.created_at)
                del newest[:-count]

        async for ended in self._history.iterate(account):
            held.pop(ended.id, None)
            consider(ended.rollout)
        for rollout in held.values():
            consider(rollout)
        return newest[::-1]

    async def archive(self, account: str, rollout: Rollout) -> None:
        assert rollout.ended_at
        keep_until = rollout.ended_at + _HISTORY_RETENTION
        await self._history.insert(EndedRollout(account=account, id=rollout.id, rollout=rollout, keep_until=keep_until))

    async def removals(self, account: str) -> list[Callable[[], Awaitable[object]]]:
        """Return one delete callable for each row of an account that is being deleted."""
        removals: list[Callable[[], Awaitable[object]]] = []
        for lock in await self.locks_of(account):  # The reconciler may move a rollout to the history meanwhile.
            removals += [
                partial(self.locks.discard, *lock.key),
                partial(self._history.discard, account, lock.current.id),
            ]
        return removals + [partial(self._history.discard, *key) for key in await self._history.keys(account)]


def _held(locks: list[RolloutLock]) -> list[Rollout]:
    return [rollout for lock in locks for rollout in (lock.current, lock.superseded) if rollout]
