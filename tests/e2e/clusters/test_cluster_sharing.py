"""Tests that an account must accept another account's cluster before its instances are placed there.

An admin's approval of the cluster also suffices, unless the account has withdrawn its consent.
"""

import json

from fnplane.client import Client
from fnplane_core.identity import tokens
from tests.support.commands import Up, fnplane
from tests.support.fake_agent import ACCOUNT, FakeCluster, jwks_of, registration
from tests.support.identity_provider import IdentityProvider
from tests.support.plane import CONTAINER, bearer, ok, refused
from tests.support.teams import Team
from tests.support.waiting import until


def test_tenants_cluster_gets_no_instances_without_consent_or_an_admins_approval(tmp_path):
    with IdentityProvider() as provider:
        provider.keys = [tokens.new_signing_key()]
        issuer_settings = {"audience": "fnplane", "jwks_url": f"{provider.url}/keys", "scopes": ["cluster-management"]}
        issuers = [issuer_settings | {"issuer": f"urn:{account}", "account": account} for account in ("lab", ACCOUNT)]
        with Up(tmp_path, trusted_issuers=json.dumps(issuers)) as up:
            Team(up.plane, "lab")
            owner, member = (provider.token(iss=it["issuer"], scope="cluster-management") for it in issuers)
            check_offers_and_consent(up.plane, bearer(owner), member)


def check_offers_and_consent(plane, owner, member):
    def as_owner(method, path, body):
        return plane.anonymous.request(method, path, json=body, headers=owner)

    def is_listed():
        paths = [f"/v1/si/accounts/{ACCOUNT}/{it}" for it in ("gpus", "clusters?includeAuthorizedClusters=true")]
        (listed,) = {cluster.gpu in plane.http.get(path).text for path in (*paths, "/v2/nvcf/clusterGroups")}
        return listed

    def consents():
        return {it.name: it.consent for it in client.cluster_offers()}

    def read_secrets():
        headers = {"host": "ess.example", "x-ess-namespace": "nvcf", "x-ess-token": assertion}
        return plane.anonymous.get(f"/v1/{instance['launch']['secretsPath']}", headers=headers)

    client = Client(plane.url, token=member)
    cluster = FakeCluster(plane, authorizedNCAIds=[])
    consent = f"/v1/accounts/{ACCOUNT}/clusterOffers/{cluster.id}/consent"
    refused(plane.http.put(consent), 404, "There is no cluster")

    registered = registration(tokens.new_signing_key(), authorizedNCAIds=["*"])
    ok(as_owner("POST", "/v1/accounts/lab/clusters", registered))
    for method, accounts in [("PATCH", ["*"]), ("PUT", [ACCOUNT])]:
        ok(as_owner(method, cluster.path, cluster.registration | {"authorizedNCAIds": accounts}))
        assert (is_listed(), cluster.view()["pendingNCAIds"]) == (False, accounts)
    ok(plane.http.put(cluster.path, json=cluster.view() | {"gpus": [], "region": "moved"}))
    assert consents() == {cluster.name: "PENDING", registered["clusterName"]: "PENDING"}
    refused(as_owner("PUT", consent, None), 403, "Only an admin can act for another account")
    reservation = {"ncaId": ACCOUNT, "gpuType": cluster.gpu, "reservedGpuCount": 1}
    refused(as_owner("POST", f"{cluster.path}/reservations", reservation), 400, "has not accepted")
    refused(
        plane.register(CONTAINER).try_deploy(gpu=cluster.gpu, instanceType=f"T.{cluster.gpu}_1x"),
        400,
        "no cluster offers this gpu",
    )

    accepted = fnplane("cluster", "accept", cluster.name, "--yes", server=plane.url, token=member)
    assert "of account lab" in accepted.stdout + accepted.stderr, accepted
    assert is_listed()
    ok(as_owner("POST", f"{cluster.path}/reservations", reservation))
    function, instance = cluster.run({"secrets": [{"name": "A", "value": "x"}]})
    function.until_status("ACTIVE")
    assert instance["isForeign"]
    secrets = f"/instances/{instance['instanceId']}/assertions/secrets"
    assertion = ok(cluster.ask("POST", secrets))["token"]
    ok(read_secrets())

    (offer,) = (it for it in client.cluster_offers() if it.id == cluster.id)
    assert client.withdraw_from_cluster(offer).consent == "WITHDRAWN"
    refused(cluster.ask("POST", secrets), 404, "withdrawn")
    refused(read_secrets(), 401, "no longer open to the account")
    assert ok(plane.http.get(f"{cluster.path}/reservations"))["reservations"] == []
    cluster.report(until(lambda: cluster.assignments("TERMINATING"))[0], "ENDED")
    until(lambda: f"fnplane cluster accept {cluster.id}" in function.health_error())
    # The account's refusal overrides an admin's approval.
    ok(plane.http.patch(cluster.path, json={"authorizedNCAIds": ["*"]}))
    assert (cluster.assignments(), is_listed()) == ([], False)

    ok(as_owner("PATCH", cluster.path, {"authorizedNCAIds": []}))
    ok(as_owner("PATCH", cluster.path, {"authorizedNCAIds": ["*"]}))
    assert consents()[cluster.name] == "PENDING"
    refused(read_secrets(), 401, "no longer open to the account")
    ok(plane.http.patch(cluster.path, json={"authorizedNCAIds": [ACCOUNT]}))
    assert consents()[cluster.name] == "APPROVED"
    until(lambda: cluster.assignments("PENDING"))

    (local,) = (it for it in client.clusters() if it.name == "local")
    ok(plane.http.patch(f"/v1/accounts/{ACCOUNT}/clusters/{local.id}", json={"authorizedNCAIds": ["lab"]}))
    keys = {"jwks": jwks_of(tokens.new_signing_key())}
    refused(plane.anonymous.put(f"/v1/nvca/clusters/{local.id}/jwks", json=keys, headers=bearer(member)), 403, "admin")
    client.close()
