"""The client of `apikeys`."""

import asyncio
import time
from datetime import datetime

from joserfc.jwk import KeySet
from pydantic import BaseModel, Field, SecretStr

from fnplane_core.clients.base import Client
from fnplane_core.errors import Unavailable
from fnplane_core.identity import Principal, Resource
from fnplane_core.identity.scopes import KEY_SCOPES
from fnplane_core.identity.tokens import parse_key_set
from fnplane_core.wire import Document, Wire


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


class ApiKeysClient(Client):
    service = "apikeys"

    async def signing_keys(self) -> KeySet:
        return parse_key_set((await self._send("GET", "/.well-known/jwks.json")).content)

    async def service_token(self, client_id: str, secret: str) -> AccessToken:
        grant = {"grant_type": "client_credentials"}
        return await self._ask(AccessToken, "POST", "/v1/oauth/token", data=grant, auth=(client_id, secret))

    async def admin_token(self) -> str:
        """The credential is the bootstrap secret."""
        return (await self._ask(AdminToken, "POST", "/v1/admin/keys")).value

    async def key_holder(self, key: str) -> Principal | None:
        path = "/v1/namespaces/nvcf/evaluations/apikey.allow"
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


class ServiceToken:
    """A service's credential: got by the client-credentials grant, and renewed at half-life."""

    def __init__(self, apikeys: ApiKeysClient, client_id: str, secret: SecretStr) -> None:
        self._apikeys = apikeys
        self._client_id = client_id
        self._secret = secret
        self._token = ""
        self._renew_at = self._expires_at = 0.0
        self._renewing = asyncio.Lock()

    async def __call__(self) -> str:
        usable = time.time() < self._expires_at
        if time.time() >= self._renew_at and not (usable and self._renewing.locked()):
            try:
                await self._renew()
            except Unavailable:
                if not usable:
                    raise
                self._renew_at = min(time.time() + 30, self._expires_at)
        return self._token

    async def _renew(self) -> None:
        async with self._renewing:
            now = time.time()
            if now >= self._renew_at:
                granted = await self._apikeys.service_token(self._client_id, self._secret.get_secret_value())
                self._token = granted.access_token
                self._renew_at, self._expires_at = now + granted.expires_in / 2, now + granted.expires_in - 5
