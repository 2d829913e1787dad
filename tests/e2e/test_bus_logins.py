"""Tests of what a real NATS server allows agents and workers to do, after `icms` responds to its auth callout."""

import asyncio
from contextlib import AsyncExitStack
from uuid import uuid4

import pytest

from fnplane.hosts import HostIdentity
from fnplane_core.bus import logins
from fnplane_core.bus.nats import NatsBus
from fnplane_core.clients.credentials import fixed
from fnplane_core.errors import Unavailable
from fnplane_core.identity import tokens
from fnplane_core.identity.clusters import HOST_ISSUER, WORKER_SUBJECT, host_token
from fnplane_core.notices import ASSIGNMENTS_CHANGED, KEY_CHANGED
from fnplane_relay import subjects
from fnplane_relay.subjects import EVERY_WORKER, Address
from tests.e2e.plane import bearer, ok
from tests.waiting import eventually, until

pytestmark = pytest.mark.real


@pytest.fixture
def identity(separate):
    yield HostIdentity.decode(separate.agent.settings["cluster_key"])
    separate.plane.clear()


@pytest.fixture
async def connect(separate):
    async with AsyncExitStack() as stack:

        def connect(token=None, service=None):
            password = service and (separate.secrets / service / "fnplane_bus_password").read_text().strip()
            bus = NatsBus(separate.nats.url, name="test", token=token and fixed(token), user=service, password=password)
            stack.push_async_callback(bus.close)
            return bus

        yield connect


def worker_login(plane, identity, function):
    """Return a bus address and a NATS token for a worker of the function's first instance."""
    instance = function.instances()[0]["instanceId"]
    path = f"/v1/agent/clusters/{identity.cluster_id}/instances/{instance}/assertions/bus"
    granted = plane.anonymous.post(path, headers=bearer(host_token(identity.key, identity.cluster_id)))
    return Address(function.version_id, instance, "boot"), logins.WORKER + ok(granted)["token"]


async def heard(listener, speaker, patterns, forbidden, allowed):
    """Publish to the `forbidden` subjects and then to `allowed`, and return the subjects that the subscriber received.

    `allowed` is published last, so once it has arrived, no earlier message is still on its way.
    """
    subjects_heard = set()

    def record(message):
        if message.data == b"?":  # Ignore what the control plane's services publish on the same subjects.
            subjects_heard.add(message.subject)

    for pattern in patterns:
        listener.subscribe(pattern, record)
    await asyncio.gather(listener.connected(), speaker.connected())
    for subject in (*forbidden, allowed):
        speaker.publish(subject, b"?")
    await eventually(lambda: allowed in subjects_heard)
    return subjects_heard


async def test_a_worker_can_neither_read_nor_answer_the_calls_of_another(separate, identity, connect):
    plane = separate.plane
    ours, token = worker_login(plane, identity, plane.probe().deploy())
    victim = plane.probe().deploy()
    others = [worker_login(plane, identity, victim)[0], ours._replace(instance="sibling")]

    own = subjects.to_worker(ours, "d")
    patterns = [
        ">",
        "relay.>",
        subjects.to_worker(EVERY_WORKER, "*"),
        *(subjects.to_worker(it, "*") for it in others),
        own,
    ]
    theirs = [subjects.to_worker(other, "d") for other in others]
    assert await heard(connect(token), connect(service="api"), patterns, theirs, own) == {own}

    own = subjects.to_dispatcher("d", ours)
    theirs += [
        make(other) for other in others for make in (subjects.announcement, lambda it: subjects.to_dispatcher("d", it))
    ]
    theirs += [subjects.bounce("d", "call"), subjects.LOAD, KEY_CHANGED.subject("digest"), "_INBOX.x"]
    assert await heard(connect(service="api"), connect(token), [">"], theirs, own) == {own}
    ok(await asyncio.to_thread(victim.call))


async def test_an_agent_hears_only_its_own_cluster_and_says_nothing(identity, connect):
    agent, service = connect(logins.AGENT + await identity.token()), connect(service="api")
    own, other = ASSIGNMENTS_CHANGED.subject(identity.cluster_id), ASSIGNMENTS_CHANGED.subject(uuid4())
    patterns = [">", ASSIGNMENTS_CHANGED.subject("*"), other, subjects.LOAD_WANTED, own]
    assert await heard(agent, service, patterns, [other, subjects.LOAD_WANTED], own) == {own}

    for subject in (other, own):
        service.subscribe(subject, (said := []).append)
        await service.connected()
        agent.publish(subject, b"!")
        await agent.connected()
        service.publish(subject, b"after")
        await eventually(lambda said=said: any(message.data == b"after" for message in said))
        assert b"!" not in [message.data for message in said]


async def test_only_icms_sees_the_tokens_in_logins(identity, connect):
    seen = {service: [] for service in ("icms", "invocation")}
    for service, messages in seen.items():
        (bus := connect(service=service)).subscribe(logins.CALLOUT_SUBJECT, messages.append)
        await bus.connected()
    await connect(logins.AGENT + await identity.token()).connected()
    await eventually(lambda: seen["icms"])
    assert seen["invocation"] == []


async def test_strangers_and_the_workers_of_ended_instances_are_refused(separate, identity, connect):
    function = separate.plane.probe().deploy()
    _, ended = worker_login(separate.plane, identity, function)
    function.undeploy()
    until(lambda: not function.instances())
    forged = host_token(tokens.new_signing_key(), identity.cluster_id)

    pod = {"iss": HOST_ISSUER, "sub": WORKER_SUBJECT, "kubernetes.io": {"pod": {"name": "pod"}}}
    sidecars = [
        role + tokens.sign(identity.key, pod | {"aud": [f"{audience}:{identity.cluster_id}"]}, lifetime=600)
        for role in (logins.AGENT, logins.WORKER)
        for audience in ("nvcf-worker", "nvcf-icms")
    ]

    def is_refused(bus):
        try:
            bus.check()
        except Unavailable as error:
            return "authorization" in str(error).lower()
        pytest.fail("NATS accepted the connection.")

    for token in [None, "nonsense", logins.AGENT + forged, logins.WORKER + separate.plane.token, ended, *sidecars]:
        await eventually(lambda bus=connect(token): is_refused(bus))  # noqa: B008
