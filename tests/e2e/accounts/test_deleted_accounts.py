"""Tests that deleting an account revokes its credentials, and that a new account with the same id inherits nothing."""

import json
import sqlite3
import time
from contextlib import closing

import pytest

from fnplane_contracts.accounts import AccountLimits
from fnplane_core.identity.keys import FUNCTIONS_SERVICE
from fnplane_core.identity.tokens import new_signing_key
from tests.support.commands import Up
from tests.support.fake_agent import FakeCluster, registration
from tests.support.identity_provider import IdentityProvider
from tests.support.plane import bearer, in_days, ok, policy, refused
from tests.support.polling import LONG_POLL_SECONDS, start_long_pending_call
from tests.support.sharing import share, until_call_status
from tests.support.tasks import TASKS
from tests.support.teams import Team
from tests.support.waiting import DEADLINE, until

FUNCTIONS, ASSETS, USAGE = "/v2/nvcf/functions", "/v2/nvcf/assets", f"/v2/nvcf/usage?from={in_days(-1)[:10]}"
ASSET = {"contentType": "text/plain", "description": "an asset"}


def usage_of(team, generation=""):
    """Return an account's request count and whether it used any GPU time, as read through the admin route."""
    path = USAGE.replace("/v2/nvcf", team.path) + (generation and f"&generation={generation}")
    rows = ok(team.plane.http.get(path))["usage"]
    return sum(it["requests"] for it in rows), any(it["gpuSeconds"] for it in rows)


def register_cluster(team):
    """Register a cluster under the test account `team`, and return the cluster's API path."""
    clusters, body = f"/v1/accounts/{team.id}/clusters", registration(new_signing_key(), ncaId=team.id)
    return f"{clusters}/{ok(team.plane.http.post(clusters, json=body))['clusterId']}"


def operations(team, **params):
    return [it["operation"] for it in reversed(team.audit(**params)["entries"])]


@pytest.mark.also_distributed
def test_a_deleted_accounts_credentials_end_and_the_next_with_its_id_inherits_nothing(plane):
    old, public = Team(plane), plane.probe().deploy()
    share(public, "*")
    key = bearer(old.key["value"])
    delegated = bearer(ok(old.ask("POST", f"/v2/nvcf/tokens/{public.ids}", {"clientId": "page"}))["access_token"])
    until(lambda: public.call(headers=delegated).status_code == 200)
    held = start_long_pending_call(public, LONG_POLL_SECONDS, key)
    link = ok(old.ask("POST", ASSETS, ASSET))["uploadUrl"]
    ok(plane.anonymous.put(link, content="private"))
    for _ in range(7):  # Together with the team's first key, these reach the owner's limit of eight keys.
        plane.key("list_functions", owner="ci", account=old.id)
    ok(plane.http.put("/v1/admin/users/ada/status", json={"status": "SUSPENDED"}, headers=old.owner))

    cluster = FakeCluster(plane, authorizedNCAIds=[old.id])
    reservations = f"{cluster.path}/reservations"
    ok(plane.http.post(reservations, json={"ncaId": old.id, "gpuType": cluster.gpu, "reservedGpuCount": 1}))
    own = old.register()
    placement = {"gpu": cluster.gpu, "instanceType": f"T.{cluster.gpu}_1x", "minInstances": 1, "maxInstances": 1}
    ok(old.ask("POST", f"/v2/nvcf/deployments/{own}", {"deploymentSpecifications": [placement]}))
    # This instance keeps its GPU until after the account's id has been reused.
    cluster.report(until(cluster.assignments)[0], "RUNNING")
    ok(old.ask("DELETE", f"/v2/nvcf/{own}"), 204)
    owned = register_cluster(old)
    refused(plane.http.delete(old.path), 400, "owns a cluster")
    ok(old.ask("GET", TASKS))
    assert plane.http.delete(owned).is_success

    def assert_refused():
        for credential in (key, delegated):
            until_call_status(403, public, credential)
        for path in (FUNCTIONS, ASSETS, TASKS):
            until(lambda path=path: all(old.ask("GET", path).status_code == 403 for _ in range(4)))
        refused(plane.anonymous.put(link, content="more"), 403, "The link is invalid or has expired")

    ok(plane.http.delete(old.path), 204)
    assert_refused()
    body = {"description": "late", "expires_at": in_days(1), "authorizations": policy("list_functions")}
    refused(plane.http.post("/v1/keys", json=body, headers=old.owner), 400, "has been deleted")
    until(lambda: usage_of(old)[0])
    history = operations(old)
    assert (history[0], history[-2:]) == ("create_account", ["delete_account", "create_key"])

    new = Team(plane, old.id)
    assert (old.created["generation"], new.created["generation"]) == (0, 1)
    assert_refused()
    public.touch("go")
    refused(public.poll(held, **bearer(new.key["value"])), 404, "is unknown, never answered 202")
    assert [it["id"] for it in ok(plane.http.get("/v1/keys", headers=new.owner))["keys"]] == [new.key["id"]]
    plane.key("list_functions", owner="ada", account=new.id)
    assert ok(new.ask("GET", ASSETS)) == {"assets": []}
    assert new.id not in str([cluster.view(), ok(plane.http.get(reservations))])
    assert ok(new.ask("GET", USAGE))["usage"] == []
    refused(new.ask("GET", f"{USAGE}&generation=0"), 403, "only an admin")
    assert operations(new) == ["create_key", "create_account", "create_key", "create_key"]
    ok(public.call(headers=bearer(new.key["value"])))
    until(lambda: usage_of(new) == (1, False))

    assert operations(old, generation=0) == history[:-1]
    assert usage_of(old, "0")[1]
    refused(plane.http.get(f"{new.path}/audit?generation=2"), 404, "generation")


