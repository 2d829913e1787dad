"""Tests of the distributed control plane while its backends or its replicas fail."""

import threading
from collections import Counter
from contextlib import closing, contextmanager

import httpx2 as httpx
import pytest

from tests.support.commands import Up, fnplane
from tests.support.distributed_stack import status_of
from tests.support.plane import CONTAINER, bearer, ok, refused
from tests.support.servers import NatsServer
from tests.support.sharing import share
from tests.support.teams import CALLER_SCOPES, Team
from tests.support.waiting import until

pytestmark = pytest.mark.real

SECRET = {"secrets": [{"name": "A", "value": "x"}]}


@pytest.fixture
def plane(distributed):
    yield distributed.plane
    for daemon in (*distributed.daemons, distributed.agent):
        # Restart whatever a failed test left stopped, so that later tests can pass.
        if daemon.process.poll() is not None:
            daemon.start()
    distributed.until_ready()
    distributed.plane.clear()


@contextmanager
def steady_calls(function):
    """Call a function continuously from three threads, and yield a `Counter` of the outcomes.

    The counter's key is the HTTP status for a success, and the response body for a failure. A few uncounted calls first
    warm each replica's caches.
    """
    statuses, done = Counter(), threading.Event()
    for _ in range(4):
        ok(function.call())

    def call():
        while not done.wait(0.02):
            response = function.call()
            statuses[response.status_code if response.is_success else response.text] += 1

    callers = [function.plane.threads.submit(call) for _ in range(3)]
    try:
        yield statuses
    finally:
        done.set()
    for caller in callers:
        caller.result()


def until_unready(distributed, *services):
    for replica in (replica for service in services for replica in distributed.replicas[service]):
        until(lambda replica=replica: status_of(f"{replica.url}/ready") == 503)
        assert status_of(f"{replica.url}/health") == 200
    assert status_of(f"{distributed.url}/health") == 503


@pytest.mark.restarts_cassandra
def test_store_outage_fails_management_with_503_but_not_calls(distributed, plane, cassandra_server):
    function = plane.probe().deploy()
    pids = function.pids()
    # After a slow start, `invocation` creates its tables on first use, which could fall between flush and crash.
    assert fnplane("migrate", "invocation", **distributed.settings).returncode == 0
    cassandra_server.save_schema()
    with steady_calls(function) as statuses:
        cassandra_server.stop()
        try:
            refused(plane.http.get("/v2/nvcf/functions"), 503, "Cassandra")
            refused(plane.http.post("/v2/nvcf/functions", json=CONTAINER), 503, "Cassandra")
            until_unready(distributed, "api", "apikeys", "icms", "ess")
        finally:
            cassandra_server.start()
        distributed.until_ready()
    assert statuses.keys() == {200}
    assert function.pids() == pids
    ok(plane.probe().deploy().call())


def test_sealed_vault_fails_secrets_and_tokens_with_503_but_not_calls(distributed, plane, vault_server):
    function = plane.probe(**SECRET).deploy()
    with steady_calls(function) as statuses:
        vault_server.seal()
        try:
            refused(plane.http.post("/v2/nvcf/functions", json=CONTAINER | SECRET | {"name": "sealed"}), 503, "sealed")
            refused(plane.anonymous.post("/v1/admin/keys", headers=bearer(distributed.bootstrap_secret)), 503, "sealed")
            until_unready(distributed, "apikeys", "ess")
        finally:
            vault_server.unseal()
    assert statuses.keys() == {200}
    assert '"sealed"' not in plane.http.get("/v2/nvcf/functions").text
    assert ok(plane.probe(**SECRET).deploy().call())["secrets"] == {"A": "x"}


def test_bus_outage_fails_calls_with_503_and_keeps_instances_running(distributed, plane):
    function = plane.probe().deploy()
    pids = function.pids()
    ok(function.call())
    distributed.nats.stop()
    try:
        until_unready(distributed, "invocation")
        refused(function.call(), 503, "The bus is down")
    finally:
        distributed.nats.start()
    distributed.until_ready()
    assert {ok(function.call())["pid"]} == pids
    assert len(function.journal("began")) == 2


def test_restarting_every_replica_in_turn_fails_no_call(distributed, plane):
    function = plane.probe().deploy(maxRequestConcurrency=2)
    with steady_calls(function) as statuses:
        for half in (0, 1):
            replicas = [replicas[half] for replicas in distributed.replicas.values() if len(replicas) == 2]
            for replica in replicas:
                replica.process.terminate()
            for replica in replicas:
                replica.until_stopped()
            ok(plane.probe(**SECRET).deploy().call())
            distributed.until_ready(*(replica.start() for replica in replicas))
    assert statuses.keys() == {200}
    assert len(function.journal("booted")) == 1


def test_a_key_revoked_through_one_replica_is_refused_by_all_and_stays_so(distributed, plane):
    function = plane.probe().deploy(maxRequestConcurrency=4)
    key = plane.key("invoke_function")
    headers = bearer(key["value"]) | {"function-id": function.id}
    frontends = [replica.url for replica in distributed.replicas["invocation"]]

    def statuses():
        return [plane.anonymous.post(f"{frontend}/inspect", headers=headers).status_code for frontend in frontends]

    assert statuses() == [200, 200]
    with closing(
        plane.anonymous.send(
            plane.anonymous.build_request("POST", f"{frontends[0]}/events", headers=headers), stream=True
        )
    ) as older:
        ok(
            plane.http.delete(f"{distributed.replicas['apikeys'][1].url}/v1/keys/{key['id']}", headers=key["headers"]),
            204,
        )
        until(lambda: statuses() == [403, 403], within=15)
        with pytest.raises(httpx.RemoteProtocolError, match="incomplete chunked read"):
            older.read()
    assert statuses() == [403, 403]


