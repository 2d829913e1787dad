"""The client of `apikeys`, which checks API keys, issues tokens and signs assertions."""

from datetime import datetime, timedelta
from typing import Any

from joserfc.jwk import KeySet
from pydantic import BaseModel, Field, SecretStr

from fnplane_core.clients.base import Client, unavailable_if_too_old
from fnplane_core.clients.credentials import Grant
from fnplane_core.identity.principal import AccountId, Principal, Resource
from fnplane_core.identity.scopes import KEY_SCOPES
from fnplane_core.identity.tokens import parse_key_set
from fnplane_core.wire import Document, Integer, Wire

ASSERTION_SECONDS = 3 * 3600
SESSION_PATH = "/v1/oauth/session"
SESSION_LIFETIME = timedelta(hours=12)


class Policy(Document):
    """What an API key may do in one service."""

    aud: str
    """The id of the service that the policy applies to."""
    resources: list[Resource] = Field(default_factory=list)
    """The resources that the key may act on."""
    scopes: list[str] = Field(default_factory=list)
    """The scopes that the key holds."""


class Question(Wire):
    """The API key to evaluate."""

    api_key: str
    """The API key itself."""


class Evaluate(Wire):
    """A request to check an API key."""

    input: Question
    """The key to check."""


class KeyReference(Wire):
    """Identifies an API key without revealing it."""

    account: AccountId
    """The account that the key belongs to."""
    owner_id: str = Field(min_length=1, max_length=256)
    """The id of the key's owner."""
    reference: str
    """The key's reference, which is a hash of its digest."""


class AccountState(Wire):
    """Tells `apikeys` that an account was deleted, or that a new account has taken its id."""

    serial: Integer
    """A counter that increases with each change, so that a late message is ignored."""
    generation: Integer
    """How many deleted accounts had this id before this one."""
    deleted: bool
    """Whether the account is deleted."""


class Verdict(Wire):
    """The result of checking an API key. The details are present only if the key is allowed."""

    allowed: bool
    """Whether the key is valid and has a policy for the service."""
    nca_id: str | None = None
    """The account that the key belongs to."""
    generation: int | None = None
    """How many deleted accounts had the same id before the key's account."""
    owner_id: str | None = None
    """The id of the key's owner."""
    policy: Policy | None = None
    """The key's policy for the service."""
    expires_at: datetime | None = None
    """When the key expires."""


class Evaluation(BaseModel):
    """The response to a request to check an API key."""

    namespace: str
    """The namespace that the key was checked in, which selects one of its policies."""
    rule_name: str
    """The name of the rule that was evaluated."""
    result: Verdict
    """The result of the check."""


class AccessToken(BaseModel):
    """An OAuth 2.0 token response."""

    access_token: str
    """The token to send as a bearer credential."""
    token_type: str = "Bearer"
    """Always `Bearer`."""
    expires_in: int
    """The token's lifetime in seconds."""


class AdminToken(BaseModel):
    """A newly issued admin token."""

    id: str
    """The token's id."""
    value: str
    """The token to send as a bearer credential."""
    status: str
    """Always `ACTIVE`."""
    description: str
    """A description of the token."""
    created_at: datetime
    """When the token was issued."""
    expires_at: datetime
    """When the token expires."""


class NewSession(BaseModel):
    """A newly started sign-in session."""

    id: str
    """The session's secret id. Its holder can check, renew and end the session, and can do nothing else."""


class Notarize(BaseModel):
    """A request to sign an assertion."""

    audience_service_ids: list[str] = Field(min_length=1)
    """The services that the assertion is addressed to."""
    data: dict[str, Any] = Field(min_length=1)
    """The content to sign, which becomes the `assertion` claim."""
    seconds: int = Field(ASSERTION_SECONDS, gt=0, le=ASSERTION_SECONDS)
    """The assertion's lifetime in seconds."""


class Notarized(BaseModel):
    """A signed assertion."""

    assertion: str
    """The assertion, as a JSON Web Token."""


class ApiKeysClient(Client):
    """Calls `apikeys`. It implements `ApiKeyChecker`."""

    service = "apikeys"

    async def signing_keys(self) -> KeySet:
        return parse_key_set((await self._send("GET", "/.well-known/jwks.json")).content)

    async def service_token(self, client_id: str, secret: SecretStr) -> Grant:
        """Exchange a service's client secret for an access token."""
        form, login = {"grant_type": "client_credentials"}, (client_id, secret.get_secret_value())
        granted = await self._ask(AccessToken, "POST", "/v1/oauth/token", data=form, auth=login)
        return Grant(token=granted.access_token, seconds=granted.expires_in)

    async def admin_token(self) -> str:
        """Obtain a new admin token. This client's credential must be the bootstrap secret."""
        return (await self._ask(AdminToken, "POST", "/v1/admin/keys")).value

    async def key_holder(self, key: str, namespace: str) -> Principal | None:
        path = f"/v1/namespaces/{namespace}/evaluations/apikey.allow"
        return _holder((await self._ask(Evaluation, "POST", path, Evaluate(input=Question(api_key=key)))).result)

    async def key_holder_by_reference(
        self, account: str, owner_id: str, reference: str, namespace: str
    ) -> Principal | None:
        named = KeyReference(account=account, owner_id=owner_id, reference=reference)
        with unavailable_if_too_old("The apikeys service is too old to check a key by its reference."):
            return _holder(await self._ask(Verdict, "POST", f"/internal/v1/namespaces/{namespace}/evaluations", named))

    async def set_account_state(self, account: str, state: AccountState) -> None:
        """Revoke the keys of a deleted account, or let a new account with the same id create keys."""
        with unavailable_if_too_old("The apikeys service is too old to revoke an account's keys."):
            await self._send("PUT", f"/internal/v1/accounts/{account}", state)

    async def notarize(self, audience: str, data: Wire, seconds: int = ASSERTION_SECONDS) -> Grant:
        """Have `data` signed as an assertion for the service `audience`."""
        body = Notarize(audience_service_ids=[audience], data=data.model_dump(mode="json"), seconds=seconds)
        return Grant(token=(await self._ask(Notarized, "POST", "/sign", body)).assertion, seconds=seconds)


def _holder(found: Verdict) -> Principal | None:
    if not (found.allowed and found.owner_id and found.nca_id and found.policy and found.expires_at):
        return None
    return Principal(
        subject=found.owner_id,
        account=found.nca_id,
        scopes=KEY_SCOPES.intersection(found.policy.scopes),
        expires_at=found.expires_at.timestamp(),
        resources=frozenset((resource.type, resource.id.lower()) for resource in found.policy.resources),
        generation=found.generation or 0,
    )
