"""Tests of NATS-specific behaviour that the bus's contract tests do not cover."""

import asyncio
from contextlib import AsyncExitStack

import pytest
import uvloop

from fnplane_contracts.errors import Forbidden, Misconfigured, NotFound, Unauthenticated, Unavailable
from fnplane_core.bus import MAX_PAYLOAD, request
from fnplane_core.bus.nats import NatsBus
from tests.support.bus_health import bus_error
from tests.support.servers import NatsServer, free_port, make_certificates
from tests.support.waiting import DEADLINE, eventually

pytestmark = pytest.mark.real


@pytest.fixture
async def stack():
    async with AsyncExitStack() as stack:
        yield stack


@pytest.fixture
def serve(stack):
    return lambda *config, **options: stack.enter_context(NatsServer(*config, **options))


@pytest.fixture
def connect(stack):
    def connect(url, **options):
        bus = NatsBus(url, name="tests", **options)
        stack.push_async_callback(bus.close)
        return bus

    return connect


def collect(bus, subject):
    messages = []
    bus.subscribe(subject, lambda message: messages.append(message.data))
    return messages


async def assert_works(bus):
    await asyncio.wait_for(bus.connected(), DEADLINE)
    echo = bus.subscribe("echo", lambda message: bus.publish(message.reply, message.data))
    assert await request(bus, "echo", b"hello", timeout=DEADLINE) == b"hello"
    echo.cancel()


@pytest.mark.parametrize(
    "url",
    [
        "",
        "http://me:hunter2@localhost",
        "nats://me:hunter2",
        "nats://me:hunter2@localhost,",
        "nats://hunter2@localhost",
    ],
)
async def test_a_bad_url_is_refused_without_its_password(url):
    with pytest.raises(Misconfigured) as refusal:
        NatsBus(url, name="tests")
    assert "hunter2" not in str(refusal.value)
    assert refusal.value.__context__ is None


async def test_bad_subject_is_refused_without_dropping_the_connection(serve, connect):
    bus = connect(serve().url)
    await bus.connected()
    for subject in ["", "a b", "a\r\nPING", "a" * 5000]:
        with pytest.raises(ValueError, match="subject"):
            bus.publish(subject, b"x")
        with pytest.raises(ValueError, match="subject"):
            bus.subscribe(subject, print)
    assert bus_error(bus) == ""
    await assert_works(bus)


async def test_a_server_that_starts_late_gets_the_subscriptions_and_no_old_message(serve, connect):
    server = serve()
    server.stop()
    bus = connect(server.url)
    messages = collect(bus, "news")
    await eventually(lambda: "cannot be reached" in bus_error(bus))
    assert not bus.publish("news", b"too early")
    server.start()
    await bus.connected()
    assert bus.publish("news", b"fresh")
    assert await eventually(lambda: messages) == [b"fresh"]


async def test_subscriptions_survive_a_restart_and_the_outbox_does_not(serve, connect):
    server = serve()
    bus = connect(server.url)
    messages = collect(bus, "news")
    cancelled = bus.subscribe("news", lambda message: messages.append(b"cancelled"))
    await bus.connected()
    server.stop()
    assert bus.publish("news", b"before the loss is noticed")
    await eventually(lambda: bus_error(bus))
    assert not bus.publish("news", b"while down")
    cancelled.cancel()
    server.start()
    await bus.connected()
    bus.publish("news", b"fresh")
    await assert_works(bus)
    assert messages == [b"fresh"]


async def test_a_frozen_server_fills_the_outbox_which_is_then_dropped(serve, connect):
    server = serve()
    bus = connect(server.url)
    messages = collect(bus, "news")
    await bus.connected()
    server.pause()
    assert all(bus.publish("filler", bytes(MAX_PAYLOAD)) for _ in range(32))
    assert bus.publish("news", b"stuck behind the filler")
    assert not all(bus.publish("filler", bytes(MAX_PAYLOAD)) for _ in range(64))
    await eventually(lambda: bus_error(bus))
    server.resume()
    await assert_works(bus)
    assert messages == []


async def test_closing_sends_what_was_published_and_large_chunks_all_arrive(serve, connect, monkeypatch):
    for limit in ("_CONNECT_SECONDS", "_PING_SECONDS"):  # A busy machine may need longer than these for 32 MiB.
        monkeypatch.setattr(f"fnplane_core.bus.nats.{limit}", DEADLINE)
    server = serve()
    sender, receiver = connect(server.url), connect(server.url)
    messages = collect(receiver, "chunks")
    await asyncio.gather(sender.connected(), receiver.connected())
    assert all(sender.publish("chunks", bytes([n]) * 512 * 1024) for n in range(64))
    await sender.close()
    assert not sender.publish("chunks", b"too late")
    await eventually(lambda: len(messages) == 64)
    assert [message[0] for message in messages] == list(range(64))


