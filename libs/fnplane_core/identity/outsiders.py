"""Issuers other than our own, such as a company's identity provider."""

import asyncio
from typing import Annotated

import httpx
from joserfc.jwk import KeySet
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from fnplane_core.errors import Misconfigured, Unavailable
from fnplane_core.hosts import is_exposed
from fnplane_core.identity import tokens
from fnplane_core.identity.issuers import Issuer
from fnplane_core.identity.principal import DEFAULT_ACCOUNT, AccountId, Principal
from fnplane_core.identity.scopes import KEY_SCOPES, Scope

_FETCH_SECONDS = 5


def _not_ours(issuer: str) -> str:
    if issuer in (tokens.ISSUER, tokens.NOTARY):
        raise ValueError("is the name of fnplane's own issuer")
    return issuer


class TrustedIssuer(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    issuer: Annotated[str, Field(min_length=1), AfterValidator(_not_ours)]
    audience: str = Field(min_length=1)
    jwks_url: str | None = None
    """By default, what the issuer's OpenID configuration says."""
    account: AccountId = DEFAULT_ACCOUNT
    scopes: frozenset[Scope] = KEY_SCOPES | {Scope.LIST_CLUSTER_GROUPS, Scope.MANAGE_KEYS}
    """The most that its tokens can hold."""


class _Discovery(BaseModel):
    issuer: str
    jwks_uri: str


class Outsider(Issuer):
    _quiet_seconds = 5

    def __init__(self, trusted: TrustedIssuer, http: httpx.AsyncClient, *, allow_plaintext: bool) -> None:
        super().__init__(trusted.issuer, trusted.audience, self._published_keys)
        self._trusted = trusted
        self._http = http
        self._allow_plaintext = allow_plaintext
        if not self._may_fetch(url := trusted.jwks_url or trusted.issuer):
            raise Misconfigured(f"FNPLANE_TRUSTED_ISSUERS: {url} must be an https URL, unless plain text is allowed.")

    async def holder_of(self, token: str) -> Principal:
        """Scopes are NVCF's `scopes` array, or OAuth's `scope` string."""
        claims = await self.verify(token)
        claimed = claims.get("scopes", claims.get("scope"))
        names = claimed.split() if isinstance(claimed, str) else claimed if isinstance(claimed, list) else []
        scopes = self._trusted.scopes.intersection(map(str, names))
        return Principal(claims["sub"], self._trusted.account, scopes, claims["exp"])

    async def _published_keys(self) -> KeySet:
        try:
            async with asyncio.timeout(_FETCH_SECONDS):
                return tokens.parse_key_set(await self._fetch(self._trusted.jwks_url or await self._discover()))
        except ValidationError as error:
            raise Unavailable(f"The OpenID configuration of {self.name} has no issuer and jwks_uri.") from error
        except (httpx.HTTPError, httpx.InvalidURL, TimeoutError, ValueError) as error:
            reason = str(error).partition("\n")[0] or "timed out"
            raise Unavailable(f"The keys of the issuer {self.name} cannot be fetched: {reason}.") from error

    async def _discover(self) -> str:
        found = _Discovery.model_validate_json(
            await self._fetch(f"{self.name.rstrip('/')}/.well-known/openid-configuration")
        )
        if found.issuer != self.name or not self._may_fetch(found.jwks_uri):
            raise ValueError("its OpenID configuration names another issuer, or keys in plain text")
        return found.jwks_uri

    async def _fetch(self, url: str) -> bytes:
        return (await self._http.get(url)).raise_for_status().content

    def _may_fetch(self, url: str) -> bool:
        return url.startswith(("http://", "https://")) and (self._allow_plaintext or not is_exposed(url))
