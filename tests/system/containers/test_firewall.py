"""Tests of the agent's firewall by itself, with a real engine and the real `nft`."""

import asyncio
import os
import shutil
from uuid import uuid4

import pytest

from fnplane_agent.runtimes.docker.engine import ContainerEngine
from fnplane_agent.runtimes.docker.firewall import Firewall
from tests.support.containers.engine import DockerEngine
from tests.support.waiting import eventually

pytestmark = pytest.mark.real


def test_the_rules_of_a_cancelled_start_are_removed(tmp_path, monkeypatch):
    started, gate = tmp_path / "started", tmp_path / "gate"

    def hold_the_next_nft():
        """Put a script in front of `nft` whose first run waits for the gate."""
        (tmp_path / "nft").write_text(
            f"#!/bin/sh\nif mkdir {started}; then until [ -e {gate} ]; do sleep 0.01; done; fi\n"
            f'exec {shutil.which("nft") or "/usr/sbin/nft"} "$@"\n'
        )
        (tmp_path / "nft").chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)

    async def cancel_a_start_and_sweep(docker):
        engine = ContainerEngine(docker.directory / "engine.sock")
        firewall = Firewall(engine, uuid4(), [], [])
        await firewall.enforce([])
        await engine.create_network("team", {})
        hold_the_next_nft()
        start = asyncio.create_task(firewall.enforce(["team"]))
        await eventually(started.exists)
        start.cancel()
        await engine.list_networks({})
        has_ended_before_nft = start.done()  # Its rules could then replace those of a later call.
        gate.touch()
        await asyncio.wait([start])
        await eventually(docker.firewall)
        await firewall.enforce([])
        await engine.close()
        return has_ended_before_nft

    with DockerEngine() as docker, docker.host.entered():
        assert (asyncio.run(cancel_a_start_and_sweep(docker)), docker.firewall()) == (False, [])
