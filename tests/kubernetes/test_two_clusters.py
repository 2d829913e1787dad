"""Tests of one function served from both a Kubernetes cluster and a Docker host."""

import pytest

from tests.containers.box import Box
from tests.containers.registry import Registry
from tests.containers.stand_in import stand_in
from tests.e2e.plane import ok
from tests.kubernetes.rig import H100, LOGIN, NAME, until

pytestmark = [pytest.mark.real, pytest.mark.timeout(900)]


def test_both_serve_and_cutting_one_off_moves_its_work_to_the_other(rig, tmp_path):
    with Box(rig.home, tmp_path) as box, box.engine.host.entered(), Registry(port=5000, logins=LOGIN) as mirror:
        assert mirror.push(stand_in(), "acme/model:1") == rig.image
        with rig.home.entered():
            box.join(rig.up, "--ca-file", rig.up.certificates.ca_file, fake_gpus="H100=2", allowed_hosts=mirror.host)
            function = rig.function().deploy(**H100, minInstances=2, maxInstances=2)

            def running():
                return sorted(each["location"] for each in function.instances("RUNNING"))

            def answering():
                calls = [function.call_soon("/hold", params={"seconds": 1}) for _ in range(2)]
                # Until the bus has noticed that a worker is cut off, a call may go to it and fail.
                answers = [call.result() for call in calls]
                return {ok(it)["environment"]["NVCF_BACKEND"] if it.status_code != 500 else "lost" for it in answers}

            assert running() == ["box", NAME]
            until(lambda: answering() == {"box", NAME})

            with rig.cut_off():
                until(lambda: running() == ["box", "box"])
                until(lambda: answering() == {"box"})
                assert len(rig.pods(function)) == 1
            until(lambda: not rig.pods(function))

            box.cut_off()
            until(lambda: running() == [NAME, NAME])
            until(lambda: answering() == {NAME})
            # If the host reconnected before this, it would keep its instances.
            until(lambda: len(function.instances("TERMINATING")) == 2)
            box.reconnect()
            until(lambda: not box.engine.containers())
            box.agent.stop()
