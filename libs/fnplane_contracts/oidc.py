"""Shared OpenID Connect logic: finding an issuer's endpoints, and parsing its token responses.

This module sends no requests, because each caller has its own HTTP client. fnplane's Python client imports this module
and avoids loading pydantic, so this module must not import pydantic.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from fnplane_contracts.hosts import is_exposed

_HTTP_URL = re.compile(r"https?://\S+")


class ConfigurationError(ValueError):
    """An identity provider's OpenID configuration cannot be used.

    The message is a fragment, such as "its OpenID configuration is not JSON". The code that reports the error puts the
    provider's name before it.
    """


class MalformedConfiguration(ConfigurationError):
    """The issuer's discovery document is not an OpenID configuration, or lacks an endpoint that the caller needs."""


class UntrustedConfiguration(ConfigurationError):
    """Raised when an identity provider's OpenID configuration names the wrong issuer or an insecure endpoint.

    An endpoint is insecure if it would be reached without TLS.
    """


def configuration_url(issuer: str) -> str:
    """Return the URL at which an issuer publishes its OpenID configuration."""
    return f"{issuer.rstrip('/')}/.well-known/openid-configuration"


def normalize_token_response(content: bytes) -> bytes:
    """Return a successful token response's JSON in the strict form that OAuth libraries expect.

    Some providers send an empty `error` beside the token, or a string as `expires_in`. Raise `ValueError` if
    the response is not a JSON object.
    """
    if not isinstance(fields := json.loads(content), dict):
        raise ValueError("The response is not a JSON object.")
    if not fields.get("error"):
        fields.pop("error", None)
    if isinstance(lifetime := fields.get("expires_in"), str):
        fields["expires_in"] = float(lifetime)
    return json.dumps(fields).encode()


@dataclass(frozen=True)
class ProviderConfiguration:
    """An issuer's OpenID configuration.

    An endpoint's URL is validated only when a caller asks for it, so an unused endpoint cannot cause an error.
    """

    document: Mapping[str, object]

    @classmethod
    def parse(cls, content: bytes, issuer: str, *, ignore_trailing_slash: bool = False) -> Self:
        """Parse the OpenID configuration of the identity provider whose URL is `issuer`, or raise `ConfigurationError`.

        The configuration's own `issuer` field must equal that URL exactly, because a token's `iss` claim is also
        compared exactly. With `ignore_trailing_slash`, the two may differ by a trailing slash. Use that option if a
        user typed the URL by hand.
        """
        try:
            document = json.loads(content)
        except (ValueError, RecursionError):
            raise MalformedConfiguration("its OpenID configuration is not JSON") from None
        if not isinstance(document, dict) or not isinstance(named := document.get("issuer"), str):
            raise MalformedConfiguration("its OpenID configuration has no issuer")
        if named != issuer and not (ignore_trailing_slash and named.rstrip("/") == issuer.rstrip("/")):
            raise UntrustedConfiguration("its OpenID configuration names another issuer")
        return cls(document)

    def has(self, *names: str) -> bool:
        """Return whether the identity provider's OpenID configuration has all the endpoints in `names`."""
        return all(map(self.document.get, names))

    def endpoint(self, name: str, *, allow_plaintext: bool) -> str:
        """Return the URL of the provider's endpoint `name`, such as `token_endpoint` or `jwks_uri`.

        Raise `MalformedConfiguration` if the provider lists no HTTP or HTTPS URL under that name. Raise
        `UntrustedConfiguration` if the URL is plain HTTP and its host is not loopback, unless `allow_plaintext` is set.
        """
        url = self.document.get(name)
        if not isinstance(url, str) or not _HTTP_URL.fullmatch(url):
            raise MalformedConfiguration(f"its OpenID configuration has no http or https URL as {name}")
        if is_exposed(url) and not allow_plaintext:
            raise UntrustedConfiguration(f"its OpenID configuration has a plaintext URL as {name}")
        return url

    @property
    def accepts_basic_auth(self) -> bool:
        """Whether the token endpoint accepts a client secret through HTTP Basic, which is the standard's default."""
        methods = self.document.get("token_endpoint_auth_methods_supported")
        return not isinstance(methods, list) or "client_secret_basic" in methods
