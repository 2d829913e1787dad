"""Tests of cluster registration, capacity listings, GPU reservations and instance termination."""

import json

import pytest
from joserfc.jwk import KeySet

from fnplane_core.clients.registration import HostIdentity
from fnplane_core.identity import tokens
from fnplane_core.identity.clusters import HOST_ISSUER, sign_host_token
from tests.support.commands import Up, error_line, fnplane
from tests.support.fake_agent import ACCOUNT, FakeCluster, jwks_of, registration
from tests.support.identity_provider import IdentityProvider
from tests.support.plane import bearer, in_days, ok, refused
from tests.support.teams import Team
from tests.support.waiting import until

CLUSTERS = "/v1/accounts/lab/clusters"


def assignments(plane, cluster_id, token):
    return plane.anonymous.get(f"/v1/agent/clusters/{cluster_id}/assignments", headers=bearer(token))


@pytest.mark.also_distributed
def test_a_cluster_is_registered_once_listed_and_deleted(plane):
    body = registration(tokens.new_signing_key())
    ids = ok(plane.http.post(CLUSTERS, json=body))
    refused(plane.http.post(CLUSTERS, json=body), 400, "already exists")
    refused(plane.http.post(CLUSTERS, json=body | {"clusterName": "another"}), 409, "jwks")
    cluster = ok(plane.http.get(f"{CLUSTERS}/{ids['clusterId']}"))
    assert cluster.items() >= (ids | {"status": "NOT_READY", "region": "us-west-1"}).items()
    assert cluster in ok(plane.http.get("/v1/si/accounts/lab/clusters"))
    refused(plane.http.get(f"/v1/accounts/other/clusters/{ids['clusterId']}"), 404, "There is no cluster")
    refused(plane.http.delete(f"/v1/accounts/other/clusters/{ids['clusterId']}"), 409, "belongs to another account")
    ok(plane.http.delete(f"{CLUSTERS}/{ids['clusterId']}"))
    refused(plane.http.delete(f"{CLUSTERS}/{ids['clusterId']}"), 404, "There is no cluster")
    assert ok(plane.http.post(CLUSTERS, json=body))["clusterId"] != ids["clusterId"]


