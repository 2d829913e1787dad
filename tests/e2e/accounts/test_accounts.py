"""Tests of accounts: their clients, quotas and audit log, and the admin routes that act for an account."""

import sqlite3
from collections import Counter
from contextlib import closing

import pytest

from fnplane_core.identity import tokens
from tests.support.commands import Up
from tests.support.fake_agent import FakeCluster
from tests.support.otlp import TELEMETRIES, telemetry, telemetry_refs
from tests.support.plane import CONTAINER, CPU, ok, refused
from tests.support.registries import encode_credentials
from tests.support.tasks import TASKS
from tests.support.teams import ACCOUNTS, Team, ids_of
from tests.support.waiting import DEADLINE, throughout, until


def credential(name, *kinds):
    secret = {"name": name, "value": encode_credentials("me:hunter2")}
    return {"registryHostname": "registry.example", "secret": secret, "artifactTypes": kinds or ["CONTAINER"]}


@pytest.mark.also_distributed
def test_account_is_created_read_updated_and_deleted(plane):
    team = Team(plane, adminClientId="its-ci", registryCredentials=[credential("both", "CONTAINER", "HELM")])
    assert (team.created["maxFunctionsAllowed"], team.created["maxTelemetriesAllowed"]) == (2**31 - 1, 25)
    refused(plane.http.post(team.path, json={"name": "again"}), 409, "already exists")
    refused(
        plane.http.post(f"{team.path}-b", json={"name": "other", "adminClientId": "its-ci"}),
        409,
        "already belongs to an account",
    )
    refused(plane.http.get(f"{team.path}-b"), 404, "There is no account")
    listed = {it["ncaId"]: it for it in ok(plane.http.get(ACCOUNTS))["cloudAccounts"]}
    assert listed[team.id] == team.created
    assert (listed["nvcf-default"]["adminClientIds"], listed["nvcf-default"]["maxTasksAllowed"]) == (["ncp"], 1000)
    assert ok(plane.http.get("/v2/nvcf/clients/its-ci"))["client"]["ncaId"] == team.id
    refused(
        plane.http.patch(f"{ACCOUNTS}/nvcf-default/clients/disassociate", json={"adminClientId": "its-ci"}),
        400,
        "belongs to another account",
    )
    refused(
        plane.http.patch(f"{team.path}/clients/disassociate", json={"adminClientId": "nobody"}),
        404,
        "There is no such client",
    )
    for bad, reason in [
        ({}, "give name, or at least one limit"),
        ({"name": "abc"}, "name: String should have at least 4"),
        ({"maxTasksAllowed": -1}, "maxTasksAllowed: Input should be greater"),
        ({"maxTelemetriesAllowed": 51}, "maxTelemetriesAllowed: Input should be less"),
        ({"maxGpusAllowed": True}, "maxGpusAllowed: must be a number"),
    ]:
        refused(plane.http.patch(team.path, json=bad), 400, reason)
    assert team.limit(name="renamed", maxGpusAllowed=0)["maxGpusAllowed"] == 0

    function, details = team.register(), team.details()
    assert (details["name"], details["clientIds"], details["currentNumberFunctions"]) == ("renamed", ["its-ci"], 1)
    assert encode_credentials("me:hunter2") not in str(details)
    (system,) = details["registryCredentials"]
    assert system["provisionedBy"] == "SYSTEM"
    refused(plane.http.delete(f"{team.path}/registry-credentials/{system['registryCredentialId']}"), 400, "account")

    refused(plane.http.delete(team.path), 400, "owns a function")
    ok(team.ask("DELETE", f"/v2/nvcf/{function}"), 204)
    ok(plane.http.delete(team.path), 204)
    for path in (team.path, f"{team.path}/functions", f"/v1/nvct/accounts/{team.id}/tasks", "/v2/nvcf/clients/its-ci"):
        reason = f"There is no account {team.id}" if team.id in path else "There is no such client"
        assert refused(plane.http.get(path), 404, reason)["instance"] == path
    until(lambda: team.try_register().status_code == 403)
    recreated = Team(plane, team.id).details()
    assert (recreated["registryCredentials"], recreated["clientIds"], "maxGpusAllowed" in recreated) == ([], [], False)


