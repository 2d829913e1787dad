"""The requests and responses of the API key routes. Unlike the rest of NVCF's API, their fields are in snake_case."""

import json
from datetime import datetime
from typing import Annotated, Literal, Self
from uuid import UUID

from pydantic import AfterValidator, AwareDatetime, BaseModel, Field, field_validator

from fnplane_apikeys.keys import model
from fnplane_apikeys.keys.model import Authorizations, KeyStatus
from fnplane_apikeys.keys.store import ApiKey, KeyOwner


def _check_service_id(id: str) -> str:
    if id not in model.SERVICES:
        raise ValueError("is not a service id; GET /v1/services lists them")
    return id


def _check_size(authorizations: Authorizations) -> Authorizations:
    text = json.dumps(authorizations, separators=(",", ":"), ensure_ascii=False, allow_nan=False)
    if len(text) > model.MAX_AUTHORIZATIONS_CHARS:
        raise ValueError(f"must be at most {model.MAX_AUTHORIZATIONS_CHARS} characters of JSON")
    return authorizations


ServiceId = Annotated[str, AfterValidator(_check_service_id)]


class AuthorizationsUpdate(BaseModel):
    """A request to replace an API key's permissions, which the API calls its authorizations."""

    authorizations: Annotated[Authorizations, AfterValidator(_check_size)]
    """What the key may do: an object whose `policies` each name a service, scopes and resources.

    At most 2,048 characters of JSON.
    """


class NewKey(AuthorizationsUpdate):
    """A request to create an API key."""

    description: str = Field(pattern=r"^[A-Za-z0-9\s_-]+$", max_length=64)
    """A label for the key: up to 64 letters, digits, spaces, hyphens and underscores."""
    expires_at: AwareDatetime
    """When the key expires, at most 365 days from now."""
    audience_service_ids: Annotated[list[ServiceId], Field(min_length=1, max_length=len(model.SERVICES))] | None = None
    """The ids of the services that accept the key. The default is the one that the `Key-Issuer-Id` header names."""


class StatusUpdate(BaseModel):
    """A request to suspend or reactivate an API key or its owner."""

    status: KeyStatus
    """The new status: `ACTIVE` or `SUSPENDED`."""

    @field_validator("status")
    @classmethod
    def _check_settable(cls, status: KeyStatus) -> KeyStatus:
        if status is KeyStatus.EXPIRED:
            raise ValueError("must be ACTIVE or SUSPENDED")
        return status


class KeyLookupRequest(BaseModel):
    """A request to find an API key by its value."""

    key: str
    """The full value of the API key."""


class IntrospectionRequest(KeyLookupRequest):
    """A request to check an API key for one service."""

    audience_service_id: ServiceId
    """The id of the service that the key is being used with."""


class OwnerFields(BaseModel):
    owner_type: Literal["USER"] = "USER"
    """The kind of owner, which is always `USER`."""
    owner_id: str
    """The id of the user who owns the API key or keys."""


class IntrospectionResponse(OwnerFields):
    """The owner and the permissions of a valid API key."""

    key_id: UUID
    """The id of the key."""
    issuer_service_id: str
    """The id of the service that issued the key."""
    authorizations: Authorizations
    """The key's permissions, exactly as they were sent when the key was created or last changed."""


class KeyView(OwnerFields):
    """An API key."""

    id: UUID
    """The id of the key."""
    value: str | None
    """The API key itself. Only the response that creates the key shows it in full. Later responses mask it."""
    status: KeyStatus
    """Whether the API key itself is active, suspended or expired.

    Suspending the user who owns the key stops the key from working, but does not change this field.
    """
    issuer_service_id: str
    """The id of the service that issued the key."""
    audience_service_ids: list[str]
    """The ids of the services that accept the key."""
    description: str
    """The key's label."""
    created_at: datetime
    """When the key was created."""
    expires_at: datetime
    """When the key expires."""
    authorizations: Authorizations | None
    """The key's permissions. They are omitted when keys are listed, and when an admin looks up a key by its value."""

    @classmethod
    def of(cls, key: ApiKey, now: datetime) -> Self:
        return cls(
            id=key.id,
            value=key.masked,
            status=key.status(now),
            owner_id=key.owner_id,
            issuer_service_id=key.issuer,
            audience_service_ids=key.audiences,
            description=key.description,
            created_at=key.created_at,
            expires_at=key.expires_at,
            authorizations=key.authorizations,
        )


class KeyList(BaseModel):
    """A list of API keys."""

    keys: list[KeyView]
    """The owner's keys."""

    @classmethod
    def of(cls, keys: list[ApiKey], now: datetime) -> Self:
        return cls(keys=[KeyView.of(key, now).model_copy(update={"authorizations": None}) for key in keys])


class OwnerView(OwnerFields):
    """An owner of API keys."""

    status: KeyStatus
    """Whether the owner is active or suspended."""
    status_updated_at: datetime
    """When an admin last set the owner's status.

    If no admin ever has, this is when the owner's oldest key was created.
    """

    @classmethod
    def of(cls, owner: KeyOwner) -> Self:
        status = KeyStatus.SUSPENDED if owner.suspended else KeyStatus.ACTIVE
        return cls(owner_id=owner.owner_id, status=status, status_updated_at=owner.status_updated_at)


class ServiceView(BaseModel):
    """A service that an API key can be issued for."""

    service_id: str
    """The id of the service."""
    service_name: str
    """The name of a service for which API keys can be issued."""
    audience_service_ids: list[str] = list(model.SERVICES)
    """The ids of the services that can accept an API key that was issued for this service."""
    max_api_keys_per_user: int = model.MAX_KEYS_PER_OWNER
    """The maximum number of API keys from this issuing service that one user can have at a time.

    Suspended keys count, and so do keys that expired in the last 2 days.
    """
    max_api_key_ttl_days: int = model.MAX_LIFETIME.days
    """The maximum lifetime of a key, in days."""
    max_authz_size_chars: int = model.MAX_AUTHORIZATIONS_CHARS
    """The maximum size of a key's permissions (`authorizations`), in characters of JSON."""
    min_authz_update_interval_seconds: int = 0
    """The minimum time between changes to a key's permissions (`authorizations`), in seconds."""


class ServiceList(BaseModel):
    """The services that an API key can be issued for."""

    services: list[ServiceView]
    """The services that a key can be issued for."""
