"""Tests that a host loses its access when its cluster is deleted or its key is replaced."""

import asyncio
import shlex
from contextlib import AsyncExitStack

import httpx2 as httpx
import pytest
from grpc import StatusCode

from fnplane_core.bus.memory import MemoryBus
from fnplane_core.bus.nats import NatsBus
from fnplane_core.clients.credentials import fixed_credential
from fnplane_core.clients.icms import IcmsClient
from fnplane_core.clients.registration import HostIdentity
from fnplane_core.identity import tokens
from fnplane_core.loops import background
from fnplane_invocation.pipeline.trusted_workers import TrustedWorkerCache
from fnplane_relay.protocol import frames, subjects
from tests.support.bus_credentials import worker_credentials
from tests.support.commands import fnplane
from tests.support.fake_agent import FakeCluster, jwks_of
from tests.support.grpc_helpers import GrpcClient, grpc_function, grpc_url, rpc_error
from tests.support.plane import bearer, ok, refused
from tests.support.polling import LONG_POLL_SECONDS, start_long_pending_call
from tests.support.tasks import Task
from tests.support.waiting import DEADLINE, eventually, until


@pytest.mark.also_distributed
def test_assertions_survive_a_key_rotation_but_not_a_key_replacement(plane):
    cluster = FakeCluster(plane)
    function, instance = cluster.run({"secrets": [{"name": "A", "value": "x"}]})
    placement = {"gpu": cluster.gpu, "instanceType": f"T.{cluster.gpu}_1x"}
    Task(plane, {"containerImage": "registry.example/job", "gpuSpecification": placement})
    (job,) = until(lambda: cluster.assignments("PENDING"))

    def assertions():
        paths = [f"{instance['instanceId']}/assertions/secrets", f"{job['instanceId']}/assertions/task"]
        return [ok(cluster.ask("POST", f"/instances/{it}"))["token"] for it in paths]

    def statuses(secrets, task):
        headers = {"host": "ess.example", "x-ess-namespace": "nvcf", "x-ess-token": secrets}
        read = plane.anonymous.get(f"/v1/{instance['launch']['secretsPath']}", headers=headers)
        report = plane.anonymous.post("/v1/nvct/worker/news", json={}, headers=bearer(task))
        return read.status_code, report.status_code

    def replace_key(credential, **more):
        cluster.key = tokens.new_signing_key()
        body = {"jwks": jwks_of(cluster.key)} | more
        ok(plane.anonymous.put(f"/v1/nvca/clusters/{cluster.id}/jwks", json=body, headers=bearer(credential)))

    old = assertions()
    replace_key(cluster.token())
    replace_key(plane.token, keepInstances=True)
    ok(plane.http.put(f"/v1/nvca/clusters/{cluster.id}/jwks", json={"jwks": jwks_of(cluster.key)}))
    assert (statuses(*old), cluster.view()["status"]) == ((200, 200), "READY")

    replace_key(plane.token)
    assert statuses(*old) == (401, 401)
    assert "no agent has used the new one" in cluster.view()["trouble"]
    (stopping,) = until(lambda: cluster.assignments("TERMINATING"))
    # Only the function's instance is stopped. The task keeps running.
    assert stopping["instanceId"] == instance["instanceId"]
    until(lambda: any("was replaced" in it["message"] for it in function.events("Terminating")))
    new = assertions()
    assert (statuses(*new), cluster.view()["status"]) == ((200, 200), "READY")

    refused(plane.http.delete(cluster.path), 409, "still has")
    replace_key(plane.token)  # A host that keeps calling the API cannot block the deletion.
    ok(plane.http.delete(cluster.path))
    assert statuses(*new) == (401, 401)


class RogueWorker:
    """A fake worker that stays connected to the bus, and records the frames that are sent to it."""

    def __init__(self, distributed, identity, function):
        self.address, token = worker_credentials(distributed.plane, identity, function)
        self.bus, self.frames, self.probe_count = (
            NatsBus(distributed.nats.url, name="test", token=fixed_credential(token)),
            [],
            0,
        )
        self.bus.subscribe(subjects.to_worker(self.address._replace(boot="*"), "*"), self.frames.append)

    def compete(self):
        """Make this fake worker compete for the function's calls.

        From now on, it tells each `invocation` replica that asks for capacity that it can run 1,000 calls at once.
        """
        self.frames.clear()
        self.bus.subscribe(subjects.probe(self.address.version, "*"), self._respond_to_probe)

    def _respond_to_probe(self, message):
        self.probe_count += 1
        status = frames.encode(frames.WorkerStatus(True, 1000, {}))
        self.bus.publish(subjects.to_dispatcher(subjects.last_token(message.subject), self.address), status)
        self.bus.publish(subjects.announcement(self.address), status)