@pytest.mark.also_distributed
def test_deleting_an_account_that_has_a_task_is_refused_and_changes_nothing(plane):
    team = Team(plane, registryCredentials=[credential("both", "CONTAINER", "HELM")])
    cluster = FakeCluster(plane, authorizedNCAIds=[team.id], capacity=0)
    placement = {"gpu": cluster.gpu, "instanceType": f"T.{cluster.gpu}_1x"}
    _, used = (ok(team.ask("POST", TELEMETRIES, telemetry(types=["LOGS"])))["telemetry"] for _ in range(2))
    launch = {"name": "job", "containerImage": "example.com/job", "gpuSpecification": placement}
    task = ok(team.ask("POST", TASKS, launch | {"telemetries": telemetry_refs(used, "logs")}))["task"]
    before = team.details()
    refused(plane.http.delete(team.path), 400, "still has a task")
    assert team.details() == before
    ok(team.ask("DELETE", f"{TASKS}/{task['id']}"), 204)
    until(lambda: plane.http.delete(team.path).status_code == 204)


def test_functions_registered_before_an_account_is_created_count_toward_its_quota(plane):
    team = Team(plane, made=False)
    stored = [team.register(), team.register()]
    team = Team(plane, team.id, maxFunctionsAllowed=2)
    refused(team.try_register(), 400, "functions allowed: 2.")
    assert [ids_of(it) for it in ok(plane.http.get(f"{team.path}/functions"))["functions"]] == stored


@pytest.mark.also_distributed
def test_racing_requests_fill_each_quota_exactly(plane):
    team = Team(plane, maxFunctionsAllowed=4, maxTasksAllowed=3, maxRegistryCredentialsAllowed=2)
    cluster = FakeCluster(plane, authorizedNCAIds=[team.id], capacity=0)
    task = {"name": "job", "containerImage": "example.com/job"}
    task["gpuSpecification"] = {"gpu": cluster.gpu, "instanceType": f"T.{cluster.gpu}_1x"}
    first = ok(team.try_register())["function"]
    for capacity, request in [
        (3, lambda n: team.try_register(first["id"] if n % 2 else None)),
        (3, lambda n: team.ask("POST", TASKS, task)),
        (2, lambda n: plane.http.post(f"{team.path}/registry-credentials", json=credential(f"n{n}"))),
    ]:
        responses = list(plane.threads.map(request, range(10)))
        assert Counter(it.status_code for it in responses) == {200: capacity, 400: 10 - capacity}
        assert all("Reached or exceeded the max limit" in it.text for it in responses if it.status_code == 400)
    (usage,) = ok(plane.http.get(f"/v1/nvct/accounts/{team.id}/usage/gpus"))["gpus"]
    assert (usage["currentMaxUsage"], usage["placements"][0]["cluster"]) == (3, cluster.name)
    ok(team.ask("DELETE", f"/v2/nvcf/{ids_of(first)}"), 204)
    ok(team.try_register())


