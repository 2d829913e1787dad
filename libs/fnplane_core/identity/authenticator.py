"""Verifies an `Authorization` header, and returns the principal: the caller, with its account and scopes."""

import time
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Protocol

from fnplane_contracts.errors import Forbidden, Unauthenticated
from fnplane_contracts.scopes import ALL_SCOPES, Scope
from fnplane_contracts.services import SERVICE_SCOPES
from fnplane_core.cache import Cache, Epoch
from fnplane_core.identity import delegation
from fnplane_core.identity.external_issuers import ExternalIssuer
from fnplane_core.identity.issuers import TokenIssuer
from fnplane_core.identity.keys import KEY_PREFIX, digest_of, reference_of
from fnplane_core.identity.principal import AccountDirectory, CredentialSource, Principal
from fnplane_core.identity.refusals import KeyLookupLimiter, RefusalCache
from fnplane_core.identity.tokens import ASSERTION_ISSUER, UnverifiedToken

KEY_EXPIRED = "The API key has expired."
_MAX_CREDENTIAL_LENGTH = 32 * 1024


class ApiKeyChecker(Protocol):
    """Looks up an API key, and returns a `Principal`: the key's user, account and permissions.

    A key has a separate set of permissions for each service, and the `namespace` argument says which service's set to
    return. Each method returns None if the key is unknown, suspended or revoked, or has no permissions defined for that
    service. `principal_of_key` also returns None for an expired key.
    """

    async def principal_of_key(self, key: str, namespace: str) -> Principal | None: ...

    async def principal_of_key_reference(
        self, account: str, owner_id: str, reference: str, namespace: str
    ) -> Principal | None:
        """Return the principal (owner, account and permissions) of an API key, even if the key has expired.

        The key is identified by its reference, a hash that does not reveal the key.
        """


def parse_bearer(authorization: str | None) -> str:
    """Return the credential in an `Authorization: Bearer` header, or raise `Unauthenticated`."""
    scheme, _, credential = (authorization or "").partition(" ")
    if scheme.lower() != "bearer" or not credential.strip():
        raise Unauthenticated("Send an API key or a token in the header 'Authorization: Bearer ...'.")
    if len(credential) > _MAX_CREDENTIAL_LENGTH:
        raise Unauthenticated("The credential is too long to be an API key or a token.")
    return credential.strip()


