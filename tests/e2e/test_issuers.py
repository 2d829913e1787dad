"""Tokens of an outside issuer, and the rotation of our own signing key."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from joserfc import jwt
from joserfc.jwk import KeySet, RSAKey

from fnplane_core.identity import tokens
from fnplane_core.identity.keys import FUNCTIONS_SERVICE
from tests.e2e.commands import Up, complaint, fnplane
from tests.e2e.plane import CONTAINER, bearer, in_days, ok, policy, refused
from tests.waiting import DEADLINE, until


class Provider(ThreadingHTTPServer):
    """An identity provider with OpenID discovery."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Published)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.keys = [RSAKey.generate_key(2048, auto_kid=True)]
        self.fetches = self.misses = 0

    def token(self, key=None, **claims):
        key = key or self.keys[0]
        claims = {
            "iss": self.url,
            "aud": "fnplane",
            "sub": "ada",
            "exp": time.time() + 600,
            "scope": "list_functions",
        } | claims
        return jwt.encode({"alg": "RS256" if key.key_type == "RSA" else "ES256", "kid": key.kid}, claims, key)


class Published(BaseHTTPRequestHandler):
    def do_GET(self):
        provider = self.server
        provider.fetches += self.path == "/keys"
        documents = {
            "/.well-known/openid-configuration": {"issuer": provider.url, "jwks_uri": f"{provider.url}/keys"},
            "/keys": KeySet(provider.keys).as_dict(private=False),
        }
        provider.misses += self.path not in documents
        self.send_response(200 if self.path in documents else 404)
        self.end_headers()
        self.wfile.write(json.dumps(documents.get(self.path)).encode())

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def provider():
    with Provider() as provider:
        threading.Thread(target=provider.serve_forever).start()
        yield provider
        provider.shutdown()


@pytest.fixture(scope="module")
def plane(provider, tmp_path_factory):
    issuers = [
        {"issuer": provider.url, "audience": "fnplane"},
        {"issuer": "urn:lab", "audience": "fnplane", "jwks_url": f"{provider.url}/keys", "account": "lab"},
        {"issuer": f"{provider.url}/broken", "audience": "fnplane"},
    ]
    with Up(tmp_path_factory.mktemp("issuers"), trusted_issuers=json.dumps(issuers), signing_key_lead="PT6S") as up:
        yield up.plane
        up.stop()


def listing(plane, token):
    return plane.anonymous.get("/v2/nvcf/functions", headers=bearer(token))


def test_a_trusted_issuers_tokens_act_for_its_account(plane, provider):
    function = plane.register(CONTAINER)
    assert function.id in listing(plane, provider.token()).text
    assert ok(listing(plane, provider.token(iss="urn:lab", scope=None, scopes=["list_functions"]))) == {"functions": []}
    assert ok(listing(plane, provider.token(iss="urn:lab", nca_id="nvcf-default"))) == {"functions": []}
    refused(listing(plane, provider.token(scope="invoke_function")), 403, "list_functions")
    for claims in [
        {"aud": "another"},
        {"exp": 1},
        {"iss": "https://stranger.example"},
        {"iss": tokens.ISSUER, "aud": "s:api"},
    ]:
        refused(listing(plane, provider.token(**claims)), 401)


def test_an_issuer_that_fails_is_not_asked_again_for_every_token(plane, provider):
    began, before = time.monotonic(), provider.misses
    for _ in range(30):
        refused(listing(plane, provider.token(iss=f"{provider.url}/broken")), 503, "cannot be fetched")
    assert provider.misses - before <= 1 + (time.monotonic() - began) / 5


def test_an_outsider_gets_no_admin_scope_and_makes_no_key_stronger_than_itself(plane, provider):
    token = bearer(provider.token(scope="manage_keys register_function run_process account_setup ess:secrets-admin"))
    process = CONTAINER | {"containerImage": "process:///tmp", "containerArgs": "true"}
    refused(plane.anonymous.post("/v2/nvcf/functions", json=process, headers=token), 403, "run_process")
    refused(plane.anonymous.get("/v1/functions/a/b", headers=token | {"x-ess-namespace": "nvcf"}), 403)

    def make_key(scope, **headers):
        body = {"description": "mine", "expires_at": in_days(1), "authorizations": policy(scope)}
        owner = {"Key-Issuer-Id": FUNCTIONS_SERVICE, "Key-Owner-Id": "ada"}
        return plane.anonymous.post("/v1/keys", json=body, headers=token | owner | headers)

    ok(make_key("register_function"))
    refused(make_key("delete_function"), 403, "delete_function")
    refused(make_key("register_function", **{"Key-Owner-Account": "lab"}), 403, "Key-Owner-Account")


def test_keys_come_and_go_with_no_restart_and_unknown_ones_cost_few_fetches(plane, provider):
    added = tokens.new_signing_key()
    provider.keys.append(added)
    token = provider.token(added)
    until(lambda: listing(plane, token).status_code == 200)
    provider.keys.remove(added)

    began, before = time.monotonic(), provider.fetches
    assert {listing(plane, provider.token(tokens.new_signing_key())).status_code for _ in range(1000)} == {401}
    assert provider.fetches - before <= 2 + (time.monotonic() - began) / 4
    until(lambda: listing(plane, token).status_code == 401, within=2 * DEADLINE)
    ok(listing(plane, provider.token()))


def test_rotating_the_signing_key_fails_no_request(plane):
    next_key = ok(plane.http.post("/v1/admin/signing-keys/rotate"))["kid"]

    def issue_and_use():
        token = ok(plane.anonymous.post("/v1/admin/keys"))["value"]
        assert {
            each.status_code for each in plane.threads.map(lambda it: listing(plane, it), [token, token, plane.token])
        } == {200}
        return tokens.Unverified.of(token).key_id

    until(lambda: issue_and_use() == next_key)
    assert len(ok(plane.anonymous.get("/.well-known/jwks.json"))["keys"]) == 2


@pytest.mark.parametrize(
    "issuers", ["[", '[{"issuer": "https://id.example"}]', '[{"issuer": "http://id.example", "audience": "a"}]']
)
def test_a_bad_issuer_setting_is_named(tmp_path, issuers):
    line = complaint(fnplane("up", "--data-dir", tmp_path, "--port", 0, trusted_issuers=issuers))
    assert "FNPLANE_TRUSTED_ISSUERS" in line
