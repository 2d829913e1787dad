"""Tests of which log lines `icms` stores, and of how an agent ships them."""

import asyncio
import json
from datetime import timedelta
from functools import partial
from types import SimpleNamespace
from uuid import uuid4

import pytest

from fnplane_agent.shipping import Shipper
from fnplane_core.bus.memory import MemoryBus
from fnplane_core.clients.agent_link import LogBatch
from fnplane_core.clients.icms import LogQuestion
from fnplane_core.errors import NotFound, Unavailable
from fnplane_icms.logs import model
from fnplane_icms.logs.service import Logs
from fnplane_icms.logs.store import LogStore
from tests.services.test_logs import follow


@pytest.fixture
async def kept(icms):
    """A log service with two instances, `first` and `second`, and the helpers `add` and `read`."""
    logs = Logs(LogStore(icms.keyspace), icms.clusters, icms.fleet, MemoryBus(), timedelta(days=300), icms.clock)
    cluster = await icms.cluster("a", 2)
    version = (await icms.deploy(2)).version
    first, second = await icms.assigned(cluster)

    async def add(instance, lines, source=""):
        await logs.add(cluster, instance, LogBatch(version_id=version, id=uuid4().hex, lines=lines, source=source))

    async def read(**question):
        reading = await logs.read(version, LogQuestion(**question))
        return [json.loads(line)["line"] for line in reading.lines.splitlines()], reading

    return SimpleNamespace(**locals())


async def test_instances_are_merged_by_time_and_a_follower_gets_each_line_once(kept):
    await kept.add(kept.first, [(1, "a"), (4, "d"), (3, "set back")])
    await kept.add(kept.second, [(2, "b"), (5, None), (5, "e")])
    lines, reading = await kept.read(tail=100)
    assert lines == ["a", "b", "d", "set back", f"[fnplane] {model.TOO_FAST}", "e"]
    await kept.add(kept.second, [(6, "f")], "pod/main")
    lines, reading = await kept.read(cursor=reading.cursor)
    assert (lines, json.loads(reading.lines)["source"]) == (["f"], "pod/main")
    assert (await kept.read(cursor=reading.cursor))[0] == []


async def test_only_the_latest_pages_are_kept_and_readers_are_told(kept):
    _, start = await kept.read(tail=0)
    for page in range(20):
        await kept.add(kept.first, [(page + 1, f"{page} {'x' * 100_000}")] * 3)
    lines, _ = await kept.read(tail=100)
    assert (lines[0], len(lines), lines[-1][:3]) == (f"[fnplane] {model.TOO_MUCH}", 42, "19 ")

    followed, reading = await kept.read(cursor=start.cursor)
    assert reading.has_more
    while reading.has_more:
        lines, reading = await kept.read(cursor=reading.cursor)
        followed += lines
    assert followed[0] == f"[fnplane] {model.TOO_SLOW.format(12)}"
    assert [int(line.split()[0]) for line in followed[1:]] == sorted([*range(4, 20)] * 3)

    for page in range(16):
        await kept.add(kept.first, [(page + 21, "y" * 40_000)])
    assert (await kept.read(tail=100))[0] == [f"[fnplane] {model.TOO_OLD}"] + ["y" * 40_000] * 16


async def test_a_cluster_writes_only_the_logs_of_its_own_instances(kept):
    other, batch = await kept.icms.cluster("b", 1), LogBatch(version_id=kept.version, id="1", lines=[(1, "false")])
    await kept.add(kept.first, [(1, "true")])
    for cluster, instance, version in [
        (other, kept.first, kept.version),
        (other, kept.second, kept.version),
        (kept.cluster, "unknown", kept.version),
        (kept.cluster, kept.first, uuid4()),
    ]:
        with pytest.raises(NotFound):
            await kept.logs.add(cluster, instance, batch.changed(version_id=version))
    assert (await kept.read(tail=10))[0] == ["true"]


async def test_a_chart_that_keeps_making_pods_has_only_its_latest_kept(kept, monkeypatch):
    monkeypatch.setattr(model, "_SOURCES_EACH", 2)
    await kept.add(kept.second, [(1, "quiet")])
    for number in range(5):
        kept.icms.now += timedelta(seconds=1)
        await kept.add(kept.first, [(number + 2, str(number))], f"pod-{number}/main")
    assert (await kept.read(tail=1000))[0] == ["quiet", "3", "4"]


def test_of_the_instances_that_have_ended_the_latest_twenty_are_kept():
    logs = [SimpleNamespace(instance_id=str(number), written_at=number) for number in range(24)]
    assert [log.instance_id for log in model.surplus(logs, {"1", "23"})] == ["2", "0"]


async def test_neither_a_lost_answer_nor_a_new_agent_repeats_a_line(kept, tmp_path):
    answers = []

    async def send(batch):
        answers.append(await kept.logs.add(kept.cluster, kept.first, batch))
        if len(answers) % 2:
            raise Unavailable("The answer was lost.")
        return answers[-1]

    for text in ("one\n", "one\ntwo\n"):
        (tmp_path / "log").write_text(text)
        shipper = Shipper(kept.version, "", partial(follow, tmp_path, lambda: False))
        await shipper.run(send, asyncio.Event().set)
        assert (await kept.read(tail=10))[0] == text.split()
