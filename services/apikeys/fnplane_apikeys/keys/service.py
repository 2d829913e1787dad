"""Making, changing and checking keys."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from typing import Any
from uuid import UUID, uuid4

from fnplane_apikeys.keys import model
from fnplane_apikeys.keys.model import Authorizations, Status
from fnplane_apikeys.keys.store import ApiKey, KeyOwner, KeyStore
from fnplane_core.bus import Bus
from fnplane_core.clients.apikeys import Verdict
from fnplane_core.clock import Clock, as_stored
from fnplane_core.errors import Invalid, NotFound
from fnplane_core.identity import Principal
from fnplane_core.identity.keys import digest_of, masked
from fnplane_core.notices import KEY_CHANGED


@dataclass(frozen=True)
class Holding:
    """The keys of one owner: with one issuer, or with all."""

    caller: Principal
    account: str
    owner_id: str
    issuer: str | None = None


class Keys:
    def __init__(self, store: KeyStore, bus: Bus, clock: Clock) -> None:
        self._store = store
        self._bus = bus
        self.clock = clock

    async def create(
        self,
        holding: Holding,
        *,
        description: str,
        expires_at: datetime,
        authorizations: Authorizations,
        audiences: list[str] | None,
    ) -> tuple[ApiKey, str]:
        """Return the record and, this once, the key."""
        assert holding.issuer
        now, value = self.clock(), model.new_key()
        if not now < expires_at <= now + model.MAX_LIFETIME:
            raise Invalid(f"expires_at must be within the next {model.MAX_LIFETIME.days} days.")
        model.check_grant(holding.caller, authorizations)
        if await self._is_suspended(holding.account, holding.owner_id):
            raise Invalid("Key-Owner-Id: this owner is suspended.")
        key = ApiKey(
            account=holding.account,
            owner_id=holding.owner_id,
            issuer=holding.issuer,
            id=uuid4(),
            digest=digest_of(value),
            masked=masked(value),
            description=description,
            audiences=audiences or [holding.issuer],
            authorizations=authorizations,
            created_at=now,
            expires_at=as_stored(expires_at),
            keep_until=expires_at + model.KEPT_AFTER_EXPIRY,
        )
        if stored := await self._store.add(key):
            return stored, value
        raise Invalid(f"This owner already has {model.MAX_KEYS_PER_OWNER} keys with this issuer. Revoke one first.")

    async def all_of(self, holding: Holding) -> list[ApiKey]:
        return await self._store.keys.list(holding.account, holding.owner_id, *filter(None, [holding.issuer]))

    async def get(self, holding: Holding, key_id: UUID) -> ApiKey:
        for key in await self.all_of(holding):
            if key.id == key_id:
                return key
        raise NotFound(f"This owner has no key {key_id} with this issuer.")

    async def revoke(self, key: ApiKey) -> None:
        with self._announcing(key):
            await self._store.remove(key)

    async def authorize(self, holding: Holding, key_id: UUID, authorizations: Authorizations) -> ApiKey:
        key = await self.get(holding, key_id)
        if (status := key.status(self.clock())) is not Status.ACTIVE:
            raise Invalid(f"The key is {status}; only an ACTIVE key's authorizations can change.")
        model.check_grant(holding.caller, authorizations)
        return await self._change(key, authorizations=authorizations)

    async def set_suspended(self, key: ApiKey, suspended: bool) -> ApiKey:
        if not suspended and key.expires_at <= self.clock():
            raise Invalid("status: an expired key cannot become ACTIVE.")
        return await self._change(key, suspended=suspended)

    async def owner(self, holding: Holding) -> KeyOwner:
        if owner := await self._store.owners.get(holding.account, holding.owner_id):
            return owner
        if keys := await self.all_of(holding):
            return self._owner(holding, False, min(key.created_at for key in keys))
        raise NotFound("There is no such owner.")

    async def set_owner_suspended(self, holding: Holding, suspended: bool) -> KeyOwner:
        wanted = self._owner(holding, suspended, self.clock())
        owner = await self._store.owners.update((holding.account, holding.owner_id), lambda _: wanted)
        for key in await self.all_of(holding):
            KEY_CHANGED.send(self._bus, key.digest)
        return owner

    async def look_up(self, value: str) -> ApiKey:
        if not model.is_well_formed(value):
            raise Invalid("key: this is not the form of an API key, or it was mistyped.")
        if key := await self._store.by_digest(digest_of(value)):
            return key
        raise NotFound("There is no such key.")

    async def introspect(self, value: str, audience: str) -> ApiKey:
        """The key, if it can be used with that service."""
        key = await self.look_up(value)
        if key.status(self.clock()) is not Status.ACTIVE or await self._is_suspended(key.account, key.owner_id):
            raise NotFound("The key is expired or suspended.")
        if audience not in key.audiences:
            raise Invalid("audience_service_id: the key is not for this service.")
        return key

    async def evaluate(self, value: str, audience: str) -> Verdict:
        try:
            key = await self.introspect(value, audience)
        except (Invalid, NotFound):
            return Verdict(allowed=False)
        for policy in model.policies_of(key.authorizations):
            if policy.aud == audience:
                return Verdict(
                    allowed=True, nca_id=key.account, owner_id=key.owner_id, policy=policy, expires_at=key.expires_at
                )
        return Verdict(allowed=False)

    async def _change(self, key: ApiKey, **fields: Any) -> ApiKey:
        def change(current: ApiKey | None) -> ApiKey:
            if current is None or current.id != key.id:
                raise NotFound(f"Key {key.id} has been revoked.")
            return current.changed(**fields)

        with self._announcing(key):
            return await self._store.keys.update((key.account, key.owner_id, key.issuer, key.place), change)

    @contextmanager
    def _announcing(self, key: ApiKey) -> Iterator[None]:
        """Also after a write that fails: it may have been made, and asking again would then find no key to announce."""
        try:
            yield
        finally:
            KEY_CHANGED.send(self._bus, key.digest)

    async def _is_suspended(self, account: str, owner_id: str) -> bool:
        owner = await self._store.owners.get(account, owner_id)
        return owner is not None and owner.suspended

    @staticmethod
    def _owner(holding: Holding, suspended: bool, since: datetime) -> KeyOwner:
        return KeyOwner(
            account=holding.account, owner_id=holding.owner_id, suspended=suspended, status_updated_at=since
        )
