"""Creates, changes, revokes and evaluates API keys."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from typing import Any
from uuid import UUID, uuid4

from fnplane_apikeys.keys import model
from fnplane_apikeys.keys.model import Authorizations, KeyStatus
from fnplane_apikeys.keys.store import ApiKey, KeyAccount, KeyOwner, KeyStore
from fnplane_contracts.accounts import AccountState
from fnplane_contracts.apikeys import KeyEvaluationResult, KeyReference
from fnplane_contracts.errors import Forbidden, Invalid, NotFound
from fnplane_core.bus import Bus
from fnplane_core.bus.notices import KEY_CHANGED
from fnplane_core.clock import Clock, as_stored
from fnplane_core.identity import Principal
from fnplane_core.identity.keys import digest_of, mask_key, reference_of


@dataclass(frozen=True)
class OwnerScope:
    """Selects the API keys that a request is about.

    All of the selected keys have one owner: the user, within an account, to whom they were issued. If `issuer` is set,
    only the keys that the service with that id issued are selected. Otherwise all of the owner's keys are selected.
    """

    caller: Principal
    account: str
    owner_id: str
    issuer: str | None = None


class KeyService:
    """The operations on API keys.

    Each change to an existing key is announced on the bus, so that services drop their cached copy.
    """

    def __init__(self, store: KeyStore, bus: Bus, clock: Clock) -> None:
        self._store = store
        self._bus = bus
        self.clock = clock

    async def create(
        self,
        scope: OwnerScope,
        *,
        description: str,
        expires_at: datetime,
        authorizations: Authorizations,
        audiences: list[str] | None,
    ) -> tuple[ApiKey, str]:
        """Create a key, and return its record and its full value. The value is not stored and cannot be read again."""
        assert scope.issuer
        now, value = self.clock(), model.new_key()
        if not now < expires_at <= now + model.MAX_LIFETIME:
            raise Invalid(f"expires_at must be within the next {model.MAX_LIFETIME.days} days.")
        model.check_grant(scope.caller, authorizations)
        account = await self._require_live_account(scope)
        if await self._is_owner_suspended(account, scope.owner_id):
            raise Invalid("Key-Owner-Id: this owner is suspended.")
        key = ApiKey(
            account=scope.account,
            owner_id=scope.owner_id,
            issuer=scope.issuer,
            id=uuid4(),
            digest=digest_of(value),
            masked=mask_key(value),
            description=description,
            audiences=audiences or [scope.issuer],
            authorizations=authorizations,
            created_at=now,
            expires_at=as_stored(expires_at),
            generation=account.generation,
            keep_until=expires_at + model.RETENTION_AFTER_EXPIRY,
        )
        if (stored := await self._store.add(key)) is None:
            raise Invalid(f"This owner already has {model.MAX_KEYS_PER_OWNER} keys with this issuer. Revoke one first.")
        # If the account was deleted meanwhile, the cleanup may have missed this key.
        if not (await self._store.get_account(key.account)).is_current(key):
            await self.revoke(stored)
            raise Invalid(f"Account {key.account} has been deleted.")
        KEY_CHANGED.send(self._bus, key.digest)  # Its first lookup then does not wait behind those of made-up keys.
        return stored, value

    async def list_keys(self, scope: OwnerScope) -> list[ApiKey]:
        """Return the API keys of one owner.

        `scope` identifies the owner, and can also restrict the list to one service's keys. Keys that were revoked by
        the deletion of their account are left out, even if their records still exist.
        """
        keys = await self._store.keys.list(scope.account, scope.owner_id, *filter(None, [scope.issuer]))
        return list(filter((await self._store.get_account(scope.account)).is_current, keys))

    async def get(self, scope: OwnerScope, key_id: UUID) -> ApiKey:
        for key in await self.list_keys(scope):
            if key.id == key_id:
                return key
        raise NotFound(f"This owner has no key {key_id} with this issuer.")

    async def revoke(self, key: ApiKey) -> None:
        with self._announcing_change(key):
            await self._store.remove(key)

    async def set_authorizations(self, scope: OwnerScope, key_id: UUID, authorizations: Authorizations) -> ApiKey:
        key = await self.get(scope, key_id)
        if (status := key.status(self.clock())) is not KeyStatus.ACTIVE:
            raise Invalid(f"The key is {status}; only an ACTIVE key's authorizations can change.")
        model.check_grant(scope.caller, authorizations)
        return await self._update(key, authorizations=authorizations)

    async def set_suspended(self, key: ApiKey, suspended: bool) -> ApiKey:
        if not suspended and key.expires_at <= self.clock():
            raise Invalid("status: an expired key cannot become ACTIVE.")
        return await self._update(key, suspended=suspended)

    async def get_owner(self, scope: OwnerScope) -> KeyOwner:
        """Return the record that says whether a key owner (a user to whom API keys are issued) is suspended.

        An owner who has keys but no stored record is reported as active.
        """
        account = await self._store.get_account(scope.account)
        if (owner := await self._store.owners.get(scope.account, scope.owner_id)) and account.is_current(owner):
            return owner
        if keys := await self.list_keys(scope):
            return self._new_owner_record(scope, False, min(key.created_at for key in keys))
        raise NotFound("There is no such owner.")

    async def set_owner_suspended(self, scope: OwnerScope, suspended: bool) -> KeyOwner:
        account = await self._require_live_account(scope)
        updated = self._new_owner_record(scope, suspended, self.clock()).changed(generation=account.generation)
        owner = await self._store.owners.update((scope.account, scope.owner_id), lambda _: updated)
        for key in await self.list_keys(scope):
            KEY_CHANGED.send(self._bus, key.digest)
        return owner

    async def set_account_state(self, id: str, state: AccountState) -> None:
        """Record that an account was deleted, or that a new account has taken its id.

        Also remove the API keys of the deleted accounts that had the id. This is idempotent, and never replaces a newer
        state with an older one.
        """
        updated = KeyAccount(id=id, serial=state.serial, generation=state.generation, deleted=state.deleted)
        account = await self._store.accounts.update(
            (id,), lambda current: current if current and current.serial >= state.serial else updated
        )
        if account.swept:
            return
        # Keys are partitioned by owner, and no index lists an account's owners, so the whole table is scanned.
        async for key in self._store.keys.scan():
            if account.has_revoked(key):
                await self.revoke(key)
        async for owner in self._store.owners.scan():
            if account.has_revoked(owner):
                await self._store.owners.delete(owner)
        await self._store.accounts.replace(account.changed(swept=True))

    async def look_up(self, value: str) -> ApiKey:
        """Return the record of the key with this value.

        Raise Invalid if it is malformed, or NotFound if it is unknown.
        """
        if not model.is_well_formed(value):
            raise Invalid("key: this is not the form of an API key, or it was mistyped.")
        if key := await self._store.get_by_digest(digest_of(value)):
            return key
        raise NotFound("There is no such key.")

    async def introspect(self, value: str, audience: str) -> ApiKey:
        """Return the record of the key with this value.

        Raise an error unless the key is active and valid for `audience`.
        """
        key = await self.look_up(value)
        if not await self.is_active(key):
            raise NotFound("The key is expired, suspended or revoked.")
        if audience not in key.audiences:
            raise Invalid("audience_service_id: the key is not for this service.")
        return key

    async def evaluate(self, value: str, audience: str) -> KeyEvaluationResult:
        """Return whether the API key `value` may be used with the service `audience` and, if so, its permissions.

        The key must be active, and must list that service among its audiences. It must also have a policy (a set of
        permissions) for that service. If it has several, only the first is returned.
        """
        key = await self._store.get_by_digest(digest_of(value)) if model.is_well_formed(value) else None
        return await self._evaluate_key(key if key and self.clock() < key.expires_at else None, audience)

    async def evaluate_reference(self, key_reference: KeyReference, audience: str) -> KeyEvaluationResult:
        """Return whether an API key, identified by a hash, may be used with the service `audience`.

        The key must have a policy (a set of permissions) for that service, and the result includes the first such
        policy. The key's expiry time is returned but not checked, so the caller must check it.
        """
        keys = await self._store.keys.list(key_reference.account, key_reference.owner_id)
        return await self._evaluate_key(
            next((key for key in keys if reference_of(key.digest) == key_reference.reference), None), audience
        )

    async def is_active(self, key: ApiKey) -> bool:
        """Return whether an API key can be used.

        The key must not be expired or suspended, its account must still exist, and the user who owns it must not be
        suspended.
        """
        return self.clock() < key.expires_at and await self._is_enabled(key)

    async def _is_enabled(self, key: ApiKey) -> bool:
        """Return whether an API key's account still exists, and neither the key nor its user is suspended."""
        account = await self._store.get_account(key.account)
        return (
            account.is_current(key) and not key.suspended and not await self._is_owner_suspended(account, key.owner_id)
        )

    async def _evaluate_key(self, key: ApiKey | None, audience: str) -> KeyEvaluationResult:
        if key and audience in key.audiences and await self._is_enabled(key):
            for policy in model.policies_of(key.authorizations):
                if policy.aud == audience:
                    return KeyEvaluationResult(
                        allowed=True,
                        nca_id=key.account,
                        generation=key.generation,
                        owner_id=key.owner_id,
                        policy=policy,
                        expires_at=key.expires_at,
                    )
        return KeyEvaluationResult(allowed=False)

    async def _require_live_account(self, scope: OwnerScope) -> KeyAccount:
        """Return the record of the key owner's account, or raise an error if that account is deleted.

        Also raise an error if the caller's token belongs to an earlier, deleted account with the same id.
        """
        account, caller = await self._store.get_account(scope.account), scope.caller
        if account.deleted:
            raise Invalid(f"Account {account.id} has been deleted. Make it again first.")
        if caller.account == account.id and caller.generation != account.generation:
            raise Forbidden("The token's account has been deleted.")
        return account

    async def _update(self, key: ApiKey, **fields: Any) -> ApiKey:
        def change(current: ApiKey | None) -> ApiKey:
            if current is None or current.id != key.id:
                raise NotFound(f"Key {key.id} has been revoked.")
            return current.changed(**fields)

        with self._announcing_change(key):
            return await self._store.keys.update((key.account, key.owner_id, key.issuer, key.place), change)

    @contextmanager
    def _announcing_change(self, key: ApiKey) -> Iterator[None]:
        """After the `with` block writes an API key, tell the other services to drop their cached copy of that key.

        The notice is sent even if the write raises an error, because the write may still have been applied. Leaving the
        notice to a retry of the request would not work: if the failed write did delete the key, the retry finds no key
        and sends nothing.
        """
        try:
            yield
        finally:
            KEY_CHANGED.send(self._bus, key.digest)

    async def _is_owner_suspended(self, account: KeyAccount, owner_id: str) -> bool:
        owner = await self._store.owners.get(account.id, owner_id)
        return owner is not None and account.is_current(owner) and owner.suspended

    @staticmethod
    def _new_owner_record(scope: OwnerScope, suspended: bool, since: datetime) -> KeyOwner:
        return KeyOwner(account=scope.account, owner_id=scope.owner_id, suspended=suspended, status_updated_at=since)