async def test_client_fails_over_to_another_listed_server(serve, connect):
    servers = [serve(), serve()]
    servers[1].stop()
    bus = connect(f"nats://127.0.0.1:{free_port()},{servers[0].url}, {servers[1].url}")
    await assert_works(bus)
    servers[0].stop()
    await eventually(lambda: bus_error(bus))
    servers[1].start()
    await assert_works(bus)


async def test_password_is_taken_from_an_argument_or_the_url(serve, connect):
    server = serve('authorization {user: me, password: "p@ss,/"}')
    await assert_works(connect(server.url, user="me", password="p@ss,/"))
    await assert_works(connect(server.url.replace("//", "//me:p%40ss%2C%2F@")))


async def test_a_refused_password_is_not_shown_and_is_tried_again(serve, connect, caplog):
    server = serve("authorization {user: me, password: other}")
    bus = connect(server.url.replace("//", "//me:hunter2@"))
    await eventually(lambda: "Authorization Violation" in bus_error(bus))
    assert "hunter2" not in bus_error(bus) + caplog.text
    server.stop()
    server.config = "authorization {user: me, password: hunter2}"
    server.start()
    await assert_works(bus)


async def test_each_attempt_asks_for_a_fresh_token(serve, connect):
    server = serve("authorization {token: first}")
    tokens = []

    async def token():
        if not tokens:
            raise Unavailable("No token yet.")
        return tokens[-1]

    bus = connect(server.url, token=token)
    await eventually(lambda: "No token yet" in bus_error(bus))
    tokens.append("first")
    await assert_works(bus)
    server.stop()
    server.config = "authorization {token: second}"
    server.start()
    await eventually(lambda: "Authorization Violation" in bus_error(bus))
    tokens.append("second")
    await assert_works(bus)


@pytest.mark.parametrize("refusal", [NotFound, Forbidden, Unauthenticated])
async def test_a_refused_token_is_reported_with_its_cause_and_no_traceback(serve, connect, caplog, refusal):
    async def token():
        raise refusal("The instance was deleted.")

    bus = connect(serve().url, token=token)
    await eventually(lambda: caplog.records)
    assert bus_error(bus) == "The bus is down: The instance was deleted."
    assert not any(record.exc_info for record in caplog.records)


async def test_forbidden_subject_is_logged_without_dropping_the_connection(serve, connect, caplog):
    narrow = '{user: me, password: pw, permissions: {publish: "my.>", subscribe: "my.>"}}'
    server = serve(f"authorization {{users: [{narrow}]}}")
    bus = connect(server.url, user="me", password="pw")
    await bus.connected()
    replies = collect(bus, "my.inbox")
    bus.subscribe("theirs", print)
    bus.publish("theirs", b"x")
    bus.publish("my.nobody", b"x", "my.inbox")
    assert await eventually(lambda: replies) == [b""]
    assert [record.getMessage() for record in caplog.records] == [
        'The bus reports: permissions violation for subscription to "theirs"',
        'The bus reports: permissions violation for publish to "theirs"',
    ]


async def test_a_server_with_too_small_a_payload_limit_is_named(serve, connect):
    bus = connect(serve("max_payload: 1024").url)
    await eventually(lambda: "max_payload" in bus_error(bus))


async def test_tls_verifies_the_server_and_reconnects(serve, connect, tmp_path):
    certificates = make_certificates(tmp_path)
    server = serve(tls=certificates)
    bus, untrusting = connect(server.url, tls=certificates.client_context()), connect(server.url)
    await assert_works(bus)
    await eventually(lambda: "certificate verify failed" in bus_error(untrusting))
    server.stop()
    await eventually(lambda: bus_error(bus))
    server.start()
    await assert_works(bus)


async def test_a_tls_url_never_falls_back_to_plain_text(serve, connect):
    bus = connect(serve().url.replace("nats:", "tls:"))
    await eventually(lambda: "secure connection" in bus_error(bus))


def test_publish_fails_on_a_just_closed_socket_under_uvloop():
    async def publish_as_it_closes(url):
        bus = NatsBus(url, name="tests")
        await bus.connected()
        subscription = bus.subscribe("subject", print)
        # uvloop aborts the transport like this when it sees a reset.
        bus._connection._transport._bare_io_writer.transport.abort()
        await asyncio.sleep(0)
        assert not bus.publish("subject", b"")
        subscription.cancel()
        await assert_works(bus)
        await bus.close()

    with NatsServer() as server:
        uvloop.run(publish_as_it_closes(server.url))
