"""Tests a model author's whole job on a process host. The Docker and Kubernetes suites run the same check."""

import os
import shlex
import shutil

import pytest

from tests.support.commands import FAST_SCALING, Daemon, Up, fnplane
from tests.support.model_folder import check_whole_job
from tests.support.plane import ok
from tests.support.servers import free_port, nats_program
from tests.support.waiting import until

pytestmark = pytest.mark.real


@pytest.mark.timeout(600)
def test_real_model_serves_on_a_process_host_with_packages_from_the_public_index(tmp_path):
    settings = FAST_SCALING | {"PATH": f"{nats_program().parent}:{os.environ['PATH']}", "port": free_port()}
    with Up(tmp_path, "--bus", "spawn", "--bus-port", free_port(), **settings) as up:
        key, _, *arguments = shlex.split(fnplane("cluster", "register", "box", "--data-dir", up.data_dir).stdout)
        host = {"cluster_key": key.partition("=")[2], "data_dir": tmp_path / "box", "fake_gpus": "L40S=2"}
        agent = Daemon(tmp_path, *arguments, **host).start()
        try:
            clusters = "/v1/accounts/nvcf-default/clusters"
            until(lambda: {cluster["status"] for cluster in ok(up.plane.http.get(clusters))} == {"READY"})

            def empty_the_cache():
                for account in (tmp_path / "box" / "bundles").iterdir():
                    shutil.rmtree(account)

            check_whole_job(up, up.plane.token, runtime="process", gpu="L40S", while_down=empty_the_cache)
            agent.stop()
        finally:
            agent.kill()
