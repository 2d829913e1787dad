"""Tests of the console's requests to an identity provider, and of how it reports the provider's failures."""

from base64 import b64encode

import httpx2 as httpx
import pytest

from fnplane_contracts.errors import Misconfigured, Unauthenticated, Unavailable
from fnplane_ui.cookies import OidcLoginState
from fnplane_ui.oidc import OidcProvider
from fnplane_ui.settings import Settings
from tests.support.scripted_provider import CONFIGURATION, ScriptedProvider

CALLBACK = "http://localhost/ui/oidc/callback"
# The verifier and its challenge are the example in RFC 7636.
VERIFIER, CHALLENGE = "dBjftJeZ4CVP-mB92K27uhbUJU1p1r_wW1gFWFOEjXk", "E9Melhoa2OwvFrEMTJguCHaoeK1t8URWbuGJSstw-cM"
LOGIN = OidcLoginState(state="s", verifier=VERIFIER, nonce="n", back_to="/ui/", proof="p")


@pytest.fixture
def provider():
    with ScriptedProvider() as provider:
        yield provider


@pytest.fixture
async def console(provider):
    """A factory for the `OidcProvider` through which the console talks to the fake identity provider.

    The factory's optional argument is the console's OAuth client secret.
    """

    def connect(secret=None):
        oidc = {"oidc_issuer": provider.url, "oidc_client_id": "my console", "oidc_client_secret": secret}
        return OidcProvider(Settings(session_secret="s" * 16, **oidc), http)

    async with httpx.AsyncClient(trust_env=False) as http:
        yield connect


async def test_authorization_url_has_the_state_the_nonce_and_the_pkce_challenge(console):
    assert dict(httpx.URL(await console().authorization_url(LOGIN, CALLBACK)).params) == {
        "tenant": "lab",
        "response_type": "code",
        "client_id": "my console",
        "redirect_uri": CALLBACK,
        "scope": "openid profile email",
        "state": "s",
        "nonce": "n",
        "code_challenge": CHALLENGE,
        "code_challenge_method": "S256",
    }


@pytest.mark.parametrize(
    ("secret", "methods", "in_form", "header"),
    [
        (None, None, {"client_id": "my console"}, None),
        ("a:b", None, {}, "Basic " + b64encode(b"my%20console:a%3Ab").decode()),
        ("a:b", ["client_secret_post"], {"client_id": "my console", "client_secret": "a:b"}, None),
    ],
)
async def test_client_authenticates_as_the_provider_asks(provider, console, secret, methods, in_form, header):
    provider.configuration["token_endpoint_auth_methods_supported"] = methods
    assert (await console(secret).exchange_code("c", LOGIN, CALLBACK)).access_token == "granted"
    form = {"grant_type": "authorization_code", "code": "c", "code_verifier": VERIFIER, "redirect_uri": CALLBACK}
    assert provider.requests["/token"] == (form | in_form, header)

    assert (await console(secret).refresh("kept")).refresh_token == "kept"
    assert provider.requests["/token"] == ({"grant_type": "refresh_token", "refresh_token": "kept"} | in_form, header)


async def test_id_token_must_repeat_the_nonce_if_one_was_sent(provider, console):
    for claims in ({"nonce": "another"}, {}):
        provider.responses["/token"] = 200, {"access_token": "a", "id_token": provider.token(name="Ada", **claims)}
        with pytest.raises(Unauthenticated, match="lacks the nonce"):
            await console().exchange_code("c", LOGIN, CALLBACK)
    assert (await console().exchange_code("c", LOGIN.model_copy(update={"nonce": None}), CALLBACK)).name == "Ada"


@pytest.mark.parametrize(
    ("path", "status", "body", "kind", "reason"),
    [
        ("/token", 400, {"error": "invalid_grant"}, Unauthenticated, "refused: invalid_grant"),
        ("/token", 401, {"error": "x", "error_description": "Expired"}, Unauthenticated, "refused: Expired"),
        ("/token", 503, {"error": "server_error"}, Unavailable, "status 503"),
        ("/token", 400, {"access_token": "a"}, Unavailable, "status 400"),
        ("/token", 404, "<html>", Unavailable, "status 404"),
        ("/token", 200, "<html>", Unavailable, "did not answer as OpenID does"),
        ("/token", 200, {"access_token": "top secret"}, Unavailable, "did not answer as OpenID does"),
        (CONFIGURATION, 404, "<html>", Unavailable, "status 404"),
        (CONFIGURATION, 200, "<html>", Unavailable, "is not JSON"),
        (CONFIGURATION, 200, {"issuer": "http://localhost"}, Misconfigured, "names another issuer"),
    ],
)
async def test_unusable_response_is_reported_without_its_tokens(provider, console, path, status, body, kind, reason):
    provider.responses[path] = status, body
    with pytest.raises(kind, match=reason) as caught:
        await console().refresh("r")
    assert ("top secret" in str(caught.value), caught.value.__cause__) == (False, None)


@pytest.mark.parametrize("quirk", [{"error": None}, {"error": ""}, {"expires_in": "300.5"}])
async def test_token_response_may_have_an_empty_error_or_a_textual_lifetime(provider, console, quirk):
    provider.responses["/token"] = 200, {"access_token": "granted"} | quirk
    assert (await console().exchange_code("c", LOGIN, CALLBACK)).access_token == "granted"
    assert (await console().refresh("r")).access_token == "granted"


async def test_plaintext_token_endpoint_is_refused_before_the_sign_in_starts(provider, console):
    provider.configuration["token_endpoint"] = "http://provider.invalid/token"
    with pytest.raises(Misconfigured, match="plaintext URL as token_endpoint"):
        await console().authorization_url(LOGIN, CALLBACK)