def test_two_accounts_share_a_function_exhaust_a_quota_and_have_it_raised(plane):
    owner, guest = Team(plane, maxFunctionsAllowed=1), Team(plane, maxFunctionsAllowed=1)
    (local,) = (it for it in ok(plane.http.get("/v1/accounts/nvcf-default/clusters")) if it["clusterName"] == "local")
    authorization = {"authorizedNCAIds": [*local["authorizedNCAIds"], owner.id]}
    ok(plane.http.patch(f"/v1/accounts/nvcf-default/clusters/{local['clusterId']}", json=authorization))
    program = {name: plane.probe().registered[name] for name in ("containerImage", "containerArgs", "inferenceUrl")}
    refused(owner.ask("POST", "/v2/nvcf/functions", CONTAINER | program), 403, "run_process")
    function = ids_of(ok(plane.http.post(f"{owner.path}/functions", json=CONTAINER | program))["function"])
    ok(owner.ask("POST", f"/v2/nvcf/deployments/{function}", {"deploymentSpecifications": [CPU]}))
    until(lambda: ok(plane.http.get(f"{owner.path}/deployments"))["deployments"][0]["functionStatus"] == "ACTIVE")

    def call():
        return guest.ask("POST", f"/v2/nvcf/pexec/{function}", {}).status_code

    assert call() == 404
    ok(owner.ask("PATCH", f"/v2/nvcf/authorizations/{function}/add", {"authorizedParty": {"ncaId": guest.id}}))
    until(lambda: call() == 200)
    refused(plane.http.delete(guest.path), 400, "shared with it")

    guest.register()  # A function that is shared with the account does not count toward its quota.
    for team in (owner, guest):
        quota_message = (
            f"Account '{team.id}': Reached or exceeded the max limit for the number of functions allowed: 1."
        )
        refused(team.try_register(), 400, quota_message)
        refused(team.ask("PATCH", team.path, {"maxFunctionsAllowed": 2}), 403, "This needs the scope account_setup")
        team.limit(maxFunctionsAllowed=2)
        team.register()
    assert call() == 200
    (instance,) = ok(owner.ask("GET", f"/v2/nvcf/{function}"))["function"]["activeInstances"]
    ok(plane.http.delete(f"/v2/nvcf/instances/{instance['instanceId']}"))
    (entry,) = owner.audit(limit=1)["entries"]
    assert (entry["operation"], entry["subject"], entry["status"]) == ("terminate_instance", "ncp", 200)
    ok(owner.ask("DELETE", f"/v2/nvcf/{function}"), 204)


@pytest.mark.slow
@pytest.mark.also_distributed
def test_functions_and_tasks_share_the_gpu_quota_which_can_be_raised_and_lowered(plane):
    team = Team(plane, maxGpusAllowed=3)
    cluster = FakeCluster(plane, authorizedNCAIds=[team.id], capacity=8)
    placement = {"gpu": cluster.gpu, "instanceType": f"T.{cluster.gpu}_2x"}
    deployment = f"/v2/nvcf/deployments/{team.register()}"
    ok(team.ask("POST", deployment, {"deploymentSpecifications": [placement | {"minInstances": 2, "maxInstances": 3}]}))
    until(lambda: "holds 2 of the 3 GPUs that its quota allows (maxGpusAllowed)" in team.ask("GET", deployment).text)
    assert len(cluster.assignments()) == 1
    (usage,) = ok(plane.http.get(f"{team.path}/usage/gpus"))["gpus"]
    assert (usage["gpu"], usage["currentMinUsage"], usage["currentMaxUsage"]) == (cluster.gpu, 2, 3)

    team.limit(maxGpusAllowed=4)
    until(lambda: len(cluster.assignments()) == 2)
    task = ok(
        team.ask("POST", TASKS, {"name": "job", "containerImage": "example.com/job", "gpuSpecification": placement})
    )
    until(lambda: "holds 4 of the 4" in team.ask("GET", f"{TASKS}/{task['task']['id']}").text)
    team.limit(maxGpusAllowed=0)
    throughout(2, lambda: len(cluster.assignments("PENDING")) == 2)
    team.limit(maxGpusAllowed=6)
    until(lambda: len(cluster.assignments()) == 3)


