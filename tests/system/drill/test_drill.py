"""Runs a short version of the fault-injection test (the drill), with one Cassandra node.

It also checks that the drill detects deliberate misbehaviour, and tests the firewall that cuts processes off.
"""

import subprocess
import sys
from contextlib import closing

import pytest

from tests.support.network import NamespaceHost
from tests.support.plane import ok
from tests.support.servers import NatsServer
from tests.support.servers.programs import install_debian_packages, require_program
from tests.support.waiting import DEADLINE, until
from tests.system.drill import checker, plan, report
from tests.system.drill.deployment import DrillDeployment
from tests.system.drill.drill import Drill
from tests.system.drill.firewall import TOOLS, Firewall
from tests.system.drill.history import Kind
from tests.system.drill.workloads import HTTP

pytestmark = [pytest.mark.real, pytest.mark.timeout(600)]


@pytest.fixture(scope="module")
def site(tmp_path_factory, cassandra_server, vault_server):
    with DrillDeployment(tmp_path_factory.mktemp("drill"), cassandra_server, vault_server) as site:
        yield site


def test_a_short_drill_keeps_every_promise(site):
    drill = Drill(site, seed=1)
    with drill.under_load():
        for step in plan.shuffled(plan.SHORT, seed=1):
            drill.inject(step)
    history = drill.audit()
    assert not checker.violations(history), "\n".join(report.lines(history))
    assert len(history.faults) >= len(plan.SHORT)
    assert history.revocations
    assert history.results
    drill.delete_workloads()  # An instance whose caller never got its 202 takes a minute to drain, so do not wait.


def test_sabotaged_drill_fails(site, cassandra_server):
    drill = Drill(site, seed=1)
    history = drill.history

    def keys_made():
        return [it.subject for it in history.writes if it.subject.startswith("key-") and it.value and it.acknowledged]

    with drill.under_load():
        # Simulate a gateway that retries a call.
        drill.clients.send(Kind.DIRECT, until(lambda: [call.id for call in history.calls if not call.failed])[0], 0)
        # Simulate workers that admit too many calls.
        bounds = {
            "minInstances": HTTP.instances,
            "maxInstances": HTTP.instances,
            "maxRequestConcurrency": 4 * HTTP.limit,
        }
        path = drill.functions[HTTP.name].deployment_path
        ok(site.plane.http.put(path, json={"deploymentSpecifications": [bounds]}))
        held = {drill.callers.call(Kind.DIRECT, DEADLINE) for _ in range(HTTP.instances * HTTP.limit + 1)}
        until(lambda: held <= {run.call for run in drill.runs()})
        # Kill the instances under those calls, without recording a fault.
        for instance in drill.instances():
            instance.kill()
        until(keys_made)
    assert not history.mishaps
    # Simulate a store that loses a write.
    where = f"account = 'nvcf-default' AND owner_id = '{keys_made()[-1]}'"
    cassandra_server.execute(f"DELETE FROM {site.prefix}apikeys.api_key WHERE {where}")
    # Simulate a process that its agent has lost track of.
    identity = {"SECRETS_PATH": "/stray/secrets", "NVCF_FUNCTION_NAME": "steady", "NVCF_BACKEND": "east"}
    with subprocess.Popen([require_program("cat")], stdin=subprocess.PIPE, env=identity, cwd=drill.directory):
        until(lambda: "stray" in {instance.name for instance in drill.instances()})
        broken = checker.violations(drill.audit(timeout=0))

    expected = (
        checker.nothing_runs_twice,
        checker.concurrency_within_limit,
        checker.only_victim_calls_fail,
        checker.writes_are_durable,
    )
    assert broken.keys() >= {promise.__doc__ for promise in expected}
    assert "'stray'" in " ".join(broken[checker.no_orphans.__doc__])


def test_firewall_cuts_off_one_process_until_the_block_ends():
    install_debian_packages(TOOLS)
    with closing(NamespaceHost()) as host, host.entered(), NatsServer() as server:
        firewall = Firewall(host)
        launchers = {name: firewall.launcher(name) for name in ("victim", "bystander", "server")}

        def connects(name, timeout=DEADLINE):
            dial = f"import socket; socket.create_connection(('127.0.0.1', {server.port}), {timeout})"
            return subprocess.run([*launchers[name], sys.executable, "-Sc", dial], capture_output=True).returncode == 0

        with firewall.cutting(["victim"], {"server": server.endpoints}):
            assert (connects("victim", 0.3), connects("bystander")) == (False, True)
        with firewall.cutting(["server"], {"server": server.endpoints}):
            assert not connects("bystander", 0.3)
        assert connects("victim")
