"""Signs users in through OpenID Connect's authorization code flow, with PKCE and a nonce.

The console does not verify the provider's tokens. It passes them to the API, which accepts or rejects them.
"""

import json
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import TYPE_CHECKING, Any

import httpx2 as httpx
from joserfc import jws
from joserfc.errors import JoseError
from pydantic import BaseModel, Field

from fnplane_contracts.errors import Misconfigured, NotFound, Unauthenticated, Unavailable
from fnplane_contracts.oidc import (
    MalformedConfiguration,
    ProviderConfiguration,
    UntrustedConfiguration,
    configuration_url,
    normalize_token_response,
)
from fnplane_ui.cookies import OidcLoginState
from fnplane_ui.settings import Settings

if TYPE_CHECKING:
    from authlib.integrations.httpx_client import AsyncOAuth2Client

_TOKEN_PATTERN = r"^[!-~]+$"


class OidcTokens(BaseModel):
    """The tokens that the identity provider granted."""

    access_token: str = Field(repr=False, pattern=_TOKEN_PATTERN)
    id_token: str | None = Field(None, repr=False, pattern=_TOKEN_PATTERN)
    refresh_token: str | None = Field(None, repr=False)

    @property
    def claims(self) -> dict[str, Any]:
        """The ID token's claims, which are unverified. They are empty if there is no readable ID token."""
        with suppress(JoseError, ValueError):
            claims = json.loads(jws.extract_compact((self.id_token or "").encode()).payload)
            if isinstance(claims, dict):
                return claims
        return {}

    @property
    def name(self) -> str | None:
        """The user's name from the ID token, for display only.

        The `sub` claim is never used as the name, because it is often just a number.
        """
        claims = self.claims
        name = claims.get("name") or claims.get("preferred_username") or claims.get("email")
        return str(name)[:128] if name else None


class _BorrowedTransport(httpx.AsyncBaseTransport):
    """An httpx transport that sends requests through an existing client, to reuse its connections and TLS trust."""

    def __init__(self, http: httpx.AsyncClient) -> None:
        self._http = http

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        return await self._http.send(request, stream=True)


class OidcProvider:
    """A client of the configured OpenID Connect provider."""

    def __init__(self, settings: Settings, http: httpx.AsyncClient) -> None:
        self._settings = settings
        self._http = http

    async def authorization_url(self, login_state: OidcLoginState, redirect_uri: str) -> str:
        """Return the provider's URL to which the browser is sent to sign in."""
        async with self._oauth_client() as oauth:
            url, _ = oauth.create_authorization_url(
                oauth.metadata["authorization_endpoint"],
                state=login_state.state,
                code_verifier=login_state.verifier,
                nonce=login_state.nonce,
                redirect_uri=redirect_uri,
                scope=self._settings.oidc_scopes,
            )
        return url

    async def exchange_code(self, code: str, login_state: OidcLoginState, redirect_uri: str) -> OidcTokens:
        """Exchange an authorization code for tokens.

        If there is a readable ID token, check that it holds this sign-in's nonce.
        """
        async with self._oauth_client() as oauth:
            granted = await oauth.fetch_token(
                grant_type="authorization_code",
                code=code,
                code_verifier=login_state.verifier,
                redirect_uri=redirect_uri,
            )
            tokens = OidcTokens.model_validate(granted)
        if login_state.nonce and (claims := tokens.claims) and claims.get("nonce") != login_state.nonce:
            raise Unauthenticated("The identity provider's ID token lacks the nonce of this sign-in. Try again.")
        return tokens

    async def refresh(self, refresh_token: str) -> OidcTokens:
        """Exchange a refresh token for new tokens. The old refresh token is kept if the provider sends no new one."""
        async with self._oauth_client() as oauth:
            tokens = OidcTokens.model_validate(await oauth.refresh_token(refresh_token=refresh_token))
        return tokens.model_copy(update={"refresh_token": tokens.refresh_token or refresh_token})

    @asynccontextmanager
    async def _oauth_client(self) -> AsyncIterator["AsyncOAuth2Client"]:
        """Discover the identity provider's endpoints, and yield an OAuth client for them.

        The client's errors are converted to fnplane's own, such as `Unavailable` or `Unauthenticated`. Each use gets a
        new client, because Authlib's client remembers the last token that it was granted.
        """
        # Imported late, so that a control plane without single sign-on does not load Authlib as it starts.
        from authlib.integrations.httpx_client import AsyncOAuth2Client, OAuthError

        settings = self._settings
        if (issuer := settings.oidc_issuer) is None:
            raise NotFound("Single sign-on is not set up (FNPLANE_OIDC_ISSUER).")
        with _translating_errors(url := configuration_url(issuer)):
            configuration = ProviderConfiguration.parse((await self._http.get(url)).raise_for_status().content, issuer)
            # Only the browser visits the authorization endpoint, so the plaintext setting does not apply to it.
            authorization_endpoint = configuration.endpoint("authorization_endpoint", allow_plaintext=True)
            token_endpoint = configuration.endpoint("token_endpoint", allow_plaintext=settings.allow_plaintext)
        secret = settings.oidc_client_secret.get_secret_value() if settings.oidc_client_secret else None
        secret_method = "client_secret_basic" if configuration.accepts_basic_auth else "client_secret_post"
        async with AsyncOAuth2Client(
            settings.oidc_client_id,
            secret,
            token_endpoint_auth_method=secret_method if secret else "none",
            code_challenge_method="S256",
            authorization_endpoint=authorization_endpoint,
            token_endpoint=token_endpoint,
            transport=_BorrowedTransport(self._http),
            timeout=self._http.timeout,
            trust_env=False,
        ) as oauth:
            for hook in ("access_token_response", "refresh_token_response"):
                oauth.register_compliance_hook(hook, _check_token_response)
            with _translating_errors(token_endpoint):
                try:
                    yield oauth
                except OAuthError as error:
                    raise Unauthenticated(
                        f"The identity provider refused: {error.description or error.error}"
                    ) from None


def _check_token_response(response: httpx.Response) -> httpx.Response:
    """Normalize a token endpoint's response for Authlib, or raise an error if Authlib would miss its failure.

    Authlib ignores the HTTP status, and detects a failure only by an `error` field in the body.
    """
    if response.is_success:
        return httpx.Response(200, content=normalize_token_response(response.content), request=response.request)
    return response if b'"error"' in response.content else response.raise_for_status()


@contextmanager
def _translating_errors(url: str) -> Iterator[None]:
    """Raise `Unavailable` if the block's request to the identity provider fails or gets an unusable response.

    If the provider's OpenID configuration cannot be trusted, raise `Misconfigured` instead. `url` is the requested URL,
    for use in error messages.
    """
    try:
        yield
    except UntrustedConfiguration as error:
        raise Misconfigured(f"FNPLANE_OIDC_ISSUER: {error}.") from None
    except MalformedConfiguration as error:
        raise Unavailable(f"{url} did not answer as OpenID does: {error}.") from None
    except httpx.HTTPStatusError as error:
        raise Unavailable(f"{url} did not answer as OpenID does (status {error.response.status_code}).") from None
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise Unavailable(f"The identity provider does not answer: {str(error) or 'timed out'}.") from error
    except (ValueError, TypeError):  # Not chained, because a validation error's text would reveal the tokens.
        raise Unavailable(f"{url} did not answer as OpenID does.") from None
