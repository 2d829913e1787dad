"""Signs users in through OpenID Connect's authorization code flow, with PKCE.

The console does not verify the provider's tokens. It passes them to the API, which accepts or rejects them.
"""

import hashlib
import json
from base64 import urlsafe_b64encode
from contextlib import suppress
from typing import TypeVar
from urllib.parse import quote

import httpx
from joserfc import jws
from joserfc.errors import JoseError
from pydantic import BaseModel, Field, ValidationError

from fnplane_core.errors import Misconfigured, NotFound, Unauthenticated, Unavailable
from fnplane_core.hosts import is_exposed
from fnplane_ui.cookies import Errand
from fnplane_ui.settings import Settings

M = TypeVar("M", bound=BaseModel)

_TOKEN = r"^[!-~]+$"


class _Discovery(BaseModel):
    issuer: str
    authorization_endpoint: str = Field(pattern=r"^https?://\S+$")
    token_endpoint: str = Field(pattern=r"^https?://\S+$")
    token_endpoint_auth_methods_supported: list[str] = ["client_secret_basic"]


class _Error(BaseModel):
    error: str
    error_description: str | None = None


class Grant(BaseModel):
    """The tokens that the identity provider granted."""

    access_token: str = Field(repr=False, pattern=_TOKEN)
    id_token: str | None = Field(None, repr=False, pattern=_TOKEN)
    refresh_token: str | None = Field(None, repr=False)

    @property
    def name(self) -> str | None:
        """The user's display name from the ID token, as the subject is often a number.

        It is unverified, and only for display.
        """
        with suppress(JoseError, ValueError, AttributeError):
            claims = json.loads(jws.extract_compact((self.id_token or "").encode()).payload)
            if name := claims.get("name") or claims.get("preferred_username") or claims.get("email"):
                return str(name)[:128]
        return None


class Provider:
    """A client of the configured OpenID Connect provider."""

    def __init__(self, settings: Settings, http: httpx.AsyncClient) -> None:
        self._settings = settings
        self._http = http

    async def link(self, errand: Errand, redirect_uri: str) -> str:
        """Return the provider's URL to which the browser is sent to sign in."""
        challenge = urlsafe_b64encode(hashlib.sha256(errand.verifier.encode()).digest()).decode().rstrip("=")
        query = {
            "response_type": "code",
            "client_id": self._settings.oidc_client_id,
            "scope": self._settings.oidc_scopes,
            "redirect_uri": redirect_uri,
            "state": errand.state,
            "code_challenge": challenge,
            "code_challenge_method": "S256",
        }
        return str(httpx.URL((await self._discover()).authorization_endpoint).copy_merge_params(query))

    async def redeem(self, code: str, errand: Errand, redirect_uri: str) -> Grant:
        form = {"code": code, "code_verifier": errand.verifier, "redirect_uri": redirect_uri}
        return await self._grant({"grant_type": "authorization_code", **form})

    async def refresh(self, refresh_token: str) -> Grant:
        """Exchange a refresh token for new tokens. The old refresh token is kept if the provider sends no new one."""
        grant = await self._grant({"grant_type": "refresh_token", "refresh_token": refresh_token})
        return grant.model_copy(update={"refresh_token": grant.refresh_token or refresh_token})

    async def _grant(self, form: dict[str, str]) -> Grant:
        found = await self._discover()
        client_id, secret, login = self._settings.oidc_client_id or "", self._settings.oidc_client_secret, None
        if secret and "client_secret_basic" in found.token_endpoint_auth_methods_supported:
            login = (quote(client_id, safe=""), quote(secret.get_secret_value(), safe=""))
        else:
            form |= {"client_id": client_id} | ({"client_secret": secret.get_secret_value()} if secret else {})
        return await self._ask(Grant, "POST", found.token_endpoint, form, login)

    async def _discover(self) -> _Discovery:
        if (issuer := self._settings.oidc_issuer) is None:
            raise NotFound("Single sign-on is not set up (FNPLANE_OIDC_ISSUER).")
        found = await self._ask(_Discovery, "GET", f"{issuer.rstrip('/')}/.well-known/openid-configuration")
        if found.issuer != issuer or (is_exposed(found.token_endpoint) and not self._settings.allow_plaintext):
            raise Misconfigured("FNPLANE_OIDC_ISSUER: its OpenID configuration names another issuer, or plain text.")
        return found

    async def _ask(
        self,
        reply: type[M],
        method: str,
        url: str,
        form: dict[str, str] | None = None,
        login: tuple[str, str] | None = None,
    ) -> M:
        try:
            response = await self._http.request(method, url, data=form, auth=login)
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise Unavailable(f"The identity provider does not answer: {str(error) or 'timed out'}.") from error
        try:
            if response.is_client_error:
                refusal = _Error.model_validate_json(response.content)
                raise Unauthenticated(f"The identity provider refused: {refusal.error_description or refusal.error}")
            return reply.model_validate_json(response.content)
        except ValidationError:  # Not chained, because the validation error's text would reveal the tokens.
            raise Unavailable(f"{url} did not answer as OpenID does (status {response.status_code}).") from None
