"""Signing tokens for admins and services."""

import json
from collections.abc import Iterable, Mapping
from datetime import timedelta
from typing import Any
from uuid import uuid4

from joserfc.jwk import ECKey, KeySet
from pydantic import SecretStr

from fnplane_apikeys.admission import ADMIN, same_secret
from fnplane_core.clients.apikeys import AccessToken, AdminToken
from fnplane_core.clock import utc_now
from fnplane_core.identity import tokens
from fnplane_core.identity.scopes import SERVICE_SCOPES
from fnplane_core.vault import Vault, read_or_create

ADMIN_TOKEN_SECONDS = 12 * 3600
SERVICE_TOKEN_SECONDS = 2 * 3600


class Tokens:
    def __init__(self, vault: Vault, client_secrets: Mapping[str, SecretStr]) -> None:
        self._vault = vault
        self._client_secrets = client_secrets

    async def public_keys(self) -> KeySet:
        return KeySet([ECKey.import_key((await self._key()).as_dict(private=False))])

    async def for_admin(self) -> AdminToken:
        id, now = str(uuid4()), utc_now().replace(microsecond=0)
        return AdminToken(
            id=id,
            value=await self._sign(ADMIN.subject, ADMIN.scopes, ADMIN_TOKEN_SECONDS, jti=id, nca_id=ADMIN.account),
            status="ACTIVE",
            description="Admin token",
            created_at=now,
            expires_at=now + timedelta(seconds=ADMIN_TOKEN_SECONDS),
        )

    def knows_client(self, client_id: str, secret: str) -> bool:
        return same_secret(secret, self._client_secrets.get(client_id))

    async def for_service(self, client_id: str) -> AccessToken:
        token = await self._sign(client_id, SERVICE_SCOPES[client_id], SERVICE_TOKEN_SECONDS)
        return AccessToken(access_token=token, expires_in=SERVICE_TOKEN_SECONDS)

    async def _sign(self, client: str, scopes: Iterable[str], lifetime: int, **more: Any) -> str:
        claims = {"iss": tokens.ISSUER, "sub": client, "azp": client, "aud": [client, tokens.AUDIENCE]}
        return tokens.sign(await self._key(), claims | {"scopes": sorted(scopes), **more}, lifetime=lifetime)

    async def _key(self) -> ECKey:
        entry = await read_or_create(
            self._vault, "apikeys/signing-keys", lambda: json.dumps(tokens.new_signing_key().as_dict(private=True))
        )
        return ECKey.import_key(json.loads(entry.value))