@pytest.mark.also_distributed
def test_audit_log_records_every_write_of_every_service_without_bodies(plane):
    team = Team(plane)
    secrets = [{"name": "password", "value": "hunter2"}]
    created = ok(team.ask("POST", "/v2/nvcf/functions?note=hunter2", CONTAINER | {"secrets": secrets}))["function"]
    ok(team.ask("GET", "/v2/nvcf/functions"))
    refused(team.ask("POST", f"/v2/nvcf/pexec/{ids_of(created)}"), 404, "does not exist or is not deployed")
    refused(team.ask("POST", TASKS, {}), 400, "name: Field required")
    refused(
        team.ask("DELETE", f"{ACCOUNTS}/nvcf-default/{ids_of(created)}"),
        403,
        "This needs a token with the scope admin:delete_function",
    )
    refused(plane.http.post(f"/v1/accounts/{team.id}/clusters", json={}), 400, "clusterGroupName: Field required")
    ok(plane.http.delete(f"{team.path}/{ids_of(created)}"), 204)

    entries = team.audit()["entries"]
    assert [(it["service"], it["subject"], it["method"], it["path"], it["status"]) for it in reversed(entries)] == [
        ("api", "ncp", "POST", team.path, 200),
        ("apikeys", "ncp", "POST", "/v1/keys", 200),
        ("api", "ci", "POST", "/v2/nvcf/functions", 200),
        ("tasks", "ci", "POST", TASKS, 400),
        ("api", "ci", "DELETE", f"{ACCOUNTS}/nvcf-default/{ids_of(created)}", 403),
        ("icms", "ncp", "POST", f"/v1/accounts/{team.id}/clusters", 400),
        ("api", "ncp", "DELETE", f"{team.path}/{ids_of(created)}", 204),
    ]
    assert (entries[4]["ids"], entries[4]["subjectNcaId"]) == (
        {key: created[key] for key in ("id", "versionId")},
        team.id,
    )
    assert "hunter2" not in str(entries)
    assert team.key["value"] not in str(entries)
    assert [it["via"] for it in entries[4:6]] == [f"nvapi-{'*' * 10}{team.key['value'][-3:]}", tokens.ISSUER]

    first = team.audit(limit=4)
    assert first["entries"] + team.audit(limit=4, cursor=first["cursor"])["entries"] == entries
    assert team.audit(service="tasks")["entries"] == [entries[3]]
    assert team.audit(**{"from": entries[3]["time"], "to": entries[1]["time"]})["entries"] == entries[2:4]
    refused(plane.http.get(f"{team.path}/audit", params={"cursor": "1"}), 400, "cursor")


def test_every_admin_write_appears_in_an_audit_log_that_can_be_listed(plane):
    def latest(path, count):
        entries = ok(plane.http.get(f"{path}/audit", params={"limit": count}))["entries"]
        return [(it["method"], it["path"], it["status"]) for it in reversed(entries)]

    team = Team(plane, adminClientId="ci/of/a-team")
    assert ok(plane.http.get("/v2/nvcf/clients/ci%2Fof%2Fa-team"))["client"]["ncaId"] == team.id
    ok(plane.http.delete(team.path), 204)
    refused(plane.http.post(team.path, json={}), 400, "name: Field required")
    ok(plane.anonymous.post("/v1/admin/keys", headers=plane.bootstrap | {"Key-Owner-Account": team.id}))
    team_writes = [("POST", "/v1/keys", 200), ("DELETE", team.path, 204), ("POST", team.path, 400)]
    assert latest(team.path, 3) == team_writes
    assert latest("/v2/nvcf", 4) == [*team_writes, ("POST", "/v1/admin/keys", 200)]
    refused(plane.http.get(f"{ACCOUNTS}/a%3Fb/audit"), 404, "There is no account a?b.")


@pytest.mark.slow
def test_write_is_refused_if_it_cannot_be_audited(tmp_path):
    with Up(tmp_path) as up, closing(sqlite3.connect(up.data_dir / "store.db", timeout=DEADLINE)) as store:
        store.execute("ALTER TABLE api_audit_entry RENAME TO elsewhere")
        refused(up.plane.http.post("/v2/nvcf/functions", json=CONTAINER), 503, "store")
        assert ok(up.plane.http.get("/v2/nvcf/functions")) == {"functions": []}
