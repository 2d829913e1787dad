"""The requests and responses of the `apikeys` service.

They cover API key policies and checks, tokens, console sessions, and the signing of assertions (tokens that grant one
narrow right).
"""

from datetime import datetime, timedelta
from typing import Any

from pydantic import BaseModel, Field

from fnplane_contracts.accounts import AccountId
from fnplane_contracts.assertions import MAX_DELEGATION_SECONDS
from fnplane_contracts.base import ApiModel, ExtensibleModel

ASSERTION_SECONDS = 3 * 3600
SESSION_PATH = "/v1/oauth/session"
SESSION_LIFETIME = timedelta(hours=12)


class KeyResource(ExtensibleModel):
    """A resource that an API key's policy covers."""

    type: str
    """The kind of thing that an API key may access.

    Examples are `function`, `account-functions` and `authorized-functions`.
    """
    id: str
    """The resource's id, or `*` for all. For a function it is `FUNCTION_ID/VERSION_ID` or `FUNCTION_ID/*`."""


class KeyPolicy(ExtensibleModel):
    """What an API key may do in one service."""

    aud: str
    """The id of the service that the policy applies to."""
    resources: list[KeyResource] = Field(default_factory=list)
    """The resources that the key may act on."""
    scopes: list[str] = Field(default_factory=list)
    """The scopes that the key holds."""


class KeyEvaluationInput(ApiModel):
    """The API key to evaluate."""

    api_key: str
    """The API key itself."""


class KeyEvaluationRequest(ApiModel):
    """A request to check an API key."""

    input: KeyEvaluationInput
    """The key to check."""


class KeyReference(ApiModel):
    """Identifies an API key without revealing it."""

    account: AccountId
    """The account that the key belongs to."""
    owner_id: str = Field(min_length=1, max_length=256)
    """The id of the user who owns the API key."""
    reference: str
    """Identifies an API key, but cannot be used as a credential.

    The store keeps a hash of each key, and this value is a hash of that hash.
    """


class KeyEvaluationResult(ApiModel):
    """The result of checking an API key. The other fields are set only if `allowed` is true."""

    allowed: bool
    """Whether the API key is valid and has permissions for the service that it was checked for."""
    nca_id: str | None = None
    """The account that the key belongs to."""
    generation: int | None = None
    """The number of earlier accounts, now deleted, that had the same id as the key's account."""
    owner_id: str | None = None
    """The id of the key's owner."""
    policy: KeyPolicy | None = None
    """The API key's scopes and resources in the service (functions or tasks) that it was checked for."""
    expires_at: datetime | None = None
    """When the key expires."""


class KeyEvaluationResponse(BaseModel):
    """The response to a request to check an API key."""

    namespace: str
    """The API that the key was checked for: `nvcf` for functions, or `nvct` for tasks.

    An API key can have a separate policy (a set of permissions) for each API. The check used the policy for this API.
    """
    rule_name: str
    """The name of the authorization rule that was evaluated, which is always `apikey.allow`."""
    result: KeyEvaluationResult
    """The result of checking the API key."""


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
    """The token's status, which is always `ACTIVE`."""
    description: str
    """A description of the token."""
    created_at: datetime
    """When the token was issued."""
    expires_at: datetime
    """When the token expires."""


class NewSession(BaseModel):
    """A newly started sign-in session."""

    id: str
    """The secret id of a console sign-in session.

    Whoever has the id can check, renew and end the session, but can do nothing else with it.
    """


class NotarizeRequest(BaseModel):
    """A request to sign an assertion: a JSON Web Token that carries data of the caller's choice."""

    audience_service_ids: list[str] = Field(min_length=1)
    """The services that the assertion is addressed to."""
    data: dict[str, Any] = Field(min_length=1)
    """The content to sign, which becomes the `assertion` claim."""
    seconds: int = Field(ASSERTION_SECONDS, gt=0, le=MAX_DELEGATION_SECONDS)
    """The assertion's lifetime in seconds."""


class NotarizeResponse(BaseModel):
    """A signed assertion."""

    assertion: str
    """The assertion, as a JSON Web Token."""
