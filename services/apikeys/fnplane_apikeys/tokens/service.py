"""Signs admin tokens, service tokens and assertions, with keys that are kept in the vault."""

from collections.abc import Iterable, Mapping
from datetime import timedelta
from typing import Any
from uuid import uuid4

from joserfc.jwk import ECKey, KeySet
from pydantic import SecretStr

from fnplane_apikeys.admin_access import ADMIN, secret_matches
from fnplane_contracts.apikeys import AccessToken, AdminToken, NotarizeRequest
from fnplane_contracts.assertions import TokenGrant
from fnplane_contracts.scopes import Scope
from fnplane_contracts.services import SERVICE_SCOPES
from fnplane_core.clock import utc_now
from fnplane_core.identity import tokens
from fnplane_core.vault import Vault
from fnplane_core.vault.keyring import Keyring, KeyringKey

ADMIN_TOKEN_SECONDS = 12 * 3600
SERVICE_TOKEN_SECONDS = 2 * 3600
_MAX_TOKEN_LIFETIME = timedelta(seconds=ADMIN_TOKEN_SECONDS)


class TokenSigner:
    """Signs tokens and assertions, checks services' client secrets, and rotates the signing keys."""

    def __init__(self, vault: Vault, client_secrets: Mapping[str, SecretStr], lead: timedelta) -> None:
        self._keyring = Keyring(
            vault, "apikeys/signing-keys", lambda: dict(tokens.new_signing_key().as_dict(private=True)), utc_now
        )
        self._client_secrets = client_secrets
        self._lead = lead

    async def public_keys(self) -> KeySet:
        """Return the public keys with which other services should verify tokens.

        A key is listed before it starts to sign. It stays listed until the last token that it signed has expired.
        """
        keys = await self._keyring.keys()
        while len(keys) > 1 and keys[1].active_from < utc_now() - _MAX_TOKEN_LIFETIME:
            del keys[0]
        return KeySet([ECKey.import_key(ECKey.import_key(key.jwk).as_dict(private=False)) for key in keys])

    async def rotate(self, if_older_than: timedelta | None = None) -> KeyringKey:
        """Add a signing key, and return the newest key.

        If `if_older_than` is given, a key is added only if the newest existing key is older than that.
        """
        return await self._keyring.rotate(
            if_older_than=if_older_than, lead=self._lead, keep_replaced=_MAX_TOKEN_LIFETIME
        )

    async def issue_admin_token(self) -> AdminToken:
        id, now = str(uuid4()), utc_now().replace(microsecond=0)
        return AdminToken(
            id=id,
            value=await self._sign_access_token(
                ADMIN.subject, ADMIN.scopes, ADMIN_TOKEN_SECONDS, jti=id, nca_id=ADMIN.account
            ),
            status="ACTIVE",
            description="Admin token",
            created_at=now,
            expires_at=now + _MAX_TOKEN_LIFETIME,
        )

    def is_valid_client(self, client_id: str, secret: str) -> bool:
        return secret_matches(secret, self._client_secrets.get(client_id))

    async def issue_service_token(self, client_id: str) -> AccessToken:
        token = await self._sign_access_token(client_id, SERVICE_SCOPES[client_id], SERVICE_TOKEN_SECONDS)
        return AccessToken(access_token=token, expires_in=SERVICE_TOKEN_SECONDS)

    async def issue_own_token(self) -> TokenGrant:
        """Return a token for the `apikeys` service's own calls to `api`.

        `apikeys` makes those calls to find the account of a user who has an external identity provider's token. Other
        services exchange a client secret for their token, but `apikeys` can sign its own.
        """
        token = await self._sign_access_token("apikeys", [Scope.READ_ACCOUNTS], SERVICE_TOKEN_SECONDS)
        return TokenGrant(token=token, seconds=SERVICE_TOKEN_SECONDS)

    async def notarize(self, subject: str, request: NotarizeRequest) -> str:
        """Issue an assertion: a signed token that carries `request.data`. `subject` is who asked for the token."""
        claims = {
            "iss": tokens.ASSERTION_ISSUER,
            "sub": subject,
            "aud": request.audience_service_ids,
            "assertion": request.data,
        }
        return await self._sign(claims, request.seconds)

    async def _sign_access_token(self, client: str, scopes: Iterable[str], lifetime: int, **extra_claims: Any) -> str:
        claims = {"iss": tokens.ISSUER, "sub": client, "azp": client, "aud": [client, tokens.AUDIENCE]}
        return await self._sign(claims | {"scopes": sorted(scopes), **extra_claims}, lifetime)

    async def _sign(self, claims: Mapping[str, Any], lifetime: int) -> str:
        return tokens.sign(ECKey.import_key((await self._keyring.current()).jwk), claims, lifetime=lifetime)
