"""Logs in at an OpenID provider with the device flow (RFC 8628), and refreshes the resulting token."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import httpx2 as httpx
import msgspec
from authlib.integrations.httpx_client import OAuth2Client, OAuthError
from msgspec import Struct
from msgspec.structs import replace

from fnplane.client import contexts
from fnplane.client.config import require_tls
from fnplane.client.contexts import Context, TokenRenewal
from fnplane.client.errors import Invalid, Unauthenticated, Unavailable
from fnplane.client.http import http_options, translate_http_errors
from fnplane_contracts.oidc import (
    ConfigurationError,
    ProviderConfiguration,
    UntrustedConfiguration,
    configuration_url,
    normalize_token_response,
)

_DEVICE_GRANT = "urn:ietf:params:oauth:grant-type:device_code"
_DEVICE_ENDPOINTS = ("device_authorization_endpoint", "token_endpoint")
_TIMEOUT_SECONDS = 30
_SLOW_DOWN_SECONDS = 5
_REFRESH_AT_FRACTION = 0.8
"""The fraction of a token's lifetime after which it is refreshed."""


class DeviceAuthorization(Struct):
    """An identity provider's response at the start of an OAuth device login.

    It holds a code, and the URL at which the user confirms that code.
    """

    device_code: str
    user_code: str
    verification_uri: str
    expires_in: float
    verification_uri_complete: str | None = None
    interval: float = 5


class _TokenResponse(Struct):
    access_token: str
    id_token: str | None = None
    refresh_token: str | None = None
    expires_in: float = 300


class _ProviderError(Unauthenticated):
    """An OAuth error response from an identity provider. `code` is its `error` field, such as `slow_down`."""

    def __init__(self, error: OAuthError) -> None:
        super().__init__(f"The provider says: {str(error.description or error.error).rstrip('.')}.")
        self.code = error.error


def log_in(
    context: Context,
    issuer: str,
    request: Mapping[str, str],
    use_id_token: bool,
    show_code: Callable[[DeviceAuthorization], None],
) -> Context:
    """Log in with the OAuth device flow, and return a copy of `context` that holds the new token.

    `request` holds `client_id`, `scope` and any other parameter that the identity provider needs. `show_code` is called
    once, to tell the user which code to confirm in a browser.
    """
    client_id = request["client_id"]
    device_endpoint, token_endpoint = _discover_endpoints(context, issuer)
    with _oauth_client(context, device_endpoint, client_id) as oauth:
        # Authlib has no method for this request, but its response and errors have the form of a token response.
        response = _check_token_response(oauth.request("POST", device_endpoint, data=request, withhold_token=True))
        authorization = msgspec.convert(oauth.parse_response_token(response), DeviceAuthorization, strict=False)
    show_code(authorization)
    renewal = TokenRenewal(token_endpoint, client_id, "", 0, use_id_token)
    deadline, interval = time.monotonic() + authorization.expires_in, authorization.interval
    while time.monotonic() < deadline:
        time.sleep(interval)
        try:
            with _oauth_client(context, token_endpoint, client_id) as oauth:
                granted = oauth.fetch_token(
                    token_endpoint, grant_type=_DEVICE_GRANT, device_code=authorization.device_code
                )
                return _with_tokens(context, renewal, granted)
        except _ProviderError as error:
            if error.code not in ("authorization_pending", "slow_down"):
                raise
            interval += _SLOW_DOWN_SECONDS if error.code == "slow_down" else 0
    raise Unauthenticated("The code expired before it was confirmed. Log in again.")


def refresh_context(name: str, context: Context) -> Context:
    """Refresh and save the token of the saved login `name`. Return a copy of `context` that has the new token.

    If another process has already refreshed the token, use the one that it saved.
    """
    with contexts.edit() as saved:
        latest = saved.require(name)
        if latest.server != context.server:
            raise Unauthenticated(f"The context {name} now points to another control plane.")
        if (renewal := latest.renewal) and renewal.due_at < time.time():
            try:
                with _oauth_client(latest, renewal.endpoint, renewal.client_id) as oauth:
                    granted = oauth.refresh_token(renewal.endpoint, renewal.refresh_token)
                    latest = saved.contexts[name] = _with_tokens(latest, renewal, granted)
            except _ProviderError as error:
                raise Unauthenticated(f"The login has ended. {error} Run `fnplane login` again.") from None
    return replace(context, token=latest.token, renewal=latest.renewal)


