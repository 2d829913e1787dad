"""Accepts tokens from external issuers, such as a company's identity provider."""

import asyncio
from typing import Annotated, Self

import httpx2 as httpx
from joserfc.jwk import KeySet
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from fnplane_contracts.accounts import DEFAULT_ACCOUNT, AccountId
from fnplane_contracts.errors import Forbidden, Misconfigured, Unavailable
from fnplane_contracts.hosts import is_exposed
from fnplane_contracts.oidc import ProviderConfiguration, configuration_url
from fnplane_contracts.scopes import ALL_SCOPES, KEY_SCOPES, Scope
from fnplane_core.identity import tokens
from fnplane_core.identity.issuers import TokenIssuer
from fnplane_core.identity.principal import AccountDirectory, Principal

_FETCH_SECONDS = 5


def _reject_own_issuer(issuer: str) -> str:
    if issuer in (tokens.ISSUER, tokens.ASSERTION_ISSUER):
        raise ValueError("is the name of fnplane's own issuer")
    return issuer


def _require_known_scope(scope: str) -> str:
    if scope not in ALL_SCOPES:
        raise ValueError(f"there is no scope {scope}")
    return scope


Scopes = frozenset[Annotated[str, AfterValidator(_require_known_scope)]]
_DEFAULT_USER_SCOPES: Scopes = KEY_SCOPES | {Scope.LIST_CLUSTER_GROUPS, Scope.MANAGE_KEYS}


class IssuerGroup(BaseModel):
    """What the members of one group at an external identity provider get in fnplane: an account and scopes."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    account: AccountId
    """The account that the members of this identity provider group act for."""
    scopes: Scopes = _DEFAULT_USER_SCOPES | {Scope.MANAGE_REGISTRY_CREDENTIALS, Scope.READ_AUDIT}
    """The scopes that the members of this identity provider group hold."""

    @model_validator(mode="after")
    def _restrict_run_process(self) -> Self:
        if Scope.RUN_PROCESS in self.scopes and Scope.ACCOUNT_SETUP not in self.scopes:
            raise ValueError("run_process is only for a group of admins, which has account_setup")
        return self


class TrustedIssuer(BaseModel):
    """One entry of `FNPLANE_TRUSTED_ISSUERS`: an external issuer, and how its tokens map to accounts."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    issuer: Annotated[str, Field(min_length=1), AfterValidator(_reject_own_issuer)]
    """The value of the tokens' `iss` claim."""
    audience: str = Field(min_length=1)
    """The value that the tokens' `aud` claim must contain."""
    jwks_url: str | None = None
    """The URL of the issuer's public keys. By default it comes from the issuer's OpenID configuration."""
    account: AccountId | None = None
    """The account that all of the issuer's tokens act for. It cannot be combined with `groups` or `clients`."""
    clients: bool = False
    """Whether this issuer's tokens can belong to the OAuth clients that are registered with accounts.

    A token belongs to a client if its `sub` claim equals the client's id. Two issuers could use the same `sub`, so only
    one issuer may set this.
    """
    scopes: Scopes = _DEFAULT_USER_SCOPES
    """The scopes that this issuer's tokens may claim. If a token lists any other scope, that scope is ignored.

    The `groups` field can grant further scopes to the members of a user group. This list does not limit those.
    """
    groups_claim: str = Field("groups", min_length=1)
    """The name of the claim that lists a token's groups."""
    groups: dict[str, IssuerGroup] = Field(default_factory=dict)
    """The account and scopes that the members of each group get, by group name.

    If any groups are configured, a token is accepted only if it lists one of them, or if its subject is an OAuth client
    that is registered with an account.
    """

    @model_validator(mode="after")
    def _check_account_mapping(self) -> Self:
        if self.account and (self.groups or self.clients):
            raise ValueError("an issuer with an account can have neither groups nor clients")
        return self

    def membership(self, claims: tokens.Claims) -> IssuerGroup:
        """Return the account and scopes that a token gets through the groups that it lists.

        Of the token's groups, the one that comes first in the configuration decides the account. The token gets the
        scopes of all its groups that map to that account. Raises `Forbidden` if it lists no configured group.
        """
        claimed = claims.get(self.groups_claim)
        names = claimed if isinstance(claimed, list) else [claimed]
        groups = [group for name, group in self.groups.items() if name in names]
        if not groups:
            raise Forbidden(f"The token's claim '{self.groups_claim}' names no group of FNPLANE_TRUSTED_ISSUERS.")
        scopes = frozenset(scope for group in groups if group.account == groups[0].account for scope in group.scopes)
        return groups[0].model_copy(update={"scopes": scopes})


