"""Tests of tokens from external issuers, and of the rotation of fnplane's own signing key."""

import json
import time

import pytest

from fnplane_core.identity import tokens
from fnplane_core.identity.keys import FUNCTIONS_SERVICE
from fnplane_core.service import ServiceSettings
from tests.support.commands import Up, error_line, fnplane
from tests.support.credentials import list_functions
from tests.support.identity_provider import IdentityProvider
from tests.support.plane import CONTAINER, bearer, in_days, ok, policy, refused
from tests.support.teams import Team, ids_of
from tests.support.waiting import DEADLINE, until

GROUPS = {
    "vision": {"account": "vision"},
    "visitors": {"account": "speech", "scopes": ["list_functions"]},
    "builders": {"account": "speech", "scopes": ["register_function"]},
    "support": {"account": "nvcf-default", "scopes": ["admin:list_functions", "list_functions_details"]},
}


@pytest.fixture(scope="module")
def provider():
    with IdentityProvider() as provider:
        yield provider


@pytest.fixture(scope="module")
def plane(provider, tmp_path_factory):
    issuers = [
        {"issuer": provider.url, "audience": "fnplane", "clients": True},
        {"issuer": "urn:guests", "audience": "fnplane", "jwks_url": f"{provider.url}/keys"},
        {"issuer": "urn:lab", "audience": "fnplane", "jwks_url": f"{provider.url}/keys", "account": "lab"},
        {"issuer": f"{provider.url}/broken", "audience": "fnplane"},
        {"issuer": "urn:staff", "audience": "fnplane", "jwks_url": f"{provider.url}/keys", "groups": GROUPS},
    ]
    with Up(tmp_path_factory.mktemp("issuers"), trusted_issuers=json.dumps(issuers), signing_key_lead="PT6S") as up:
        yield up.plane
        up.stop()


def test_a_trusted_issuers_tokens_act_for_its_account(plane, provider):
    function = plane.register(CONTAINER)
    assert function.id in list_functions(plane, provider.token()).text
    assert ok(list_functions(plane, provider.token(iss="urn:lab", scope=None, scopes=["list_functions"]))) == {
        "functions": []
    }
    assert ok(list_functions(plane, provider.token(iss="urn:lab", nca_id="nvcf-default"))) == {"functions": []}
    refused(list_functions(plane, provider.token(scope="invoke_function")), 403, "list_functions")
    for claims, reason in [
        ({"aud": "another"}, "invalid claim (aud)"),
        ({"exp": 1}, "has expired"),
        ({"iss": "https://stranger.example"}, "issuer is not trusted"),
        ({"iss": tokens.ISSUER, "aud": "s:api"}, "invalid key id"),
    ]:
        refused(list_functions(plane, provider.token(**claims)), 401, reason)


def test_a_group_gives_its_members_an_account_and_scopes(plane, provider):
    def member(*groups):
        return bearer(provider.token(iss="urn:staff", groups=groups, scope="delete_function account_setup"))

    def register(*groups):
        return plane.anonymous.post("/v2/nvcf/functions", json=CONTAINER, headers=member(*groups))

    created = ok(register("other", "visitors", "vision"))["function"]
    assert created["ncaId"] == "vision"
    refused(register("visitors"), 403, "register_function")
    assert ok(register("visitors", "builders"))["function"]["ncaId"] == "speech"
    refused(register("other"), 403, "names no group")

    admin_path = f"{Team(plane, 'vision').path}/{ids_of(created)}"
    assert "activeInstances" not in ok(plane.anonymous.get(admin_path, headers=member("support")))["function"]
    refused(plane.anonymous.delete(admin_path, headers=member("support")), 403, "admin:delete_function")


def test_a_clients_token_acts_for_the_clients_account_in_every_service(plane, provider):
    team, scope = Team(plane), "list_functions manage_keys gpu_listing"
    token, function = provider.token(sub="robot", scope=scope), team.register().split("/")[1]
    assert function not in list_functions(plane, token).text
    ok(plane.http.patch(f"{team.path}/clients/associate", json={"adminClientId": "robot"}))
    # The change must take effect before the cache entry would expire.
    until(lambda: function in list_functions(plane, token).text, within=15)
    keys = plane.anonymous.get("/v1/keys", headers=bearer(token) | team.owner)
    assert [key["id"] for key in ok(keys)["keys"]] == [team.key["id"]]
    assert function not in list_functions(plane, provider.token(sub="robot", iss="urn:lab")).text
    refused(list_functions(plane, provider.token(sub="robot", iss="urn:staff")), 403, "names no group")
    assert function not in list_functions(plane, provider.token(sub="robot", iss="urn:staff", groups=["visitors"])).text
    refused(list_functions(plane, provider.token(sub="robot", iss="urn:guests")), 403, "its issuer lacks")


