"""Tests of one function served from both a Kubernetes cluster and a Docker host."""

import pytest

from tests.support.containers.agent_host import AgentHost
from tests.support.containers.registry import Registry
from tests.support.containers.stand_in import stand_in_image
from tests.support.kubernetes.rig import CLUSTER_NAME, H100, REGISTRY_USERS, until
from tests.support.plane import ok

pytestmark = [pytest.mark.real, pytest.mark.timeout(900)]


def test_both_clusters_serve_and_a_partition_moves_instances_to_the_other(rig, tmp_path):
    with (
        AgentHost(rig.home, tmp_path) as agent_host,
        agent_host.engine.host.entered(),
        Registry(port=5000, logins=REGISTRY_USERS) as mirror,
    ):
        assert mirror.push(stand_in_image(), "acme/model:1") == rig.image
        with rig.home.entered():
            agent_host.join(
                rig.up, "--ca-file", rig.up.certificates.ca_file, fake_gpus="H100=2", allowed_hosts=mirror.host
            )
            function = rig.function().deploy(**H100, minInstances=2, maxInstances=2)

            def running():
                return sorted(each["location"] for each in function.instances("RUNNING"))

            def responding():
                calls = [function.call_soon("/hold", params={"seconds": 1}) for _ in range(2)]
                # Until the bus has noticed that a worker is cut off, a call may go to it and fail.
                responses = [call.result() for call in calls]
                return {ok(it)["environment"]["NVCF_BACKEND"] if it.status_code != 500 else "lost" for it in responses}

            assert running() == ["box", CLUSTER_NAME]
            until(lambda: responding() == {"box", CLUSTER_NAME})

            with rig.cut_off():
                until(lambda: running() == ["box", "box"])
                until(lambda: responding() == {"box"})
                assert len(rig.pods(function)) == 1
                # If the cluster reconnected before this, it would keep its instance.
                until(lambda: function.instances("TERMINATING"))
            until(lambda: not rig.pods(function))

            agent_host.cut_off()
            until(lambda: running() == [CLUSTER_NAME, CLUSTER_NAME])
            until(lambda: responding() == {CLUSTER_NAME})
            # If the host reconnected before this, it would keep its instances.
            until(lambda: len(function.instances("TERMINATING")) == 2)
            agent_host.reconnect()
            until(lambda: not agent_host.engine.containers())
            agent_host.agent.stop()
