"""The client of `apikeys`."""

from datetime import datetime, timedelta
from typing import Any

from joserfc.jwk import KeySet
from pydantic import BaseModel, Field, SecretStr

from fnplane_core.clients.base import Client, unavailable_if_too_old
from fnplane_core.clients.credentials import Grant
from fnplane_core.identity import AccountId, Principal, Resource
from fnplane_core.identity.scopes import KEY_SCOPES
from fnplane_core.identity.tokens import parse_key_set
from fnplane_core.wire import Document, Integer, Wire

ASSERTION_SECONDS = 3 * 3600
SESSION_PATH = "/v1/oauth/session"
SESSION_LIFETIME = timedelta(hours=12)


class Policy(Document):
    aud: str
    resources: list[Resource] = Field(default_factory=list)
    scopes: list[str] = Field(default_factory=list)


class Question(Wire):
    api_key: str


class Evaluate(Wire):
    input: Question


class KeyReference(Wire):
    """Names a key without giving it away."""

    account: AccountId
    owner_id: str = Field(min_length=1, max_length=256)
    reference: str


class AccountState(Wire):
    serial: Integer
    """Rises with each change, so that a late message is ignored."""
    generation: Integer
    deleted: bool


class Verdict(Wire):
    allowed: bool
    nca_id: str | None = None
    generation: int | None = None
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


class NewSession(BaseModel):
    id: str
    """Whoever has it can check, renew and end the session. It opens nothing else."""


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
        return _holder((await self._ask(Evaluation, "POST", path, Evaluate(input=Question(api_key=key)))).result)

    async def key_holder_by_reference(
        self, account: str, owner_id: str, reference: str, namespace: str
    ) -> Principal | None:
        named = KeyReference(account=account, owner_id=owner_id, reference=reference)
        with unavailable_if_too_old("The apikeys service is too old to check a key by its reference."):
            return _holder(await self._ask(Verdict, "POST", f"/internal/v1/namespaces/{namespace}/evaluations", named))

    async def set_account_state(self, account: str, state: AccountState) -> None:
        """Revoke the keys of a deleted account, or let the account that has taken its id make keys."""
        with unavailable_if_too_old("The apikeys service is too old to revoke an account's keys."):
            await self._send("PUT", f"/internal/v1/accounts/{account}", state)

    async def notarize(self, audience: str, data: Wire, seconds: int = ASSERTION_SECONDS) -> Grant:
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
