"""Turns an `Authorization` header into a verified principal."""

import time
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Protocol

from fnplane_core.cache import Cache
from fnplane_core.errors import Forbidden, Unauthenticated
from fnplane_core.identity import delegation
from fnplane_core.identity.accounts import AccountDirectory
from fnplane_core.identity.issuers import Issuer
from fnplane_core.identity.keys import KEY_PREFIX, digest_of, reference_of
from fnplane_core.identity.outsiders import Outsider
from fnplane_core.identity.principal import Origin, Principal
from fnplane_core.identity.scopes import EVERY_SCOPE, SERVICE_SCOPES, Scope
from fnplane_core.identity.tokens import NOTARY, Unverified

KEY_EXPIRED = "The API key has expired."


class KeyChecks(Protocol):
    """Looks up API keys.

    Each method returns None if the key is unknown, suspended or revoked, or has no policy in the namespace.
    """

    async def key_holder(self, key: str, namespace: str) -> Principal | None: ...

    async def key_holder_by_reference(
        self, account: str, owner_id: str, reference: str, namespace: str
    ) -> Principal | None:
        """Return the principal of the key with this reference, even if the key has expired."""


def bearer_of(authorization: str | None) -> str:
    """Return the credential in an `Authorization: Bearer` header, or raise `Unauthenticated`."""
    scheme, _, credential = (authorization or "").partition(" ")
    if scheme.lower() != "bearer" or not credential.strip():
        raise Unauthenticated("Send an API key or a token in the header 'Authorization: Bearer ...'.")
    return credential.strip()


class Authenticator:
    """Verifies API keys and tokens. Results are cached, so a repeat costs one hash and no network request."""

    def __init__(
        self,
        issuer: Issuer,
        outsiders: Iterable[Outsider],
        keys: KeyChecks | None,
        namespace: str,
        accounts: AccountDirectory | None,
    ) -> None:
        self._issuer = issuer
        self._outsiders = {outsider.name: outsider for outsider in outsiders}
        self._keys = keys
        self._namespace = namespace
        self._accounts = accounts
        self._known: Cache[str, Principal] = Cache()
        self._known_keys: Cache[str, Principal] = Cache()
        """The principals of API keys, by key reference."""
        self._valid_origins: Cache[Origin, Origin] = Cache()
        """The sources of tokens that were recently found to be valid. It is used as a set."""
        self._notary: Issuer | None = None

    def accept_delegated(self, notary: Issuer) -> None:
        """Also accept the delegated tokens that `notary` has signed."""
        self._notary = notary

    async def authenticate(self, authorization: str | None) -> Principal:
        """Return the principal for an `Authorization` header, or raise `Unauthenticated` or `Forbidden`.

        A delegated token is limited to what the API key that created it can do now.
        """
        credential = bearer_of(authorization)
        is_key = credential.startswith(KEY_PREFIX)
        check = self._key_holder if is_key else self._token_holder
        principal = await self._known.get(digest_of(credential), lambda: check(credential))
        if principal.expires_at <= time.time():
            raise Forbidden(KEY_EXPIRED) if is_key else Unauthenticated("The token has expired.")
        if principal.client_id and (key := await self.recheck(principal.origin)):
            return replace(principal, scopes=principal.scopes & key.scopes, parent=key)
        return principal

    async def recheck(self, origin: Origin) -> Principal | None:
        """Raise `Forbidden` if the key, account or client behind a credential is gone. Expiry is not checked.

        If an API key is behind the credential, return that key's current principal.
        """
        if origin.key:
            return await self._key_by_reference(origin.account, origin.subject, origin.key)
        await self._valid_origins.get(origin, partial(self._check_account, origin))
        return None

    async def require_key(self, account: str, subject: str, reference: str) -> Principal:
        """Return the current principal of an API key, on behalf of something that the key created.

        Raises `Forbidden` if the key has expired, or has been suspended or revoked.
        """
        key = await self._key_by_reference(account, subject, reference)
        if key.expires_at <= time.time():
            raise Forbidden(KEY_EXPIRED)
        return key

    def forget_key(self, digest: str) -> None:
        """Evict the API key with this digest from the caches."""
        self._known.invalidate(digest)
        self._known_keys.invalidate(reference_of(digest))

    def forget_account(self, digest: str) -> None:
        """Evict the cached credentials of the account whose id has this digest."""
        for cache in (self._known, self._known_keys, self._valid_origins):
            cache.invalidate_where(lambda it: digest_of(it.account) == digest)

    def forget_outsiders(self) -> None:
        """Evict the cached tokens of external issuers."""
        for cache in (self._known, self._valid_origins):
            cache.invalidate_where(lambda it: bool(it.issuer))

    async def close(self) -> None:
        for cache in (self._known, self._known_keys, self._valid_origins):
            await cache.close()

    def _key_checks(self) -> KeyChecks:
        if self._keys is None:
            raise Forbidden("This route takes a token, not an API key.")
        return self._keys

    async def _key_holder(self, key: str) -> Principal:
        if principal := await self._key_checks().key_holder(key, self._namespace):
            return replace(principal, key=reference_of(digest_of(key)))
        raise Forbidden("The API key is unknown, expired, suspended or revoked, or has no policy for this service.")

    async def _key_by_reference(self, account: str, subject: str, reference: str) -> Principal:
        async def fetch() -> Principal:
            if key := await self._key_checks().key_holder_by_reference(account, subject, reference, self._namespace):
                return replace(key, key=reference)
            raise Forbidden("The API key behind this has been suspended or revoked, or has no policy for this service.")

        return await self._known_keys.get(reference, fetch)

    async def _check_account(self, origin: Origin) -> Origin:
        """Raise `Forbidden` if a token's account was deleted, its issuer is untrusted, or its client has moved."""
        if self._accounts and origin.account and await self._accounts.generation(origin.account) != origin.generation:
            raise Forbidden(f"The token is of account {origin.account}, which has been deleted.")
        if origin.issuer:
            if origin.issuer not in self._outsiders:
                raise Forbidden("The issuer behind this token is not trusted (FNPLANE_TRUSTED_ISSUERS).")
            if await self._outsiders[origin.issuer].account_of_client(origin.subject) not in (None, origin.account):
                raise Forbidden("The token's client has moved to another account.")
        return origin

    async def _token_holder(self, token: str) -> Principal:
        unverified = Unverified.of(token)
        issuer = unverified.issuer
        if issuer == NOTARY and delegation.AUDIENCE in unverified.audiences:
            if self._notary is None:
                raise Forbidden("A delegated token can only call functions and poll for their answers.")
            return delegation.delegate_of(await self._notary.verify(token))
        if outsider := self._outsiders.get(issuer):
            return replace(await outsider.holder_of(token), issuer=issuer)
        if issuer != self._issuer.name:
            raise Unauthenticated("The token's issuer is not trusted (FNPLANE_TRUSTED_ISSUERS).")
        claims = await self._issuer.verify(token)
        # Give admin and service tokens any scopes that were added after the release that issued them.
        scopes = EVERY_SCOPE if Scope.ACCOUNT_SETUP in claims["scopes"] else frozenset(claims["scopes"])
        scopes |= SERVICE_SCOPES.get(claims["sub"], frozenset())
        return Principal(claims["sub"], claims.get("nca_id", ""), scopes, claims["exp"])