def _discover_endpoints(context: Context, issuer: str) -> list[str]:
    """Return the issuer's device authorization endpoint and token endpoint."""
    url = configuration_url(issuer)
    with _oauth_client(context, url) as oauth:
        content = oauth.request("GET", url, withhold_token=True).raise_for_status().content
        try:
            configuration = ProviderConfiguration.parse(content, issuer, ignore_trailing_slash=True)
        except UntrustedConfiguration:
            raise Invalid(f"The OpenID configuration of {issuer} names another issuer.") from None
    if not configuration.has(*_DEVICE_ENDPOINTS):
        raise Invalid(f"{issuer} does not offer the device flow. Log in with a token.")
    try:
        return [configuration.endpoint(name, allow_plaintext=context.allow_plaintext) for name in _DEVICE_ENDPOINTS]
    except ConfigurationError as error:
        advice = " Use https, or --allow-plaintext." if isinstance(error, UntrustedConfiguration) else ""
        raise Invalid(f"{issuer} cannot be used: {error}.{advice}") from None


def _with_tokens(context: Context, renewal: TokenRenewal, granted: Mapping[str, object]) -> Context:
    """Return a copy of a saved login (`context`), updated with the identity provider's new token.

    The copy also holds a refresh token, if there is one.
    """
    tokens = msgspec.convert(granted, _TokenResponse, strict=False)
    if not (token := tokens.id_token if renewal.use_id_token else tokens.access_token):
        raise Unauthenticated("The provider gave no ID token. Its scopes must include openid.")
    due_at = time.time() + tokens.expires_in * _REFRESH_AT_FRACTION
    renewal = replace(renewal, refresh_token=tokens.refresh_token or renewal.refresh_token, due_at=due_at)
    return replace(context, token=token, bootstrap_secret=None, renewal=renewal if renewal.refresh_token else None)


def _check_token_response(response: httpx.Response) -> httpx.Response:
    """Check an OAuth token endpoint's response, and normalise it before the Authlib library parses it.

    Authlib ignores the HTTP status, and detects a failure only by an `error` field in the body. So if a response has an
    error status but no such field, this function raises the error itself.
    """
    if response.is_success:
        return httpx.Response(200, content=normalize_token_response(response.content), request=response.request)
    return response if b'"error"' in response.content else response.raise_for_status()


@contextmanager
def _oauth_client(context: Context, url: str, client_id: str | None = None) -> Iterator[OAuth2Client]:
    """Yield an OAuth client for one URL of the identity provider.

    Failures inside the `with` block are converted to fnplane's client errors. Each URL needs its own OAuth client,
    because the CAs to trust and the use of a proxy depend on the URL.
    """
    if not url.startswith(("http://", "https://")):
        raise Invalid(f"The provider's address {url!r} must start with https://.")
    require_tls(url, context.allow_plaintext)
    options = http_options(url, context.ca_file)
    options["verify"].load_default_certs()  # The control plane's own CA seldom signs the provider's certificate.
    with (
        translate_http_errors(url),
        OAuth2Client(client_id, timeout=_TIMEOUT_SECONDS, headers={"accept": "application/json"}, **options) as oauth,
    ):
        for hook in ("access_token_response", "refresh_token_response"):
            oauth.register_compliance_hook(hook, _check_token_response)
        try:
            yield oauth
        except OAuthError as error:
            raise _ProviderError(error) from None
        except httpx.HTTPStatusError as error:
            status = error.response.status_code
            raise Unavailable(f"{url} answered {status}, and not as an OpenID provider would.") from None
        except (msgspec.ValidationError, ValueError, TypeError):  # Not chained, as the text could reveal a token.
            raise Unavailable(f"{url} did not answer as an OpenID provider would.") from None
