"""Tests of which subjects a real NATS server lets agents and workers publish and subscribe to.

NATS asks `icms` for these permissions whenever an agent or a worker connects. That request is the auth callout.
"""

import asyncio
from contextlib import AsyncExitStack
from uuid import uuid4

import pytest

from fnplane_contracts.errors import Unavailable
from fnplane_core.bus import auth_callout
from fnplane_core.bus.nats import NatsBus
from fnplane_core.bus.notices import ASSIGNMENTS_CHANGED, KEY_CHANGED
from fnplane_core.clients.credentials import fixed_credential
from fnplane_core.clients.registration import HostIdentity
from fnplane_core.identity import tokens
from fnplane_core.identity.clusters import HOST_ISSUER, WORKER_SUBJECT, sign_host_token
from fnplane_relay.protocol import subjects
from fnplane_relay.protocol.subjects import ANY_WORKER
from tests.support.bus_credentials import worker_credentials
from tests.support.plane import ok
from tests.support.waiting import eventually, until

pytestmark = pytest.mark.real


@pytest.fixture
def identity(distributed):
    yield HostIdentity.decode(distributed.agent.settings["cluster_key"])
    distributed.plane.clear()


@pytest.fixture
async def connect(distributed):
    async with AsyncExitStack() as stack:

        def connect(token=None, service=None):
            password = service and (distributed.secrets / service / "fnplane_bus_password").read_text().strip()
            bus = NatsBus(
                distributed.nats.url,
                name="test",
                token=token and fixed_credential(token),
                user=service,
                password=password,
            )
            stack.push_async_callback(bus.close)
            return bus

        yield connect


async def delivered_subjects(subscriber, publisher, patterns, forbidden, allowed):
    """Publish to the `forbidden` subjects and then to `allowed`, and return the subjects that the subscriber received.

    `allowed` is published last, so once it has arrived, no earlier message is still on its way.
    """
    delivered = set()

    def record(message):
        if message.data == b"?":  # Ignore what the control plane's services publish on the same subjects.
            delivered.add(message.subject)

    for pattern in patterns:
        subscriber.subscribe(pattern, record)
    await asyncio.gather(subscriber.connected(), publisher.connected())
    for subject in (*forbidden, allowed):
        publisher.publish(subject, b"?")
    await eventually(lambda: allowed in delivered)
    return delivered


async def test_worker_cannot_read_or_respond_to_another_workers_calls(distributed, identity, connect):
    plane = distributed.plane
    address, token = worker_credentials(plane, identity, plane.probe().deploy())
    other_function = plane.probe().deploy()
    others = [worker_credentials(plane, identity, other_function)[0], address._replace(instance="sibling")]

    own = subjects.to_worker(address, "d")
    patterns = [
        ">",
        "relay.>",
        subjects.to_worker(ANY_WORKER, "*"),
        *(subjects.to_worker(it, "*") for it in others),
        own,
    ]
    foreign_subjects = [subjects.to_worker(other, "d") for other in others]
    assert await delivered_subjects(connect(token), connect(service="api"), patterns, foreign_subjects, own) == {own}

    own = subjects.to_dispatcher("d", address)
    foreign_subjects += [
        make(other) for other in others for make in (subjects.announcement, lambda it: subjects.to_dispatcher("d", it))
    ]
    foreign_subjects += [subjects.bounce("d", "call"), subjects.LOAD, KEY_CHANGED.subject("digest"), "_INBOX.x"]
    assert await delivered_subjects(connect(service="api"), connect(token), [">"], foreign_subjects, own) == {own}
    ok(await asyncio.to_thread(other_function.call))


async def test_agent_receives_only_its_own_clusters_notices_and_cannot_publish(identity, connect):
    agent, service = connect(auth_callout.AGENT + await identity.token()), connect(service="api")
    own, other = ASSIGNMENTS_CHANGED.subject(identity.cluster_id), ASSIGNMENTS_CHANGED.subject(uuid4())
    patterns = [">", ASSIGNMENTS_CHANGED.subject("*"), other, subjects.LOAD_REQUEST, own]
    assert await delivered_subjects(agent, service, patterns, [other, subjects.LOAD_REQUEST], own) == {own}

    for subject in (other, own):
        service.subscribe(subject, (received := []).append)
        await service.connected()
        agent.publish(subject, b"!")
        await agent.connected()
        service.publish(subject, b"after")
        await eventually(lambda received=received: any(message.data == b"after" for message in received))
        assert b"!" not in [message.data for message in received]


async def test_only_icms_sees_the_tokens_in_auth_callouts(identity, connect):
    seen = {service: [] for service in ("icms", "invocation")}
    for service, messages in seen.items():
        (bus := connect(service=service)).subscribe(auth_callout.CALLOUT_SUBJECT, messages.append)
        await bus.connected()
    await connect(auth_callout.AGENT + await identity.token()).connected()
    await eventually(lambda: seen["icms"])
    assert seen["invocation"] == []


async def test_invalid_tokens_and_workers_of_ended_instances_are_refused(distributed, identity, connect):
    function = distributed.plane.probe().deploy()
    _, ended = worker_credentials(distributed.plane, identity, function)
    function.undeploy()
    until(lambda: not function.instances())
    forged = sign_host_token(tokens.new_signing_key(), identity.cluster_id)

    pod = {"iss": HOST_ISSUER, "sub": WORKER_SUBJECT, "kubernetes.io": {"pod": {"name": "pod"}}}
    sidecars = [
        role + tokens.sign(identity.key, pod | {"aud": [f"{audience}:{identity.cluster_id}"]}, lifetime=600)
        for role in (auth_callout.AGENT, auth_callout.WORKER)
        for audience in ("nvcf-worker", "nvcf-icms")
    ]

    async def is_refused(token):
        def outcome():
            try:
                bus.check()
            except Unavailable as error:
                return "refused" if "authorization" in str(error).lower() else None
            return "accepted"

        bus = connect(token)
        return await eventually(outcome) == "refused"

    for token in [
        None,
        "nonsense",
        auth_callout.AGENT + forged,
        auth_callout.WORKER + distributed.plane.token,
        *sidecars,
    ]:
        assert await is_refused(token)
    # A worker is admitted until its instance's GPUs are released, and while the store is too slow to tell.
    await eventually(lambda: is_refused(ended))
