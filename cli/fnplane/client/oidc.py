"""Logs in at an OpenID provider with the device flow (RFC 8628), and refreshes the resulting token."""

import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import httpx2 as httpx
import msgspec
from msgspec import Struct
from msgspec.structs import replace

from fnplane.client import contexts
from fnplane.client.config import require_tls
from fnplane.client.contexts import Context, TokenRenewal
from fnplane.client.errors import Invalid, Unauthenticated, Unavailable
from fnplane.client.session import http_options, translate_http_errors

_DEVICE_GRANT = "urn:ietf:params:oauth:grant-type:device_code"
_SLOW_DOWN_SECONDS = 5
_REFRESH_AT_FRACTION = 0.8
"""The fraction of a token's lifetime after which it is refreshed."""

T = TypeVar("T")


class _ProviderMetadata(Struct):
    issuer: str
    token_endpoint: str = ""
    device_authorization_endpoint: str = ""


class DeviceAuthorization(Struct):
    """The provider's response to a device authorization request: the code and where the user confirms it."""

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


class _ErrorResponse(Struct):
    error: str
    error_description: str | None = None


class _ProviderError(Unauthenticated):
    code = ""


def log_in(
    context: Context,
    issuer: str,
    request: Mapping[str, str],
    use_id_token: bool,
    show_code: Callable[[DeviceAuthorization], None],
) -> Context:
    """Run the device flow, and return `context` with the new token.

    `request` holds `client_id`, `scope` and any other parameter that the provider needs. `show_code` is called once, to
    tell the user which code to confirm.
    """
    metadata = _provider_request(context, f"{issuer.rstrip('/')}/.well-known/openid-configuration", _ProviderMetadata)
    if metadata.issuer.rstrip("/") != issuer.rstrip("/"):
        raise Invalid(f"The OpenID configuration of {issuer} names another issuer.")
    if not (metadata.device_authorization_endpoint and metadata.token_endpoint):
        raise Invalid(f"{issuer} does not offer the device flow. Log in with a token.")
    authorization = _provider_request(context, metadata.device_authorization_endpoint, DeviceAuthorization, request)
    show_code(authorization)
    renewal = TokenRenewal(metadata.token_endpoint, request["client_id"], "", 0, use_id_token)
    form = {"grant_type": _DEVICE_GRANT, "device_code": authorization.device_code, "client_id": renewal.client_id}
    deadline, interval = time.monotonic() + authorization.expires_in, authorization.interval
    while time.monotonic() < deadline:
        time.sleep(interval)
        try:
            return _with_tokens(context, renewal, _provider_request(context, renewal.endpoint, _TokenResponse, form))
        except _ProviderError as error:
            if error.code not in ("authorization_pending", "slow_down"):
                raise
            interval += _SLOW_DOWN_SECONDS if error.code == "slow_down" else 0
    raise Unauthenticated("The code expired before it was confirmed. Log in again.")


def refresh_context(name: str, context: Context) -> Context:
    """Return `context` with a fresh token, and save the token.

    If another process has already refreshed it, the saved token is used.
    """
    with contexts.edit() as saved:
        latest = saved.require(name)
        if latest.server != context.server:
            raise Unauthenticated(f"The context {name} now points to another control plane.")
        if (renewal := latest.renewal) and renewal.due_at < time.time():
            form = {"grant_type": "refresh_token", "refresh_token": renewal.refresh_token}
            try:
                tokens = _provider_request(
                    latest, renewal.endpoint, _TokenResponse, form | {"client_id": renewal.client_id}
                )
            except _ProviderError as error:
                raise Unauthenticated(f"The login has ended. {error} Run `fnplane login` again.") from None
            latest = saved.contexts[name] = _with_tokens(latest, renewal, tokens)
    return replace(context, token=latest.token, renewal=latest.renewal)


def _with_tokens(context: Context, renewal: TokenRenewal, tokens: _TokenResponse) -> Context:
    if not (token := tokens.id_token if renewal.use_id_token else tokens.access_token):
        raise Unauthenticated("The provider gave no ID token. Its scopes must include openid.")
    due_at = time.time() + tokens.expires_in * _REFRESH_AT_FRACTION
    renewal = replace(renewal, refresh_token=tokens.refresh_token or renewal.refresh_token, due_at=due_at)
    return replace(context, token=token, bootstrap_secret=None, renewal=renewal if renewal.refresh_token else None)


def _provider_request(context: Context, url: str, response_type: type[T], form: Mapping[str, Any] | None = None) -> T:
    if not url.startswith(("http://", "https://")):
        raise Invalid(f"The provider's address {url!r} must start with https://.")
    require_tls(url, context.allow_plaintext)
    options = http_options(url, context.ca_file)
    options["verify"].load_default_certs()  # The control plane's own CA seldom signs the provider's certificate.
    with (
        translate_http_errors(url),
        httpx.Client(timeout=30, headers={"accept": "application/json"}, **options) as http,
    ):
        response = http.request("POST" if form else "GET", url, data=form)
    try:
        if response.is_success:
            return msgspec.json.decode(response.content, type=response_type, strict=False)
        error_response = msgspec.json.decode(response.content, type=_ErrorResponse)
    except msgspec.DecodeError:
        raise Unavailable(f"{url} answered {response.status_code}, and not as an OpenID provider would.") from None
    error = _ProviderError(
        f"The provider says: {(error_response.error_description or error_response.error).rstrip('.')}."
    )
    error.code = error_response.error
    raise error
