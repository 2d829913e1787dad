"""Checks the bundle that a new version or task names, and keeps it until that version or task is stored."""

import asyncio
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from uuid import UUID
from weakref import WeakValueDictionary

from fnplane_api.bundles.manifests import ManifestReader
from fnplane_api.bundles.store import Bundle, BundleStore, require_bundle
from fnplane_contracts.bundles import LOCK_FILE, BundleReference
from fnplane_contracts.errors import DomainError, Invalid, NotFound, Retryable, Unavailable
from fnplane_core.clock import Clock
from fnplane_core.store.expiry import ExpiryClock

_MAX_HOLD = timedelta(minutes=10)
_LONG_AGO = datetime.fromtimestamp(0, UTC)


def live_holds(bundle: Bundle, now: datetime) -> dict[str, datetime]:
    """Return a bundle's holds, without those that are so old that a crash must have left them."""
    return {holder: since for holder, since in bundle.holds.items() if now - since < _MAX_HOLD}


@dataclass(frozen=True)
class BundleHolds:
    """Protects a bundle from the garbage collector while a version or a task that names it is being stored.

    Once that is stored, the collector finds it in the list of versions or tasks, and the hold is no longer needed.
    """

    store: BundleStore
    manifests: ManifestReader
    clock: Clock
    _expiry: ExpiryClock = field(default_factory=ExpiryClock)
    _locks: WeakValueDictionary[tuple[str, str], asyncio.Lock] = field(default_factory=WeakValueDictionary)
    """Keeps many tasks that are launched from one folder at once from all retrying their writes of its record."""

    @asynccontextmanager
    async def holding(
        self, account: str, holder: UUID, reference: BundleReference | None, secret_names: Collection[str]
    ) -> AsyncIterator[None]:
        """Hold a bundle, if there is one, while the `with` block stores the version `holder`."""
        if reference is None:
            yield
            return
        await self.hold(account, holder, reference, secret_names)
        try:
            yield
        except Retryable:
            raise  # The version may yet be stored, so the hold is left to expire.
        except DomainError:
            with suppress(Unavailable):
                await self.release(account, reference.digest, holder, is_used=False)
            raise
        with suppress(Unavailable):
            await self.release(account, reference.digest, holder, is_used=True)

    async def hold(self, account: str, holder: UUID, reference: BundleReference, secret_names: Collection[str]) -> None:
        """Hold a bundle. Raise `Invalid` if it is not complete, or if its environment could not be installed."""

        def add(current: Bundle | None) -> Bundle:
            bundle = require_bundle(current, reference.digest)
            if not bundle.is_complete:
                raise Invalid(f"bundle.digest: the upload of {bundle.digest} has not finished.")
            return bundle.changed(holds=live_holds(bundle, self._expiry.now()) | {str(holder): self.clock()})

        try:
            await self._check_environment(await self.store.get(account, reference.digest), reference, secret_names)
            await self._update(account, reference.digest, add)
        except NotFound as error:
            raise Invalid(f"bundle.digest: {error}") from None

    async def release(self, account: str, digest: str, holder: UUID, *, is_used: bool) -> None:
        """Remove a hold. If the holder was stored, the bundle's grace period ends, as its upload has been used."""

        def remove(current: Bundle | None) -> Bundle:
            bundle = require_bundle(current, digest)
            if str(holder) not in bundle.holds:
                return bundle
            holds = {other: since for other, since in bundle.holds.items() if other != str(holder)}
            return bundle.changed(holds=holds, grace_ends_at=_LONG_AGO if is_used else bundle.grace_ends_at)

        with suppress(NotFound):
            await self._update(account, digest, remove)

    async def _update(self, account: str, digest: str, change: Callable[[Bundle | None], Bundle]) -> None:
        async with self._locks.setdefault((account, digest), asyncio.Lock()):
            await self.store.bundles.update((account, digest), change)

    async def _check_environment(
        self, bundle: Bundle, reference: BundleReference, secret_names: Collection[str]
    ) -> None:
        if (environment := reference.environment) is None:
            return
        for login in environment.logins:
            if unknown := login.secret_names.difference(secret_names):
                raise Invalid(f"bundle.environment.logins: {login.host} needs the secret {min(unknown)}.")
        if environment.lock and (await self.manifests.summary(bundle)).lock_chunks != [environment.lock]:
            raise Invalid(f"bundle.environment.lock: the bundle has no {LOCK_FILE} with this hash.")
