"""Tests of telemetry export from pods."""

import pytest

from tests.support.containers.checks import check_exports
from tests.support.kubernetes.rig import H100, TELEMETRY_PORT, until
from tests.support.otlp import OtlpSink
from tests.support.second_machine import PLANE_ADDRESS

pytestmark = [pytest.mark.real, pytest.mark.timeout(900)]


def test_telemetry_reaches_its_owner_and_only_hosts_that_are_allowed(rig):
    def restart_agent():
        rig.cluster.kubectl("delete", "pod", rig.agent_pod()["metadata"]["name"], "--namespace", "nvca-system")
        until(lambda: rig.agent_pod()["status"].get("containerStatuses", [{}])[0].get("ready"))

    with OtlpSink(PLANE_ADDRESS, TELEMETRY_PORT) as sink:
        check_exports(rig, sink, restart_agent, H100)
    egress_rule = {
        "to": [{"ipBlock": {"cidr": f"{PLANE_ADDRESS}/32"}}],
        "ports": [{"port": TELEMETRY_PORT, "protocol": "TCP"}],
    }
    assert egress_rule in rig.cluster.get("networkpolicy", "allow-egress-allowed-hosts")["spec"]["egress"]
