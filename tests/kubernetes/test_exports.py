"""Tests of telemetry export from pods."""

import pytest

from tests.containers.exports import check_exports
from tests.e2e.otlp import Sink
from tests.e2e.test_second_machine import PLANE
from tests.kubernetes.rig import H100, TELEMETRY_PORT, until

pytestmark = [pytest.mark.real, pytest.mark.timeout(900)]


def test_telemetry_reaches_its_owner_and_only_hosts_that_are_allowed(rig):
    def restart_agent():
        rig.cluster.kubectl("delete", "pod", rig.agent_pod()["metadata"]["name"], "--namespace", "nvca-system")
        until(lambda: rig.agent_pod()["status"].get("containerStatuses", [{}])[0].get("ready"))

    with Sink(PLANE, TELEMETRY_PORT) as sink:
        check_exports(rig, sink, restart_agent, H100)
    way = {"to": [{"ipBlock": {"cidr": f"{PLANE}/32"}}], "ports": [{"port": TELEMETRY_PORT, "protocol": "TCP"}]}
    assert way in rig.cluster.get("networkpolicy", "allow-egress-allowed-hosts")["spec"]["egress"]
