"""Fixtures that start a control plane and registries on one simulated host, and an agent on a second one.

By default, a test that uses them runs once with Docker on the second host, and once with Podman.
"""

import json
from contextlib import ExitStack, closing

import pytest
from joserfc.jwk import ECKey, KeySet

from tests.support.containers.agent_host import AgentHost, add_registry_credential
from tests.support.containers.engine import DockerEngine, PodmanEngine
from tests.support.containers.python_image import PYTHON_VERSION
from tests.support.containers.registry import Registry
from tests.support.containers.rig import (
    CONTROL_PLANE_ADDRESS,
    DENIED_ADDRESS,
    FAKE_GPU_COUNT,
    OPEN_PORT,
    TELEMETRY_PORT,
    ContainerRig,
    PlaintextUp,
)
from tests.support.containers.stand_in import stand_in_image
from tests.support.network import NamespaceHost, ip
from tests.support.plane import ok
from tests.support.waiting import DEADLINE, until


def _register_shared_cluster(plane, name):
    """Register a cluster that every account may use, with a throwaway key and no agent.

    The test's agent later joins as this cluster, using `fnplane cluster register --replace-key`.
    """
    keys = json.dumps(KeySet([ECKey.generate_key(auto_kid=True)]).as_dict(private=False))
    cluster = {"clusterName": name, "clusterGroupName": name, "ncaId": "nvcf-default", "authorizedNCAIds": ["*"]}
    cluster |= {"cloudProvider": "ON-PREM", "region": "here", "nvcaVersion": "0", "jwks": keys, "oidcIssuer": "none"}
    ok(plane.http.post("/v1/accounts/nvcf-default/clusters", json=cluster))


@pytest.fixture(scope="module", params=[DockerEngine, PodmanEngine], ids=["docker", "podman"])
def shared_rig(request, tmp_path_factory):
    directory, image = tmp_path_factory.mktemp("rig"), stand_in_image()
    for name in ("weights", "scratch", "theirs"):
        (directory / name).mkdir()
    (directory / "weights" / "config.json").write_text("{}")
    volumes = [
        {"name": "weights", "hostPath": str(directory / "weights"), "accounts": ["*"]},
        {"name": "scratch", "hostPath": str(directory / "scratch"), "accounts": ["nvcf-default"], "writable": True},
        {"name": "theirs", "hostPath": str(directory / "theirs"), "accounts": ["another"]},
    ]
    with ExitStack() as stack:
        host, up = stack.enter_context(closing(NamespaceHost())), PlaintextUp(directory)
        private, public = (
            Registry(CONTROL_PLANE_ADDRESS, logins={"dev": "s3cret-pull"}),
            Registry(CONTROL_PLANE_ADDRESS),
        )
        # The control plane resolves the public registry's tags. Only the agent may reach the private one.
        up.settings |= {"resolve_image_tags": True, "plain_http_registries": public.host}
        telemetry = [f"{CONTROL_PLANE_ADDRESS}:{port}" for port in (TELEMETRY_PORT, TELEMETRY_PORT + 1)]
        up.settings["allowed_hosts"] = ",".join([public.host, *telemetry])
        up.settings |= {"base_image": f"{public.host}/library/python:{{python}}", "base_python": PYTHON_VERSION}
        agent_host = stack.enter_context(
            AgentHost(host, directory, engine=request.param, registries=[private.host, public.host])
        )
        for part in (host.entered(), private, public, up):
            stack.enter_context(part)
        stack.callback(up.stop)
        _register_shared_cluster(up.plane, agent_host.name)
        ip("address", "add", f"{DENIED_ADDRESS}/32", "dev", "lo")
        allowed_ports = f"{DENIED_ADDRESS}:{OPEN_PORT},{agent_host.address}:{OPEN_PORT}"
        agent_host.join(
            up,
            "--allow-plaintext",
            "--replace-key",
            fake_gpus=f"H100={FAKE_GPU_COUNT}",
            keep_instances=True,
            allowed_hosts=f"{private.host},{public.host},{CONTROL_PLANE_ADDRESS}:{TELEMETRY_PORT},{allowed_ports}",
            denied_networks=f"{DENIED_ADDRESS}/32",
            volumes=json.dumps(volumes),
        )
        add_registry_credential(up.plane, private, "dev", "s3cret-pull")
        yield ContainerRig(agent_host, up, private, public, private.push(image, "acme/model:1"))
        agent_host.agent.stop()


@pytest.fixture
def rig(shared_rig):
    """The control plane, registries and agent host that the tests share.

    After each test, the fixture checks that no instance left anything behind, and that the agent logged no traceback or
    password.
    """
    yield shared_rig
    shared_rig.plane.clear()
    # The engine may finish creating a container after its instance was stopped. The agent sweeps those once a minute.
    until(lambda: not shared_rig.leftovers(), within=2 * DEADLINE)
    assert "Traceback" not in shared_rig.agent_host.agent.output, shared_rig.agent_host.agent.output
    assert "s3cret-pull" not in shared_rig.agent_host.agent.output