@pytest.mark.parametrize(
    "fields",
    [
        {"clusterName": "Upper"},
        {"ncaId": "other"},
        {"cloudProvider": "HOME"},
        {"clusterSource": "hand-made"},
        {"oidcIssuer": ""},
        {"gpus": [{"name": "H100"}]},
        {"jwks": jwks_of(tokens.new_signing_key()) + " " * 65_536},
        {"jwks": "{}"},
        {"jwks": '{"keys": [7]}'},
        {"jwks": json.dumps(KeySet([tokens.new_signing_key()]).as_dict(private=True))},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_invalid_registration_is_refused_with_the_field_name(plane, fields):
    refused(plane.http.post(CLUSTERS, json=registration(tokens.new_signing_key(), **fields)), 400, *fields)


def test_a_private_rsa_key_is_refused_without_being_imported(plane):
    jwks = json.dumps({"keys": [{"kty": "RSA", "n": "_" * 8000, "e": "AQAB", "d": "_" * 8000}]})
    response = plane.http.post(CLUSTERS, json=registration(tokens.new_signing_key(), jwks=jwks))
    refused(response, 400, "must hold only public keys")


@pytest.mark.slow
def test_only_an_admin_registers_more_than_100_clusters_for_an_account(tmp_path):
    def register(client, headers=None):
        return client.post(CLUSTERS, json=registration(tokens.new_signing_key()), headers=headers)

    with IdentityProvider() as provider:
        provider.keys = [tokens.new_signing_key()]
        issuer = {"issuer": "urn:lab", "account": "lab", "audience": "fnplane", "jwks_url": f"{provider.url}/keys"}
        with Up(tmp_path, trusted_issuers=json.dumps([issuer | {"scopes": ["cluster-management"]}])) as up:
            Team(up.plane, "lab")
            client, owner = up.plane.anonymous, bearer(provider.token(iss="urn:lab", scope="cluster-management"))
            ids = [ok(register(client, owner))["clusterId"] for _ in range(100)]
            refused(register(client, owner), 400, "Only an admin can register more")
            ok(client.delete(f"{CLUSTERS}/{ids[0]}", headers=owner))
            ok(register(client, owner))
            ok(register(up.plane.http))


def test_registration_gets_412_in_the_same_cases_as_in_nvcf(plane):
    for fields in [{"clusterName": "x" * 33}, {"gpus": [{"name": "H100"}], "capabilities": ["DynamicGPUDiscovery"]}]:
        refused(
            plane.http.post(CLUSTERS, json=registration(tokens.new_signing_key(), **fields)), 412, next(iter(fields))
        )


@pytest.mark.also_distributed
def test_racing_registrations_never_share_keys(plane):
    key = tokens.new_signing_key()
    responses = plane.threads.map(lambda _: plane.http.post(CLUSTERS, json=registration(key)), range(4))
    assert sorted(response.status_code for response in responses)[1:] == [409] * 3


def test_a_cluster_registered_without_keys_admits_no_agent_until_it_has_some(plane):
    key = tokens.new_signing_key()
    id = ok(plane.http.post(CLUSTERS, json=registration(key, jwks=None, oidcIssuer=None)))["clusterId"]
    refused(assignments(plane, id, sign_host_token(key, id)), 401, "keys do not match")
    refused(plane.http.put(f"/v1/nvca/clusters/{id}/jwks", json={"jwks": jwks_of(key)}), 400, "oidcIssuer")
    ok(plane.http.put(f"/v1/nvca/clusters/{id}/jwks", json={"jwks": jwks_of(key), "oidcIssuer": HOST_ISSUER}))
    ok(assignments(plane, id, sign_host_token(key, id)))
    assert ok(plane.http.get(f"{CLUSTERS}/{id}"))["status"] == "NOT_READY"


@pytest.mark.also_distributed
def test_an_update_cannot_shut_out_an_account_that_has_instances(plane):
    cluster = FakeCluster(plane, capabilities=["DynamicGPUDiscovery"], clusterSource="helm-managed")
    cluster.run()
    changes = {"region": "eu-west-1", "customAttributes": ["fast"], "clusterSource": "helm-managed"}
    refused(plane.http.put(cluster.path, json=cluster.registration | {"authorizedNCAIds": []}), 409, ACCOUNT)
    refused(plane.http.delete(cluster.path), 409, "instances")
    assert ok(plane.http.put(cluster.path, json=cluster.registration | changes | {"clusterName": "new"})) == b""
    view = cluster.view()
    assert view.items() >= (changes | {"clusterName": cluster.name, "capabilities": ["DynamicGPUDiscovery"]}).items()
    assert view["gpuUsage"] == {cluster.gpu: {"capacity": 4, "allocated": 1, "available": 3}}

    def listed(**flags):
        return [it["clusterId"] for it in ok(plane.http.get(f"/v1/accounts/{ACCOUNT}/clusters", params=flags))]

    assert cluster.id not in listed()
    assert cluster.id in listed(includeAuthorizedClusters=True, includeNonByocInAuthorizedClusters=True)
    assert ok(plane.http.get("/v1/si/accounts/lab/clusterVersions")) == {}


@pytest.mark.also_distributed
def test_listings_show_what_an_account_can_start_and_what_it_uses(plane):
    west = FakeCluster(plane, attributes=["HostIsolation", "SOC2 Compliant"])
    east = FakeCluster(plane, gpu=west.gpu, capacity=1, region="us-east-1")
    FakeCluster(plane, gpu=west.gpu, authorizedNCAIds=[])
    west.run(regions=["us-west-1"])
    west.deploy(clusters=[east.name])
    until(east.assignments)

    def listing(name, **filters):
        return ok(plane.http.get(f"/v1/si/accounts/{ACCOUNT}/{name}", params={"gpus": west.gpu} | filters))

    assert listing("gpus") == {"gpus": [west.gpu]}
    assert listing("regions") == {"regions": ["us-east-1", "us-west-1"]}
    assert listing("attributes") == {"attributes": ["SOC2 Compliant"]}
    assert listing("clusterNames", regions="a,us-east-1") == {"clusterNames": [east.name]}
    assert listing("clusterNames", capacityValidation=True) == {"clusterNames": [west.name]}
    assert listing("clusterNames", backends=east.name, attributes="SOC2 Compliant") == {"clusterNames": []}
    types = listing("instanceTypes")[west.gpu]
    assert [(it["gpuCount"], it["availableCapacity"], it["defaultable"]) for it in types] == [
        (1, 3, True),
        (2, 1, False),
    ]
    assert len(listing("instanceTypes", instanceType=types[1]["name"])[west.gpu]) == 1
    assert west.name in [group["name"] for group in listing("clusterGroups")["clusterGroups"]]
    ((used,),) = [it["instances"] for it in listing("gpu/usage")["Gpus"] if it["gpuName"] == west.gpu]
    assert {it["regionName"]: it["clusters"][0]["status"] for it in used["regions"]} == {
        "us-east-1": {"activeInstances": 0, "pendingInstances": 1},
        "us-west-1": {"activeInstances": 1, "pendingInstances": 0},
    }


def test_multi_node_instance_type_is_listed_as_multi_and_hidden_from_containers(plane):
    cluster = FakeCluster(plane)
    types = [{"name": f"T.{cluster.gpu}_2x{nodes}", "gpuCount": count} for nodes, count in (("", 2), (".x2", 4))]
    cluster.offer(gpus=[{"name": cluster.gpu, "capacity": 4, "instanceTypes": types}])
    for use, expected in (("DEFAULT", ["SINGLE", "MULTI"]), ("CONTAINER", ["SINGLE"])):
        by_gpu, groups = (
            ok(plane.http.get(f"/v1/si/accounts/{ACCOUNT}/{name}", params={"instanceTypeUsage": use}))
            for name in ("instanceTypes", "clusterGroups")
        )
        ((gpu,),) = [it["gpus"] for it in groups["clusterGroups"] if it["name"] == cluster.name]
        assert [[it["nodeType"] for it in each] for each in (by_gpu[cluster.gpu], gpu["instanceTypes"])] == [
            expected
        ] * 2


@pytest.mark.also_distributed
def test_a_reservation_keeps_gpus_from_other_accounts_until_it_is_deleted(plane):
    cluster = FakeCluster(plane, capacity=2)
    path = f"{cluster.path}/reservations"

    def reserve(**fields):
        return plane.http.post(path, json={"gpuType": cluster.gpu.lower(), "reservedGpuCount": 2} | fields)

    refused(reserve(gpuType="B200"), 400, "gpuType")
    refused(reserve(ncaId="stranger"), 400, "ncaId")
    refused(reserve(reservedGpuCount=0), 400, "reservedGpuCount")
    refused(reserve(startTime=in_days(2), endTime=in_days(1)), 400, "endTime")
    won, *lost = sorted(
        plane.threads.map(lambda _: reserve(endTime=in_days(1)), range(3)), key=lambda it: it.status_code
    )
    assert [response.status_code for response in lost] == [409, 409]
    reservation, later = ok(won), ok(reserve(ncaId=ACCOUNT, startTime=in_days(2)))
    assert reservation.items() >= {"ncaId": "lab", "availableGpuCount": 2, "active": True}.items()
    assert ok(plane.http.get(path))["reservations"] == [reservation, later]
    assert later in ok(plane.http.get(f"/v1/accounts/{ACCOUNT}/reservations"))["reservations"]
    refused(plane.http.get(f"/v1/accounts/{ACCOUNT}/clusters/{cluster.id}/reservations"), 404, "There is no cluster")

    function = cluster.deploy()
    until(lambda: "has 0 free and 2 reserved for other accounts" in function.health_error())
    ok(plane.http.delete(f"{path}/{reservation['reservationId']}"))
    refused(plane.http.get(f"{path}/{reservation['reservationId']}"), 404, "has no reservation")
    until(cluster.assignments)


@pytest.mark.also_distributed
def test_a_chosen_instance_is_terminated_and_replaced(plane):
    function = plane.probe().deploy(minInstances=2, maxInstances=2)
    first, second = (it["instanceId"] for it in function.instances())

    def running():
        return {it["instanceId"] for it in function.instances("RUNNING")}

    for unknown in ("nonsense", f"{first}9"):
        refused(plane.http.delete(f"/v2/nvcf/instances/{unknown}"), 404, "There is no such instance")
    refused(plane.http.delete(f"/v1/si/accounts/lab/instances/{first}"), 404, "There is no such instance")
    assert ok(plane.http.delete(f"/v2/nvcf/instances/{first}")) == b""
    until(lambda: len(running() - {first}) == len(function.pids()) == 2)
    (terminating,) = ok(plane.http.delete(f"/v1/si/accounts/{ACCOUNT}/instances/{second}"))["TerminatingInstances"]
    assert (terminating["InstanceId"], terminating["PreviousState"]["Code"], terminating["CurrentState"]["Name"]) == (
        second,
        16,
        "shutting-down",
    )
    until(lambda: len(running() - {first, second}) == 2)


@pytest.mark.slow
def test_the_command_registers_a_host_and_can_replace_its_key(embedded):
    def register(*options):
        return fnplane("cluster", "register", "box", "--data-dir", embedded.data_dir, "--account", "lab", *options)

    def identity(result):
        setting, _, command = result.stdout.partition(" ")
        assert command.startswith("fnplane agent --runtime process --server http://localhost:")
        return HostIdentity.decode(setting.removeprefix("FNPLANE_CLUSTER_KEY="))

    first = register()
    assert "--bus spawn" in first.stderr
    assert "--replace-key" in error_line(register())
    old, new = identity(first), identity(register("--replace-key"))
    assert old.cluster_id == new.cluster_id
    refused(
        assignments(embedded.plane, old.cluster_id, sign_host_token(old.key, old.cluster_id)),
        401,
        "keys do not match the registered ones",
    )
    ok(assignments(embedded.plane, new.cluster_id, sign_host_token(new.key, new.cluster_id)))
    assert "--bus spawn" in error_line(
        fnplane(
            "agent",
            "--runtime",
            "process",
            "--server",
            embedded.plane.url,
            "--data-dir",
            embedded.directory / "agent",
            cluster_key=new.encode(),
        )
    )
