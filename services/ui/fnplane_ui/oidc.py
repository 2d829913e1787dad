"""Signs users in through OpenID Connect's authorization code flow, with PKCE.

The console does not verify the provider's tokens. It passes them to the API, which accepts or rejects them.
"""

import hashlib
import json
from base64 import urlsafe_b64encode
from contextlib import suppress
from typing import TypeVar
from urllib.parse import quote

import httpx2 as httpx
from joserfc import jws
from joserfc.errors import JoseError
from pydantic import BaseModel, Field, ValidationError

from fnplane_contracts.errors import Misconfigured, NotFound, Unauthenticated, Unavailable
from fnplane_contracts.hosts import is_exposed
from fnplane_ui.cookies import OidcLoginState
from fnplane_ui.settings import Settings

M = TypeVar("M", bound=BaseModel)

_TOKEN_PATTERN = r"^[!-~]+$"


class _ProviderMetadata(BaseModel):
    issuer: str
    authorization_endpoint: str = Field(pattern=r"^https?://\S+$")
    token_endpoint: str = Field(pattern=r"^https?://\S+$")
    token_endpoint_auth_methods_supported: list[str] = ["client_secret_basic"]


class _ErrorResponse(BaseModel):
    error: str
    error_description: str | None = None


class OidcTokens(BaseModel):
    """The tokens that the identity provider granted."""

    access_token: str = Field(repr=False, pattern=_TOKEN_PATTERN)
    id_token: str | None = Field(None, repr=False, pattern=_TOKEN_PATTERN)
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


class OidcProvider:
    """A client of the configured OpenID Connect provider."""

    def __init__(self, settings: Settings, http: httpx.AsyncClient) -> None:
        self._settings = settings
        self._http = http

    async def authorization_url(self, login_state: OidcLoginState, redirect_uri: str) -> str:
        """Return the provider's URL to which the browser is sent to sign in."""
        challenge = urlsafe_b64encode(hashlib.sha256(login_state.verifier.encode()).digest()).decode().rstrip("=")
        query = {
            "response_type": "code",
            "client_id": self._settings.oidc_client_id,
            "scope": self._settings.oidc_scopes,
            "redirect_uri": redirect_uri,
            "state": login_state.state,
            "code_challenge": challenge,
            "code_challenge_method": "S256",
        }
        return str(httpx.URL((await self._discover()).authorization_endpoint).copy_merge_params(query))

    async def exchange_code(self, code: str, login_state: OidcLoginState, redirect_uri: str) -> OidcTokens:
        form = {"code": code, "code_verifier": login_state.verifier, "redirect_uri": redirect_uri}
        return await self._request_tokens({"grant_type": "authorization_code", **form})

    async def refresh(self, refresh_token: str) -> OidcTokens:
        """Exchange a refresh token for new tokens. The old refresh token is kept if the provider sends no new one."""
        tokens = await self._request_tokens({"grant_type": "refresh_token", "refresh_token": refresh_token})
        return tokens.model_copy(update={"refresh_token": tokens.refresh_token or refresh_token})

    async def _request_tokens(self, form: dict[str, str]) -> OidcTokens:
        metadata = await self._discover()
        client_id, secret, basic_auth = self._settings.oidc_client_id or "", self._settings.oidc_client_secret, None
        if secret and "client_secret_basic" in metadata.token_endpoint_auth_methods_supported:
            basic_auth = (quote(client_id, safe=""), quote(secret.get_secret_value(), safe=""))
        else:
            form |= {"client_id": client_id} | ({"client_secret": secret.get_secret_value()} if secret else {})
        return await self._request(OidcTokens, "POST", metadata.token_endpoint, form, basic_auth)

    async def _discover(self) -> _ProviderMetadata:
        if (issuer := self._settings.oidc_issuer) is None:
            raise NotFound("Single sign-on is not set up (FNPLANE_OIDC_ISSUER).")
        metadata = await self._request(
            _ProviderMetadata, "GET", f"{issuer.rstrip('/')}/.well-known/openid-configuration"
        )
        if metadata.issuer != issuer or (is_exposed(metadata.token_endpoint) and not self._settings.allow_plaintext):
            raise Misconfigured("FNPLANE_OIDC_ISSUER: its OpenID configuration names another issuer, or plain text.")
        return metadata

    async def _request(
        self,
        response_model: type[M],
        method: str,
        url: str,
        form: dict[str, str] | None = None,
        basic_auth: tuple[str, str] | None = None,
    ) -> M:
        try:
            response = await self._http.request(method, url, data=form, auth=basic_auth)
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise Unavailable(f"The identity provider does not answer: {str(error) or 'timed out'}.") from error
        try:
            if response.is_client_error:
                error_response = _ErrorResponse.model_validate_json(response.content)
                raise Unauthenticated(
                    f"The identity provider refused: {error_response.error_description or error_response.error}"
                )
            return response_model.model_validate_json(response.content)
        except ValidationError:  # Not chained, because the validation error's text would reveal the tokens.
            raise Unavailable(f"{url} did not answer as OpenID does (status {response.status_code}).") from None
