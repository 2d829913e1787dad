"""Tests of instances that run as plain processes, while their agent is down or the disk is full."""

import asyncio
import re
import shlex
import sys
import threading
from uuid import uuid4

import pytest

from fnplane_agent.instances.base import StartFailed
from fnplane_agent.runtimes.base import StartRequest
from fnplane_agent.runtimes.process import spawning
from fnplane_agent.runtimes.process.runtime import ProcessRuntime
from fnplane_contracts.agents import Assignment
from fnplane_contracts.workloads import InstanceState
from tests.support.builders import task_launch
from tests.support.machine_faults import SmallDisk
from tests.support.plane import processes_in
from tests.support.servers import free_port
from tests.support.tasks import python_arguments
from tests.support.waiting import eventually


async def start(data, directory, program):
    async def nothing():
        pass

    command = shlex.join([sys.executable, *python_arguments(program)])
    launch = task_launch(image=f"process://{directory}", args=command)
    assignment = Assignment(
        instance_id=uuid4().hex, state=InstanceState.PENDING, launch=launch, gpu="CPU", gpu_count=1, instance_type=""
    )
    return await ProcessRuntime(data).start(StartRequest(assignment, [], {}, {}, {}, None, print, nothing))


async def test_daemons_end_with_their_function_while_no_agent_runs(tmp_path):
    (work := tmp_path / "work").mkdir()
    daemon = "env -i setsid sh -c 'sleep 600 & exec sleep 600' &"
    started = await start(tmp_path / "data", work, f"os.system({daemon!r}); mark('spawned'); wait('go')")
    await eventually((work / "spawned").exists)
    await eventually(lambda: [process.name() for process in processes_in(work)].count("sleep") == 2)
    (work / "go").touch()
    await eventually(lambda: not processes_in(work))
    (adopted,) = ProcessRuntime(tmp_path / "data").adopt()
    assert await adopted.wait() == await started.wait() == "The function exited with code 0."
    assert adopted.has_succeeded


async def test_a_start_that_is_cancelled_while_it_spawns_runs_nothing_and_leaves_nothing(tmp_path, monkeypatch):
    is_spawning, may_spawn, spawn = threading.Event(), threading.Event(), spawning._spawn

    def slow_spawn(*arguments):
        spawned = spawn(*arguments)
        is_spawning.set()
        may_spawn.wait()
        return spawned

    monkeypatch.setattr(spawning, "_spawn", slow_spawn)
    starting = asyncio.create_task(start(tmp_path / "data", tmp_path, "mark('ran')"))
    await eventually(is_spawning.is_set)
    (supervisor,) = processes_in(tmp_path)
    starting.cancel()
    await asyncio.wait([starting])
    may_spawn.set()
    await eventually(lambda: not supervisor.is_running() and not any((tmp_path / "data").iterdir()))
    assert not (tmp_path / "ran").exists()


async def test_no_other_agent_gives_away_a_port_until_its_instance_ends(tmp_path, monkeypatch):
    port = free_port()
    monkeypatch.setattr(spawning, "_PORTS", range(port, port + 1))
    loading = await start(tmp_path / "one", tmp_path, "wait('go')")
    try:
        with pytest.raises(StartFailed, match="no port is free"):
            await start(tmp_path / "other", tmp_path, "pass")
    finally:
        (tmp_path / "go").touch()
        await loading.wait()
    successor = await start(tmp_path / "other", tmp_path, "pass")
    assert await successor.wait() == "The function exited with code 0."


@pytest.mark.real
@pytest.mark.parametrize("exhausted", ["inodes", "bytes"])
async def test_a_full_disk_neither_stops_a_process_nor_hides_how_it_ended(tmp_path, exhausted):
    flood = "wait('full'); [print(number, 'x' * 1000) for number in range(3000)]; mark('flooded')"
    with SmallDisk(tmp_path / "disk") as disk:
        data = disk.path / "data"
        good, bad = await start(data, tmp_path, flood), await start(data, tmp_path, f"{flood}; sys.exit(3)")
        later = await start(data, tmp_path, f"{flood}; wait('freed'); print('again')")
        try:
            disk.fill(exhausted)
            (tmp_path / "full").touch()
            await eventually(lambda: (marks := tmp_path / "flooded").exists() and marks.read_text() == "xxx")
            assert (await good.wait(), good.has_succeeded) == ("The function exited with code 0.", True)
            assert (await bad.wait(), bad.has_succeeded) == ("The function exited with code 3.", False)

            disk.free()
            (tmp_path / "freed").touch()
            await later.wait()
            *lines, last = [line async for line in later.follow_log("")]
            assert last.text == "again"
            assert all(re.fullmatch(r"\d+ x{1000}", line.text) for line in lines)
            assert any(line.is_after_gap for line in (*lines, last))
        finally:
            for each in (good, bad, later):
                each.kill()
                await each.wait()
                each.remove()