class Authenticator:
    """Verifies API keys and tokens.

    Results are cached briefly under the credential's hash, so verifying the same credential again usually needs no
    network request. That includes refusals.
    """

    def __init__(
        self,
        issuer: TokenIssuer,
        external_issuers: Iterable[ExternalIssuer],
        keys: ApiKeyChecker | None,
        namespace: str,
        accounts: AccountDirectory | None,
    ) -> None:
        self._issuer = issuer
        self._external_issuers = {external_issuer.name: external_issuer for external_issuer in external_issuers}
        self._keys = keys
        self._namespace = namespace
        self._accounts = accounts
        self.epoch = Epoch()
        """Rises when a credential that was accepted may have changed."""
        self._principals: Cache[str, Principal] = Cache(epoch=self.epoch)
        self._keys_by_reference: Cache[str, Principal] = Cache(epoch=self.epoch)
        """A cache that maps the hash of an API key to the caller (account and scopes) that the key authenticates."""
        self._valid_sources: Cache[CredentialSource, CredentialSource] = Cache(epoch=self.epoch)
        """Caches recent successful checks that a token's account, subject and issuer are all still valid.

        Each cache key is a `CredentialSource`, which names those three. Only the presence of a key matters, not its
        value.
        """
        self._refusals = RefusalCache()
        self._key_lookups = KeyLookupLimiter()
        self._notary: TokenIssuer | None = None

    def accept_delegated(self, notary: TokenIssuer) -> None:
        """Make this authenticator accept delegated tokens too.

        These are short-lived tokens that can only call the functions that they name. The `apikeys` service signs them,
        and `notary` verifies their signatures.
        """
        self._notary = notary

    async def authenticate(self, authorization: str | None) -> Principal:
        """Return the caller for an `Authorization` header, or raise `Unauthenticated` or `Forbidden`.

        The header may hold a delegated token, which is a short-lived token for calling functions. If an API key was
        used to obtain that token, every call of this method also looks up that key, usually in the cache. The caller
        gets only the permissions that both the token and the key have.
        """
        credential = parse_bearer(authorization)
        is_key = credential.startswith(KEY_PREFIX)
        check = self._authenticate_key if is_key else self._authenticate_token
        digest = digest_of(credential)
        principal = await self._principals.get(digest, lambda: self._refusals.check(digest, lambda: check(credential)))
        if principal.expires_at <= time.time():
            raise Forbidden(KEY_EXPIRED) if is_key else Unauthenticated("The token has expired.")
        if principal.client_id and (key := await self.recheck(principal.origin)):
            return replace(principal, scopes=principal.scopes & key.scopes, parent=key)
        return principal

    async def recheck(self, source: CredentialSource) -> Principal | None:
        """Check that a credential which was verified earlier has not been revoked since. Expiry is not checked.

        `source` names the API key, account and external OAuth client that the credential depends on. Raises `Forbidden`
        if one of them has been revoked or removed.

        If the credential depends on an API key, return that key's current owner and permissions. Otherwise return None.
        """
        if source.key:
            return await self._key_by_reference(source.account, source.subject, source.key)
        await self._valid_sources.get(
            source, lambda: self._refusals.check(source, partial(self._check_account, source))
        )
        return None

    async def require_key(self, account: str, subject: str, reference: str) -> Principal:
        """Check that an API key is still valid, and return its current owner and permissions.

        The key is identified by `reference`, a hash of it. Use this method when a request carries no key, but relies on
        something that was created with one, such as a link to an asset. Raises `Forbidden` if the key has expired, or
        has been suspended or revoked.
        """
        key = await self._key_by_reference(account, subject, reference)
        if key.expires_at <= time.time():
            raise Forbidden(KEY_EXPIRED)
        return key

    def forget_key(self, digest: str) -> None:
        """Evict the API key with this digest from the caches."""
        self._principals.invalidate(digest)
        self._keys_by_reference.invalidate(reference_of(digest))
        self._refusals.invalidate(digest, reference_of(digest))
        self._key_lookups.mark_known(digest)

    def forget_account(self, digest: str) -> None:
        """Evict one account's credentials from the caches. `digest` is the SHA-256 digest of the account's id."""
        for cache in (self._principals, self._keys_by_reference, self._valid_sources):
            cache.invalidate_where(lambda it: digest_of(it.account) == digest)

    def forget_external_tokens(self) -> None:
        """Evict the cached tokens of external issuers."""
        for cache in (self._principals, self._valid_sources):
            cache.invalidate_where(lambda it: bool(it.issuer))
        self._refusals.clear()

    async def close(self) -> None:
        for cache in (self._principals, self._keys_by_reference, self._valid_sources):
            await cache.close()

    def _key_checker(self) -> ApiKeyChecker:
        if self._keys is None:
            raise Forbidden("This route takes a token, not an API key.")
        return self._keys

    async def _authenticate_key(self, key: str) -> Principal:
        digest, fetch = digest_of(key), partial(self._key_checker().principal_of_key, key, self._namespace)
        if principal := await self._key_lookups.look_up(digest, fetch):
            return replace(principal, key=reference_of(digest))
        raise Forbidden("The API key is unknown, expired, suspended or revoked, or has no policy for this service.")

    async def _key_by_reference(self, account: str, subject: str, reference: str) -> Principal:
        async def fetch() -> Principal:
            if key := await self._key_checker().principal_of_key_reference(
                account, subject, reference, self._namespace
            ):
                return replace(key, key=reference)
            raise Forbidden("The API key behind this has been suspended or revoked, or has no policy for this service.")

        return await self._keys_by_reference.get(reference, partial(self._refusals.check, reference, fetch))

    async def _check_account(self, source: CredentialSource) -> CredentialSource:
        """Raise `Forbidden` if a token must no longer be accepted because its account or issuer has changed.

        That is so in three cases. The account has been deleted. Or the identity provider that issued the token is no
        longer trusted. Or the token was issued to an OAuth client that no longer belongs to the account.
        """
        if self._accounts and source.account and await self._accounts.generation(source.account) != source.generation:
            raise Forbidden(f"The token is of account {source.account}, which has been deleted.")
        if source.issuer:
            if source.issuer not in self._external_issuers:
                raise Forbidden("The issuer behind this token is not trusted (FNPLANE_TRUSTED_ISSUERS).")
            client_account = await self._external_issuers[source.issuer].account_of_client(source.subject)
            if client_account not in (None, source.account):
                raise Forbidden("The token's client has moved to another account.")
        return source

    async def _authenticate_token(self, token: str) -> Principal:
        unverified = UnverifiedToken.of(token)
        issuer = unverified.issuer
        if issuer == ASSERTION_ISSUER and delegation.AUDIENCE in unverified.audiences:
            if self._notary is None:
                raise Forbidden("A delegated token can only call functions and poll for their answers.")
            return delegation.delegated_principal(await self._notary.verify(token))
        if external_issuer := self._external_issuers.get(issuer):
            return replace(await external_issuer.authenticate(token), issuer=issuer)
        if issuer != self._issuer.name:
            raise Unauthenticated("The token's issuer is not trusted (FNPLANE_TRUSTED_ISSUERS).")
        claims = await self._issuer.verify(token)
        # Give admin and service tokens any scopes that were added after the release that issued them.
        scopes = ALL_SCOPES if Scope.ACCOUNT_SETUP in claims["scopes"] else frozenset(claims["scopes"])
        scopes |= SERVICE_SCOPES.get(claims["sub"], frozenset())
        return Principal(claims["sub"], claims.get("nca_id", ""), scopes, claims["exp"])