def test_a_client_that_is_removed_acts_for_no_account_until_it_is_given_one(plane, provider):
    token, client = provider.token(sub="leaver", scope="list_functions manage_keys"), {"adminClientId": "leaver"}
    team = Team(plane, **client)

    def until_status(status):
        owner = {"Key-Issuer-Id": FUNCTIONS_SERVICE, "Key-Owner-Id": "ci"}
        until(lambda: list_functions(plane, token).status_code == status)
        until(lambda: plane.anonymous.get("/v1/keys", headers=bearer(token) | owner).status_code == status)

    until_status(200)
    ok(plane.http.patch(f"{team.path}/clients/disassociate", json=client))
    until_status(403)
    ok(plane.http.patch(f"{team.path}/clients/associate", json=client))
    until_status(200)
    ok(plane.http.delete(team.path), 204)
    until_status(403)
    refused(list_functions(plane, token), 403, "removed")


def test_clients_belong_to_at_most_one_issuer():
    def with_clients(*issuers):
        configs = [{"issuer": f"urn:{n}", "audience": "a"} | it for n, it in enumerate(issuers)]
        return [it.clients for it in ServiceSettings(trusted_issuers=configs).trusted_issuers]

    assert with_clients({}) == [True]
    assert with_clients({}, {}) == [False, False]
    for sole in ({"groups": GROUPS}, {"account": "lab"}, {"clients": False}):
        assert with_clients(sole) == [False]
    with pytest.raises(ValueError, match="only one issuer"):
        with_clients({"clients": True}, {"clients": True})


def test_an_issuer_that_fails_is_not_asked_again_for_every_token(plane, provider):
    began, before = time.monotonic(), provider.misses
    for _ in range(30):
        refused(list_functions(plane, provider.token(iss=f"{provider.url}/broken")), 503, "cannot be fetched")
    assert provider.misses - before <= 1 + (time.monotonic() - began) / 5


def test_external_token_gets_no_admin_scope_and_cannot_create_a_key_with_more_rights(plane, provider):
    token = bearer(provider.token(scope="manage_keys register_function run_process account_setup ess:secrets-admin"))
    process = CONTAINER | {"containerImage": "process:///tmp", "containerArgs": "true"}
    refused(plane.anonymous.post("/v2/nvcf/functions", json=process, headers=token), 403, "run_process")
    refused(
        plane.anonymous.get("/v1/functions/a/b", headers=token | {"x-ess-namespace": "nvcf"}),
        403,
        "This needs the scope ess:secrets-consumer or ess:secrets-admin",
    )

    def make_key(scope, **headers):
        body = {"description": "mine", "expires_at": in_days(1), "authorizations": policy(scope)}
        owner = {"Key-Issuer-Id": FUNCTIONS_SERVICE, "Key-Owner-Id": "ada"}
        return plane.anonymous.post("/v1/keys", json=body, headers=token | owner | headers)

    ok(make_key("register_function"))
    refused(make_key("delete_function"), 403, "delete_function")
    refused(make_key("register_function", **{"Key-Owner-Account": "lab"}), 403, "Key-Owner-Account")


@pytest.mark.slow
def test_issuer_keys_rotate_without_a_restart_and_unknown_keys_cause_few_fetches(plane, provider):
    added = tokens.new_signing_key()
    provider.keys.append(added)
    token = provider.token(added)
    until(lambda: list_functions(plane, token).status_code == 200)
    provider.keys.remove(added)

    began, before = time.monotonic(), provider.fetches
    assert {list_functions(plane, provider.token(tokens.new_signing_key())).status_code for _ in range(1000)} == {401}
    assert provider.fetches - before <= 2 + (time.monotonic() - began) / 4
    until(lambda: list_functions(plane, token).status_code == 401, within=2 * DEADLINE)
    ok(list_functions(plane, provider.token()))


def test_rotating_the_signing_key_fails_no_request(plane):
    next_key = ok(plane.http.post("/v1/admin/signing-keys/rotate"))["kid"]

    def issue_and_use():
        token = ok(plane.anonymous.post("/v1/admin/keys"))["value"]
        assert {
            each.status_code
            for each in plane.threads.map(lambda it: list_functions(plane, it), [token, token, plane.token])
        } == {200}
        return tokens.UnverifiedToken.of(token).key_id

    until(lambda: issue_and_use() == next_key)
    assert len(ok(plane.anonymous.get("/.well-known/jwks.json"))["keys"]) == 2


@pytest.mark.parametrize(
    "issuers",
    [
        "[",
        '[{"issuer": "https://id.example"}]',
        '[{"issuer": "http://id.example", "audience": "a"}]',
        '[{"issuer": "a", "audience": "a", "groups": {"g": {"account": "a", "scopes": ["run_process"]}}}]',
    ],
)
def test_invalid_issuer_setting_is_refused_with_its_name(tmp_path, issuers):
    line = error_line(fnplane("up", "--data-dir", tmp_path, "--port", 0, trusted_issuers=issuers))
    assert "FNPLANE_TRUSTED_ISSUERS" in line
