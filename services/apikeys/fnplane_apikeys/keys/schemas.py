"""The wire shapes of the key routes, which unlike the rest of NVCF's API are in snake_case."""

import json
from datetime import datetime
from typing import Annotated, Literal, Self
from uuid import UUID

from pydantic import AfterValidator, AwareDatetime, BaseModel, Field, field_validator

from fnplane_apikeys.keys import model
from fnplane_apikeys.keys.model import Authorizations, Status
from fnplane_apikeys.keys.store import ApiKey, KeyOwner


def _known_service(id: str) -> str:
    if id not in model.SERVICES:
        raise ValueError("is not a service id; GET /v1/services lists them")
    return id


def _within_size(authorizations: Authorizations) -> Authorizations:
    text = json.dumps(authorizations, separators=(",", ":"), ensure_ascii=False, allow_nan=False)
    if len(text) > model.MAX_AUTHORIZATIONS_CHARS:
        raise ValueError(f"must be at most {model.MAX_AUTHORIZATIONS_CHARS} characters of JSON")
    return authorizations


ServiceId = Annotated[str, AfterValidator(_known_service)]


class NewAuthorizations(BaseModel):
    authorizations: Annotated[Authorizations, AfterValidator(_within_size)]


class NewKey(NewAuthorizations):
    description: str = Field(pattern=r"^[A-Za-z0-9\s_-]+$", max_length=64)
    expires_at: AwareDatetime
    audience_service_ids: Annotated[list[ServiceId], Field(min_length=1, max_length=len(model.SERVICES))] | None = None


class NewStatus(BaseModel):
    status: Status

    @field_validator("status")
    @classmethod
    def _settable(cls, status: Status) -> Status:
        if status is Status.EXPIRED:
            raise ValueError("must be ACTIVE or SUSPENDED")
        return status


class Lookup(BaseModel):
    key: str


class Introspect(Lookup):
    audience_service_id: ServiceId


class Owned(BaseModel):
    owner_type: Literal["USER"] = "USER"
    owner_id: str


class Introspection(Owned):
    key_id: UUID
    issuer_service_id: str
    authorizations: Authorizations


class KeyView(Owned):
    id: UUID
    value: str | None
    status: Status
    issuer_service_id: str
    audience_service_ids: list[str]
    description: str
    created_at: datetime
    expires_at: datetime
    authorizations: Authorizations | None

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
    keys: list[KeyView]

    @classmethod
    def of(cls, keys: list[ApiKey], now: datetime) -> Self:
        return cls(keys=[KeyView.of(key, now).model_copy(update={"authorizations": None}) for key in keys])


class OwnerView(Owned):
    status: Status
    status_updated_at: datetime

    @classmethod
    def of(cls, owner: KeyOwner) -> Self:
        status = Status.SUSPENDED if owner.suspended else Status.ACTIVE
        return cls(owner_id=owner.owner_id, status=status, status_updated_at=owner.status_updated_at)


class ServiceView(BaseModel):
    service_id: str
    service_name: str
    audience_service_ids: list[str] = list(model.SERVICES)
    max_api_keys_per_user: int = model.MAX_KEYS_PER_OWNER
    max_api_key_ttl_days: int = model.MAX_LIFETIME.days
    max_authz_size_chars: int = model.MAX_AUTHORIZATIONS_CHARS
    min_authz_update_interval_seconds: int = 0


class ServiceList(BaseModel):
    services: list[ServiceView]