@pytest.fixture
def replica_without_notices(distributed, extra_replica):
    """The URL of an extra `invocation` replica that receives no change notifications from the other services.

    The replica is connected to a separate NATS server.
    """
    with NatsServer(distributed.nats.config) as bus:
        distributed.until_ready(replica := extra_replica("invocation", bus=bus.url))
        yield replica.url


def test_a_replica_that_missed_a_change_does_not_refuse_a_call_for_an_outdated_reason(plane, replica_without_notices):
    function, tenant = plane.probe(environment={"BOOT_GATE": "1"}), Team(plane, scopes=CALLER_SCOPES)

    def call(**credential):
        return plane.http.post(f"{replica_without_notices}/inspect", headers={"function-id": function.id} | credential)

    def until_deploying(**credential):
        # A lookup that takes over 1 s falls back to the cached routes, which refresh themselves only after 20 s.
        first = call(**credential)
        assert "DEPLOYING" in first.text or first.elapsed.total_seconds() >= 1, first.text
        refused(until(lambda: "DEPLOYING" in (it := call(**credential)).text and it, within=10), 404, "DEPLOYING")

    refused(call(), 404, "is not deployed")
    ok(function.try_deploy())
    until_deploying()
    refused(call(**tenant.headers), 404, "is not deployed")
    share(function, tenant.id)
    until_deploying(**tenant.headers)


def test_status_is_unknown_while_icms_is_down_and_calls_are_served(distributed, plane):
    function = plane.probe().deploy()
    settings = {"server": plane.url, "token": plane.token, "plane": ""}
    for replica in distributed.replicas["icms"]:
        replica.kill()
    try:
        ok(function.call())
        for arguments in (["list"], ["status", function.id], ["status", function.id, "--json"]):
            result = fnplane(*arguments, **settings)
            assert (result.returncode, "UNKNOWN" in result.stdout) == (0, True), result
    finally:
        for replica in distributed.replicas["icms"]:
            replica.start()
    distributed.until_ready()


def test_controllers_killed_mid_create_and_mid_delete_leave_no_orphan_or_duplicate(distributed, plane):
    staying, leaving = plane.probe(), plane.probe().deploy(minInstances=3, maxInstances=3)
    ok(staying.try_deploy(minInstances=6, maxInstances=6))
    leaving.undeploy()
    until(staying.instances)
    controllers = [*distributed.replicas["icms"], *distributed.replicas["api"], distributed.agent]
    for controller in controllers:
        controller.kill()
    for controller in controllers:
        controller.start()
    distributed.until_ready()

    staying.until_status("ACTIVE")
    until(lambda: not leaving.instances() and not leaving.pids(), within=120)
    assert len(staying.instances()) == len(staying.pids()) == 6
    until(
        lambda: ok(plane.http.get("/v1/accounts/nvcf-default/clusters"))[0]["gpuUsage"]["CPU"]["allocated"] == 6,
        within=120,
    )


def test_a_killed_agent_fails_its_calls_visibly_and_the_next_adopts_its_instances(distributed, plane):
    function = plane.probe().deploy()
    pids, call = function.pids(), function.call_soon("/hold")
    until(lambda: function.journal("began"))
    distributed.agent.kill()
    try:
        refused(call.result(), 500, "stopped responding")
    finally:
        distributed.agent.start()
    assert {ok(function.call())["pid"]} == pids
    assert len(function.journal("began")) == 2


def test_services_hold_only_their_own_scopes(distributed, plane):
    def grant(secret):
        form = {"grant_type": "client_credentials"}
        return plane.anonymous.post("/v1/oauth/token", data=form, auth=("autoscaler", secret))

    refused(grant("wrong"), 401, "its secret is missing or wrong")
    token = bearer(
        ok(grant((distributed.secrets / "autoscaler" / "fnplane_client_secret").read_text().strip()))["access_token"]
    )
    ok(plane.anonymous.get("/internal/v1/versions/above-minimum", headers=token | {"host": "sis.localhost"}))
    refused(plane.anonymous.get("/v2/nvcf/functions", headers=token), 403, "needs the scope list_functions")
    refused(
        plane.anonymous.get("/v1/functions/a/b", headers=token | {"x-ess-namespace": "nvcf"}),
        403,
        "needs the scope ess:secrets-consumer",
    )


def test_up_on_real_backends_waits_for_them(tmp_path, cassandra_server, vault_server):
    settings = {"store_keyspace_prefix": "up_", "vault_prefix": "up", "VAULT_TOKEN": vault_server.token}
    assert fnplane("migrate", "--store", cassandra_server.url, **settings).returncode == 0
    up = Up(tmp_path, "--store", cassandra_server.url, "--vault", vault_server.url, **settings)
    vault_server.seal()
    try:
        up.launch().until_output_matches("Starting is waiting: .*sealed")
    finally:
        vault_server.unseal()
    with up:
        assert ok(up.plane.probe(**SECRET).deploy().call())["secrets"] == {"A": "x"}
        up.stop()
    assert not (up.data_dir / "store.db").exists()