@pytest.mark.also_distributed
def test_a_creation_that_fails_revokes_no_key_and_revives_none(plane):
    unlisted, deleted = Team(plane, made=False), Team(plane)
    ok(plane.http.delete(deleted.path), 204)
    for team in (unlisted, deleted):
        refused(plane.http.post(team.path, json={"name": "a-team", "adminClientId": "ncp"}), 409, "adminClientId")
    assert [Team(plane, team.id).created["generation"] for team in (unlisted, deleted)] == [0, 1]
    ok(unlisted.ask("GET", FUNCTIONS))
    until(lambda: deleted.ask("GET", FUNCTIONS).status_code == 403)


@pytest.fixture
def provider():
    with IdentityProvider() as provider:
        yield provider


@pytest.mark.slow
def test_deletion_interrupted_by_a_crash_or_made_by_release_0_1_0_is_completed(tmp_path, provider):
    groups = {name: {"account": name} for name in ("cut", "earlier")}
    issuers = json.dumps([{"issuer": provider.url, "audience": "fnplane", "groups": groups}])

    def statuses(credential):
        owner = {"Key-Issuer-Id": FUNCTIONS_SERVICE, "Key-Owner-Id": "ci"}
        return {http.get(path, headers=bearer(credential) | owner).status_code for path in (FUNCTIONS, "/v1/keys")}

    with (
        Up(tmp_path, trusted_issuers=issuers) as up,
        closing(sqlite3.connect(up.data_dir / "store.db", timeout=DEADLINE, isolation_level=None)) as store,
    ):
        plane, http = up.plane, up.plane.anonymous
        cut, earlier = teams = [Team(plane, name) for name in groups]
        members = [provider.token(groups=[name], iat=int(time.time()) - 1) for name in groups]
        assert [statuses(token) for token in members] == [{200}, {200}]
        for team in teams:
            ok(team.ask("POST", ASSETS, ASSET))
        owned = register_cluster(earlier)

        store.execute("ALTER TABLE apikeys_key_account RENAME TO elsewhere")
        refused(plane.http.delete(cut.path), 503, "is deleted")
        refused(plane.http.post(cut.path, json={"name": "too-soon"}), 503, "cannot be used")
        until(lambda: cut.ask("GET", ASSETS).status_code == 503 and statuses(members[0]) == {403})
        up.kill()
        store.execute("ALTER TABLE elsewhere RENAME TO apikeys_key_account")
        # These are the only changes that release 0.1.0 made to delete an account.
        zero_limits = json.dumps(dict.fromkeys(AccountLimits.model_fields, 0))
        changes = "deleted = 1, limits = ?, gpu_limit_serial = 1, deletions = NULL, cleanup = NULL"
        store.execute(f"UPDATE api_account SET {changes} WHERE id = 'earlier'", [zero_limits])

        up.start()
        until(lambda: all(team.ask("GET", ASSETS).status_code == 403 for team in teams))
        assert [statuses(token) for token in members] == [{403}, {403}]
        until(lambda: store.execute("SELECT count(*) FROM apikeys_api_key").fetchone() == (0,))
        refused(plane.http.post(earlier.path, json={"name": "too-soon"}), 409, "owns a cluster")
        assert plane.http.delete(owned).is_success
        for team, member in zip(teams, members, strict=True):
            assert ok(Team(plane, team.id).ask("GET", ASSETS)) == {"assets": []}
            refused(team.ask("GET", ASSETS), 403, "The API key is unknown, expired, suspended or revoked")
            assert statuses(member) == {403}
            until(lambda team=team: statuses(provider.token(groups=[team.id], iat=int(time.time()))) == {200})
        up.stop()