def _assign_clients_issuer(issuers: list[TrustedIssuer]) -> list[TrustedIssuer]:
    """Validate the external issuers' `clients` flags, and return the issuers with the default filled in.

    The flag means that an issuer's tokens can identify the OAuth clients that are registered with accounts. Raise
    `ValueError` if more than one issuer sets it. The flag defaults to true if there is just one issuer, and that issuer
    has neither `account` nor `groups` set.
    """
    if sum(it.clients for it in issuers) > 1:
        raise ValueError("only one issuer can have clients")
    match issuers:
        case [TrustedIssuer(account=None) as sole] if not sole.groups and "clients" not in sole.model_fields_set:
            return [sole.model_copy(update={"clients": True})]
    return issuers


TrustedIssuers = Annotated[list[TrustedIssuer], AfterValidator(_assign_clients_issuer)]


class ExternalIssuer(TokenIssuer):
    """Verifies the tokens of one external issuer, and maps them to accounts and scopes."""

    _failure_backoff_seconds = 5

    def __init__(
        self,
        trusted: TrustedIssuer,
        http: httpx.AsyncClient,
        accounts: AccountDirectory | None,
        *,
        allow_plaintext: bool,
    ) -> None:
        super().__init__(trusted.issuer, trusted.audience, self._fetch_published_keys)
        self._trusted = trusted
        self._http = http
        self._accounts = accounts
        self._client_directory = accounts if trusted.clients or not (trusted.account or trusted.groups) else None
        self._allow_plaintext = allow_plaintext
        url = trusted.jwks_url or trusted.issuer
        if not url.startswith(("http://", "https://")) or (is_exposed(url) and not allow_plaintext):
            raise Misconfigured(f"FNPLANE_TRUSTED_ISSUERS: {url} must be an https URL, unless plain text is allowed.")

    async def authenticate(self, token: str) -> Principal:
        """Verify a token, and return the caller with its account and scopes.

        Scopes are read from the `scopes` claim, an array as in NVCF. Without that claim, they are read from OAuth's
        `scope` string. Only the scopes that the issuer's settings allow are kept.

        The issuer's settings can also map user groups to accounts and scopes. A token that gets its account from that
        mapping gets its scopes from it too, and its `scopes` and `scope` claims are ignored.
        """
        claims = await self.verify(token)
        claimed = claims.get("scopes", claims.get("scope"))
        names = claimed.split() if isinstance(claimed, str) else claimed if isinstance(claimed, list) else []
        scopes = self._trusted.scopes.intersection(map(str, names))
        account = await self.account_of_client(claims["sub"])
        # A client is bound to one specific account. The setting names only an account id, which may have belonged to a
        # deleted account, so in that case the token's issue time is checked too.
        issued_at = claims["iat"] if account is None and isinstance(claims.get("iat"), int | float) else None
        if account is None and self._trusted.groups:
            group = self._trusted.membership(claims)
            account, scopes = group.account, group.scopes
        account = account or self._trusted.account or DEFAULT_ACCOUNT
        generation = await self._accounts.generation(account, issued_at) if self._accounts else 0
        if generation is None:
            raise Forbidden(f"The token is of account {account}, which has been deleted.")
        return Principal(claims["sub"], account, scopes, claims["exp"], generation=generation)

    async def account_of_client(self, subject: str) -> str | None:
        """Return the account with which the OAuth client `subject` is registered, or None if it never was.

        `subject` is a token's `sub` claim. Raises `Forbidden` if the client has been removed from its account, or if it
        is registered but this issuer's `clients` setting is off. Returning None would be unsafe there, because the
        token would then get an account from the issuer's settings, possibly the default account.

        If the issuer's settings have `account` or `groups` but not `clients`, nothing is looked up and the result is
        always None.
        """
        account = await self._client_directory.account_of(subject) if self._client_directory else None
        if account is not None and not self._trusted.clients:
            raise Forbidden('The subject is a client, but its issuer lacks "clients": true (FNPLANE_TRUSTED_ISSUERS).')
        if account == "":
            raise Forbidden("The token's client has been removed from its account.")
        return account

    async def _fetch_published_keys(self) -> KeySet:
        try:
            async with asyncio.timeout(_FETCH_SECONDS):
                return tokens.parse_key_set(
                    await self._fetch(self._trusted.jwks_url or await self._discover_jwks_url())
                )
        except (httpx.HTTPError, httpx.InvalidURL, TimeoutError, ValueError) as error:
            reason = str(error).partition("\n")[0] or "timed out"
            raise Unavailable(f"The keys of the issuer {self.name} cannot be fetched: {reason}.") from error

    async def _discover_jwks_url(self) -> str:
        configuration = ProviderConfiguration.parse(await self._fetch(configuration_url(self.name)), self.name)
        return configuration.endpoint("jwks_uri", allow_plaintext=self._allow_plaintext)

    async def _fetch(self, url: str) -> bytes:
        return (await self._http.get(url)).raise_for_status().content