@pytest.mark.real
async def test_a_host_that_keeps_its_connections_gets_no_call_once_its_key_is_replaced_or_it_is_deleted(distributed):
    plane, replicas, thread = distributed.plane, distributed.replicas["invocation"], asyncio.to_thread
    agent = distributed.add_host("suspect")
    identity = HostIdentity.decode(agent.settings["cluster_key"])
    function = plane.probe(inferenceUrl="/hold").deploy(clusters=["suspect"], maxRequestConcurrency=4)
    streaming = grpc_function(plane).deploy(clusters=["suspect"])

    async def statuses(seconds):
        options = {"headers": {"nvcf-poll-seconds": str(seconds)}, "timeout": seconds + DEADLINE}
        calls = [thread(function.call, f"{it.url}/inspect", **options) for it in replicas]
        return [response.status_code for response in await asyncio.gather(*calls)]

    async with AsyncExitStack() as stack:
        stack.callback(plane.clear)
        rogue = RogueWorker(distributed, identity, function)
        stack.push_async_callback(rogue.bus.close)
        await rogue.bus.connected()
        caller = stack.enter_context(GrpcClient(grpc_url(replicas[0]), streaming))
        await thread(caller.unary("Inspect").result)
        assert await statuses(DEADLINE) == [200, 200]
        held = await thread(start_long_pending_call, function, LONG_POLL_SECONDS)
        await eventually(lambda: rogue.frames)

        # This simulated replica is on a bus of its own, so it misses every notice.
        icms_url = httpx.URL(distributed.replicas["icms"][0].url)

        async def to_icms(request):
            request.url = request.url.copy_with(host=icms_url.host, port=icms_url.port)

        http = httpx.AsyncClient(event_hooks={"request": [to_icms]}, trust_env=False, timeout=DEADLINE)
        await stack.enter_async_context(http)
        isolated = TrustedWorkerCache(IcmsClient(http, fixed_credential(plane.token)), own_bus := MemoryBus())
        await isolated.check()
        await stack.enter_async_context(background(isolated.run("cut-off")))
        bounces = []
        own_bus.subscribe(subjects.to_worker(rogue.address, "*"), lambda _: None)
        own_bus.subscribe("bounce", bounces.append)

        def is_blocked():
            isolated.bus.publish(subjects.to_worker(rogue.address, "cut-off"), b"call", "bounce")
            return bounces

        replacing = ("cluster", "register", "suspect", "--server", distributed.url, "--replace-key")
        new_key = shlex.split((await thread(fnplane, *replacing, token=plane.token)).stdout)[0].partition("=")[2]
        rogue.compete()
        began = len(function.journal("began"))
        replicas[1].kill()
        await thread(distributed.until_ready, replicas[1].start())
        session_call = caller.unary("Inspect", timeout=2)
        assert await statuses(0) == [504, 504]
        assert (await thread(function.poll, held, 0)).status_code == 504
        assert (await thread(rpc_error, session_call.result)).code() is StatusCode.DEADLINE_EXCEEDED
        assert (len(function.journal("began")), bool(function.pids())) == (began, True)
        await eventually(is_blocked)

        function.touch("go")
        agent.kill()
        agent.settings["cluster_key"] = new_key
        agent.start()
        assert await statuses(2 * DEADLINE) == [200, 200]
        assert rogue.probe_count
        assert rogue.frames == []

        # A worker's bus credentials outlive its instance, so a deleted cluster can hold some although it had no
        # instances.
        await thread(until, lambda: len(function.instances()) == 1)
        later_rogue = RogueWorker(distributed, HostIdentity.decode(new_key), function)
        stack.push_async_callback(later_rogue.bus.close)
        await later_rogue.bus.connected()
        function.undeploy()
        await thread(ok, plane.http.delete(streaming.path), 204)
        path = f"/v1/accounts/nvcf-default/clusters/{identity.cluster_id}"
        await thread(until, lambda: plane.http.delete(path).status_code == 200)
        agent.kill()
        later_rogue.compete()
        await thread(function.deploy, clusters=["local"])
        assert await statuses(DEADLINE) == [200, 200]
        assert later_rogue.frames == rogue.frames == []
