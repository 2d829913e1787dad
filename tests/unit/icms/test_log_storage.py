"""Tests of which log lines `icms` stores, and of how an agent ships them."""

import asyncio
import json
from datetime import timedelta
from functools import partial
from types import SimpleNamespace
from uuid import uuid4

import pytest

from fnplane_agent.logs.shipping import LogShipper
from fnplane_contracts.agents import LogBatch
from fnplane_contracts.errors import NotFound, Unavailable
from fnplane_contracts.fleet import LogReadRequest
from fnplane_core.bus.memory import MemoryBus
from fnplane_icms.logs import model
from fnplane_icms.logs.service import LogService
from fnplane_icms.logs.store import LogStore
from tests.support.process_logs import follow_process_log


@pytest.fixture
async def log_rig(icms):
    """The log service of `icms`, and the ids of two instances of one function version: `first` and `second`.

    The helper `add` stores lines for an instance, and the helper `read` reads the version's log.
    """
    logs = LogService(LogStore(icms.keyspace), icms.clusters, icms.fleet, MemoryBus(), timedelta(days=300), icms.clock)
    cluster = await icms.cluster("a", 2)
    version = (await icms.deploy(2)).version
    first, second = await icms.assigned(cluster)

    async def add(instance, lines, source=""):
        await logs.add(cluster, instance, LogBatch(version_id=version, id=uuid4().hex, lines=lines, source=source))

    async def read(**question):
        reading = await logs.read(version, LogReadRequest(**question))
        return [json.loads(line)["line"] for line in reading.lines.splitlines()], reading

    return SimpleNamespace(**locals())


async def test_instances_are_merged_by_time_and_a_follower_gets_each_line_once(log_rig):
    await log_rig.add(log_rig.first, [(1, "a"), (4, "d"), (3, "set back")])
    await log_rig.add(log_rig.second, [(2, "b"), (5, None), (5, "e")])
    lines, reading = await log_rig.read(tail=100)
    assert lines == ["a", "b", "d", "set back", f"[fnplane] {model.TOO_FAST_NOTICE}", "e"]
    await log_rig.add(log_rig.second, [(6, "f")], "pod/main")
    lines, reading = await log_rig.read(cursor=reading.cursor)
    assert (lines, json.loads(reading.lines)["source"]) == (["f"], "pod/main")
    assert (await log_rig.read(cursor=reading.cursor))[0] == []


async def test_only_the_latest_pages_are_kept_and_readers_see_a_notice(log_rig):
    _, start = await log_rig.read(tail=0)
    for page in range(20):
        await log_rig.add(log_rig.first, [(page + 1, f"{page} {'x' * 100_000}")] * 3)
    lines, _ = await log_rig.read(tail=100)
    assert (lines[0], len(lines), lines[-1][:3]) == (f"[fnplane] {model.TOO_MUCH_NOTICE}", 42, "19 ")

    followed, reading = await log_rig.read(cursor=start.cursor)
    assert reading.has_more
    while reading.has_more:
        lines, reading = await log_rig.read(cursor=reading.cursor)
        followed += lines
    assert followed[0] == f"[fnplane] {model.TOO_SLOW_NOTICE.format(12)}"
    assert [int(line.split()[0]) for line in followed[1:]] == sorted([*range(4, 20)] * 3)

    for page in range(16):
        await log_rig.add(log_rig.first, [(page + 21, "y" * 40_000)])
    assert (await log_rig.read(tail=100))[0] == [f"[fnplane] {model.TOO_OLD_NOTICE}"] + ["y" * 40_000] * 16


async def test_a_cluster_writes_only_the_logs_of_its_own_instances(log_rig):
    other, batch = (
        await log_rig.icms.cluster("b", 1),
        LogBatch(version_id=log_rig.version, id="1", lines=[(1, "false")]),
    )
    await log_rig.add(log_rig.first, [(1, "true")])
    for cluster, instance, version in [
        (other, log_rig.first, log_rig.version),
        (other, log_rig.second, log_rig.version),
        (log_rig.cluster, "unknown", log_rig.version),
        (log_rig.cluster, log_rig.first, uuid4()),
    ]:
        with pytest.raises(NotFound):
            await log_rig.logs.add(cluster, instance, batch.changed(version_id=version))
    assert (await log_rig.read(tail=10))[0] == ["true"]


async def test_only_the_latest_pods_of_a_chart_keep_their_logs(log_rig, monkeypatch):
    monkeypatch.setattr(model, "_MAX_SOURCES_PER_INSTANCE", 2)
    await log_rig.add(log_rig.second, [(1, "quiet")])
    for number in range(5):
        log_rig.icms.now += timedelta(seconds=1)
        await log_rig.add(log_rig.first, [(number + 2, str(number))], f"pod-{number}/main")
    assert (await log_rig.read(tail=1000))[0] == ["quiet", "3", "4"]


def test_logs_of_the_latest_twenty_ended_instances_are_kept():
    logs = [SimpleNamespace(instance_id=str(number), written_at=number) for number in range(24)]
    assert [log.instance_id for log in model.logs_to_prune(logs, {"1", "23"})] == ["2", "0"]


async def test_neither_a_lost_response_nor_a_new_agent_repeats_a_line(log_rig, tmp_path):
    responses = []

    async def send(batch):
        responses.append(await log_rig.logs.add(log_rig.cluster, log_rig.first, batch))
        if len(responses) % 2:
            raise Unavailable("The answer was lost.")
        return responses[-1]

    for text in ("one\n", "one\ntwo\n"):
        (tmp_path / "log").write_text(text)
        shipper = LogShipper(log_rig.version, "", partial(follow_process_log, tmp_path, lambda: False))
        await shipper.run(send, asyncio.Event().set)
        assert (await log_rig.read(tail=10))[0] == text.split()
