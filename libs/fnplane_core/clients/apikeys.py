"""The client of `apikeys`."""

from datetime import datetime
from typing import Any

from joserfc.jwk import KeySet
from pydantic import BaseModel, Field, SecretStr

from fnplane_core.clients.base import Client
from fnplane_core.clients.credentials import Grant
from fnplane_core.identity import Principal, Resource
from fnplane_core.identity.scopes import KEY_SCOPES
from fnplane_core.identity.tokens import parse_key_set
from fnplane_core.wire import Document, Wire

ASSERTION_SECONDS = 3 * 3600


class Policy(Document):
    aud: str
    resources: list[Resource] = Field(default_factory=list)
    scopes: list[str] = Field(default_factory=list)


class Question(Wire):
    api_key: str


class Evaluate(Wire):
    input: Question


class Verdict(Wire):
    allowed: bool
    nca_id: str | None = None
    owner_id: str | None = None
    policy: Policy | None = None
    expires_at: datetime | None = None


class Evaluation(BaseModel):
    namespace: str
    rule_name: str
    result: Verdict


class AccessToken(BaseModel):
    access_token: str
    token_type: str = "Bearer"
    expires_in: int


class AdminToken(BaseModel):
    id: str
    value: str
    status: str
    description: str
    created_at: datetime
    expires_at: datetime


class Notarize(BaseModel):
    audience_service_ids: list[str] = Field(min_length=1)
    data: dict[str, Any] = Field(min_length=1)
    seconds: int = Field(ASSERTION_SECONDS, gt=0, le=ASSERTION_SECONDS)


class Notarized(BaseModel):
    assertion: str


class ApiKeysClient(Client):
    service = "apikeys"

    async def signing_keys(self) -> KeySet:
        return parse_key_set((await self._send("GET", "/.well-known/jwks.json")).content)

    async def service_token(self, client_id: str, secret: SecretStr) -> Grant:
        form, login = {"grant_type": "client_credentials"}, (client_id, secret.get_secret_value())
        granted = await self._ask(AccessToken, "POST", "/v1/oauth/token", data=form, auth=login)
        return Grant(token=granted.access_token, seconds=granted.expires_in)

    async def admin_token(self) -> str:
        """The credential is the bootstrap secret."""
        return (await self._ask(AdminToken, "POST", "/v1/admin/keys")).value

    async def key_holder(self, key: str, namespace: str) -> Principal | None:
        path = f"/v1/namespaces/{namespace}/evaluations/apikey.allow"
        found = (await self._ask(Evaluation, "POST", path, Evaluate(input=Question(api_key=key)))).result
        if not (found.allowed and found.owner_id and found.nca_id and found.policy and found.expires_at):
            return None
        return Principal(
            subject=found.owner_id,
            account=found.nca_id,
            scopes=KEY_SCOPES.intersection(found.policy.scopes),
            expires_at=found.expires_at.timestamp(),
            resources=frozenset((resource.type, resource.id.lower()) for resource in found.policy.resources),
        )

    async def notarize(self, audience: str, data: Wire, seconds: int = ASSERTION_SECONDS) -> Grant:
        body = Notarize(audience_service_ids=[audience], data=data.model_dump(mode="json"), seconds=seconds)
        return Grant(token=(await self._ask(Notarized, "POST", "/sign", body)).assertion, seconds=seconds)
