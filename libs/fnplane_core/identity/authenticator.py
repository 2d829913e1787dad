"""From an `Authorization` header to a principal."""

import time
from collections.abc import Awaitable, Callable, Iterable

from fnplane_core.cache import Cache
from fnplane_core.errors import Forbidden, Unauthenticated
from fnplane_core.identity import delegation
from fnplane_core.identity.issuers import Issuer
from fnplane_core.identity.keys import KEY_PREFIX, digest_of
from fnplane_core.identity.outsiders import Outsider
from fnplane_core.identity.principal import Principal
from fnplane_core.identity.scopes import EVERY_SCOPE, Scope
from fnplane_core.identity.tokens import NOTARY, Unverified

KeyCheck = Callable[[str], Awaitable[Principal | None]]


def bearer_of(authorization: str | None) -> str:
    scheme, _, credential = (authorization or "").partition(" ")
    if scheme.lower() != "bearer" or not credential.strip():
        raise Unauthenticated("Send an API key or a token in the header 'Authorization: Bearer ...'.")
    return credential.strip()


class Authenticator:
    """Remembers who a credential belongs to, so that a warm call costs one hash and asks nobody."""

    def __init__(self, issuer: Issuer, outsiders: Iterable[Outsider], check_key: KeyCheck | None) -> None:
        self._issuer = issuer
        self._outsiders = {outsider.name: outsider for outsider in outsiders}
        self._check_key = check_key
        self._known: Cache[str, Principal] = Cache()
        self._notary: Issuer | None = None

    def accept_delegated(self, notary: Issuer) -> None:
        self._notary = notary

    async def authenticate(self, authorization: str | None) -> Principal:
        credential = bearer_of(authorization)
        is_key = credential.startswith(KEY_PREFIX)
        check = self._key_holder if is_key else self._token_holder
        principal = await self._known.get(digest_of(credential), lambda: check(credential))
        if principal.expires_at <= time.time():
            raise Forbidden("The API key has expired.") if is_key else Unauthenticated("The token has expired.")
        return principal

    def forget(self, digest: str) -> None:
        self._known.invalidate(digest)

    def forget_all(self) -> None:
        self._known.clear()

    async def close(self) -> None:
        await self._known.close()

    async def _key_holder(self, key: str) -> Principal:
        if self._check_key is None:
            raise Forbidden("This route takes a token, not an API key.")
        if principal := await self._check_key(key):
            return principal
        raise Forbidden("The API key is unknown, expired, suspended or revoked, or has no policy for this service.")

    async def _token_holder(self, token: str) -> Principal:
        unverified = Unverified.of(token)
        issuer = unverified.issuer
        if issuer == NOTARY and delegation.AUDIENCE in unverified.audiences:
            if self._notary is None:
                raise Forbidden("A delegated token can only call functions and poll for their answers.")
            return delegation.delegate_of(await self._notary.verify(token))
        if outsider := self._outsiders.get(issuer):
            return await outsider.holder_of(token)
        if issuer != self._issuer.name:
            raise Unauthenticated("The token's issuer is not trusted (FNPLANE_TRUSTED_ISSUERS).")
        claims = await self._issuer.verify(token)
        # An admin token also holds the scopes that are newer than it is.
        scopes = EVERY_SCOPE if Scope.ACCOUNT_SETUP in claims["scopes"] else frozenset(claims["scopes"])
        return Principal(claims["sub"], claims.get("nca_id", ""), scopes, claims["exp"])
