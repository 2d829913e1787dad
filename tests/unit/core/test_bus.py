"""Contract tests that every implementation of the bus must pass."""

from contextlib import closing

import pytest

from fnplane_core.bus import MAX_PAYLOAD, NoResponder, is_connected, request
from fnplane_core.bus.memory import MemoryBus
from fnplane_core.bus.unix import UnixBus, serving_bus
from fnplane_launcher.processes.forwarding import PrivateSocket
from tests.support.waiting import DEADLINE, eventually


def collect(bus, subject, **options):
    messages = []
    bus.subscribe(subject, messages.append, **options)
    return messages


async def test_every_subscriber_gets_each_message_in_order(bus):
    first, second = collect(bus, "news"), collect(bus, "news")
    sent = [str(n).encode() for n in range(500)]
    assert all(bus.publish("news", data) for data in sent)
    await eventually(lambda: len(first) == len(second) == 500)
    assert [message.data for message in first] == [message.data for message in second] == sent


async def test_no_handler_runs_inside_publish(bus):
    messages = collect(bus, "news")
    bus.publish("news", b"x")
    assert messages == []
    await eventually(lambda: messages)


async def test_wildcards_match_one_part_or_the_rest(bus):
    one, rest = collect(bus, "a.*.c"), collect(bus, "a.>")
    for subject in ["a", "a.b", "a.b.b.c", "b.b.c", "a.b.c"]:
        bus.publish(subject, b"x")
    await eventually(lambda: one and len(rest) >= 3)
    assert [message.subject for message in one] == ["a.b.c"]
    assert [message.subject for message in rest] == ["a.b", "a.b.b.c", "a.b.c"]


async def test_overlapping_patterns_come_and_go_independently(bus):
    cancelled = []
    subscriptions = [bus.subscribe(subject, cancelled.append) for subject in ("a.*", "a.*.c.d", "a.b.>")]
    kept = collect(bus, "a.*.c")
    bus.publish("a.b.c", b"first")
    await eventually(lambda: kept and cancelled)
    for subscription in subscriptions:
        subscription.cancel()
    added = collect(bus, "*.b.*")
    bus.publish("a.b.c", b"second")
    await eventually(lambda: added and len(kept) == 2)
    assert [message.data for message in cancelled + added] == [b"first", b"second"]


async def test_handlers_that_keep_publishing_leave_time_for_other_work(bus):
    messages = collect(bus, "echo")
    subscription = bus.subscribe("echo", lambda message: bus.publish("echo", message.data))
    bus.publish("echo", b"x")
    await eventually(lambda: len(messages) > 300)
    subscription.cancel()


async def test_one_member_of_a_group_gets_each_message(bus):
    first, second = collect(bus, "jobs", group="workers"), collect(bus, "jobs", group="workers")
    everything = collect(bus, "jobs")
    for n in range(100):
        bus.publish("jobs", bytes([n]))
    await eventually(lambda: len(everything) == 100 and len(first) + len(second) >= 100)
    assert sorted(message.data[0] for message in first + second) == list(range(100))
    assert first
    assert second


async def test_a_cancelled_subscription_gets_nothing_more(bus):
    cancelled = []
    subscription = bus.subscribe("news", cancelled.append)
    kept = collect(bus, "news")
    bus.publish("news", b"already on its way")
    subscription.cancel()
    bus.publish("news", b"later")
    await eventually(lambda: len(kept) == 2)
    assert cancelled == []


async def test_a_late_subscriber_gets_only_later_messages(bus):
    bus.publish("news", b"before")
    messages = collect(bus, "*")
    bus.publish("news", b"after")
    await eventually(lambda: messages)
    assert [message.data for message in messages] == [b"after"]


async def test_a_request_gets_its_reply(bus):
    bus.subscribe("shout", lambda message: bus.publish(message.reply, message.data.upper()))
    assert await request(bus, "shout", b"hello", timeout=DEADLINE) == b"HELLO"


async def test_request_without_a_subscriber_raises_no_responder(bus):
    bus.subscribe("nobody", print).cancel()
    with pytest.raises(NoResponder):
        await request(bus, "nobody", b"hello", timeout=DEADLINE)


async def test_request_without_a_reply_times_out(bus):
    collect(bus, "silent")
    with pytest.raises(TimeoutError):
        await request(bus, "silent", b"hello", timeout=0.05)


async def test_the_largest_message_arrives_and_a_larger_one_is_refused(bus):
    messages = collect(bus, "big")
    with pytest.raises(ValueError, match="at most"):
        bus.publish("big", bytes(MAX_PAYLOAD + 1))
    bus.publish("big", bytes(MAX_PAYLOAD))
    await eventually(lambda: messages)
    assert [len(message.data) for message in messages] == [MAX_PAYLOAD]


async def test_a_failing_handler_is_logged_and_gets_the_next_message(bus, caplog):
    quotients = []
    bus.subscribe("divide", lambda message: quotients.append(6 // int(message.data)))
    bus.publish("divide", b"0")
    bus.publish("divide", b"2")
    await eventually(lambda: quotients == [3])
    assert "ZeroDivisionError" in caplog.text


async def test_a_unix_bus_is_down_without_its_server_and_resubscribes_to_the_next():
    with closing(PrivateSocket()) as private:
        first, second = UnixBus(private.path), UnixBus(private.path)
        messages = collect(first, "news")
        first.subscribe("shout", lambda message: first.publish(message.reply, b"here"))
        for text in (b"one", b"two"):
            assert not is_connected(second)
            assert not second.publish("news", b"lost")
            async with serving_bus(MemoryBus(), private.listener.dup()):
                await eventually(lambda: is_connected(first) and is_connected(second))
                assert await request(first, "shout", b"", timeout=DEADLINE) == b"here"
                second.publish("news", text)
                await eventually(lambda text=text: messages and messages[-1].data == text)
            await eventually(lambda: not (is_connected(first) or is_connected(second)))
        assert len(messages) == 2

        async with serving_bus(MemoryBus(), private.listener.dup()):
            await eventually(lambda: is_connected(first) and is_connected(second))
            await first.close()
            with pytest.raises(NoResponder):
                await request(second, "shout", b"", timeout=DEADLINE)
            await second.close()
