"""Tests of the OAuth device flow in `fnplane login`, and of how it reports an identity provider's failures."""

import subprocess
import sys

import pytest

from fnplane.client import Invalid, Unauthenticated, Unavailable, oidc
from fnplane.client.contexts import Context
from tests.support.scripted_provider import CONFIGURATION, ScriptedProvider


@pytest.fixture
def provider():
    with ScriptedProvider() as provider:
        yield provider


def log_in(issuer):
    return oidc.log_in(Context("http://localhost"), issuer, {"client_id": "fnplane"}, False, lambda _: None)


def test_login_accepts_a_trailing_slash_a_lifetime_sent_as_text_and_an_empty_error(provider):
    provider.responses["/token"] = (
        200,
        {"access_token": "a", "refresh_token": "r", "expires_in": "600.5", "error": None},
    )
    context = log_in(f"{provider.url}/")
    assert (context.token, context.renewal.refresh_token) == ("a", "r")
    form = {"grant_type": "urn:ietf:params:oauth:grant-type:device_code", "device_code": "d", "client_id": "fnplane"}
    assert provider.requests["/token"] == (form, None)


@pytest.mark.parametrize(
    ("path", "status", "body", "kind", "reason"),
    [
        ("/device", 400, {"error": "invalid_client"}, Unauthenticated, "says: invalid_client"),
        ("/device", 200, {}, Unavailable, "did not answer as an OpenID provider would"),
        ("/token", 400, {"error": "x", "error_description": "Denied."}, Unauthenticated, r"says: Denied\.$"),
        ("/token", 400, {"access_token": "a"}, Unavailable, "answered 400"),
        ("/token", 502, "<html>", Unavailable, "answered 502"),
        ("/token", 200, {"access_token": 7}, Unavailable, "did not answer as an OpenID provider would"),
        (CONFIGURATION, 404, "<html>", Unavailable, "answered 404"),
        (CONFIGURATION, 200, [], Unavailable, "did not answer as an OpenID provider would"),
        (CONFIGURATION, 200, {"issuer": "http://localhost"}, Invalid, "names another issuer"),
    ],
)
def test_unusable_response_is_reported(provider, path, status, body, kind, reason):
    provider.responses[path] = status, body
    with pytest.raises(kind, match=reason):
        log_in(provider.url)


def test_provider_must_offer_the_device_flow(provider):
    del provider.configuration["device_authorization_endpoint"]
    with pytest.raises(Invalid, match="does not offer the device flow"):
        log_in(provider.url)


def test_importing_the_client_does_not_load_authlib():
    program = "import sys, fnplane.main, fnplane.client; assert 'authlib' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)
