"""Fixtures that start a control plane and registries on one host, and an agent on a second host.

The second host runs Docker and Podman in turn.
"""

import json
import os
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass

import httpx
import psutil
import pytest
from joserfc.jwk import ECKey, KeySet

from tests.containers.box import Box, add_login
from tests.containers.engine import Engine, Podman
from tests.containers.registry import Registry
from tests.containers.stand_in import stand_in
from tests.e2e.commands import Up
from tests.e2e.conftest import QUICK_STEPS
from tests.e2e.network import Host, ip
from tests.e2e.plane import Plane, bearer, ok
from tests.servers import nats_program
from tests.waiting import DEADLINE, until

PLANE = "10.78.0.1"
TELEMETRY_PORT = 4318
DENIED = "10.79.0.1"
"""An address of the control plane's host that containers may not reach."""
OPEN_PORT = 7001
"""A port that containers may reach even on the denied address and on the agent's host."""
GPUS = psutil.virtual_memory().total >> 29
"""There is one fake GPU for each 512 MiB of memory, so a one-GPU instance soon runs out of memory."""


@dataclass
class Rig:
    """A control plane, an agent's host and two registries, for tests of the container runtime."""

    agent_host: Box
    plane: Plane
    private: Registry
    public: Registry
    image: str
    """The stand-in image. It is in the private registry, for which the default account has a credential."""

    def function(self, image=None, *, plane=None, environment=None, **fields):
        """Register a function that runs `image`, or by default the private stand-in image."""
        variables = [{"key": key, "value": value} for key, value in (environment or {}).items()]
        definition = {"name": "stand-in", "inferenceUrl": "/inspect", "containerEnvironment": variables}
        return (plane or self.plane).register(definition | {"containerImage": image or self.image} | fields)

    def container(self, function):
        """Return the id of the container of the function's only instance."""
        (instance,) = function.instances()
        (container,) = self.agent_host.engine.containers(f"fnplane.instance={instance['instanceId']}")
        return container

    def leftovers(self):
        """Return the containers, networks, firewall tables and directories that the agent has not removed."""
        networks = self.agent_host.engine.docker(
            "network", "ls", "--quiet", "--filter", "label=fnplane.cluster"
        ).split()
        homes = (self.agent_host.data_dir / "containers").iterdir()
        return [*self.agent_host.engine.containers(), *networks, *self.agent_host.engine.firewall(), *homes]

    @contextmanager
    def other_account(self):
        """Yield a client of the control plane for the account `another`, and delete its functions afterwards."""
        scopes = ("register_function", "deploy_function", "invoke_function", "list_functions", "delete_function")
        key = bearer(self.plane.key(*scopes, account="another")["value"])
        theirs = Plane.__new__(Plane)
        with httpx.Client(base_url=self.plane.url, headers=key, timeout=DEADLINE, trust_env=False) as http:
            vars(theirs).update(vars(self.plane), http=http, functions=[])
            try:
                yield theirs
            finally:
                theirs.clear()


class OpenUp(Up):
    """An `fnplane up` that listens on every address without TLS, so that another host can join it."""

    def __init__(self, directory):
        options = ["--host", "0.0.0.0", "--domain", PLANE, "--allow-plaintext", "--bus", "spawn"]
        super().__init__(
            directory,
            *options,
            PATH=f"{nats_program().parent}:{os.environ['PATH']}",
            allowed_hosts=PLANE,
            **QUICK_STEPS,
        )


def _open_to_all(plane, name):
    """Register a placeholder cluster that is open to every account.

    `fnplane cluster register --replace-key` then takes it over.
    """
    keys = json.dumps(KeySet([ECKey.generate_key(auto_kid=True)]).as_dict(private=False))
    cluster = {"clusterName": name, "clusterGroupName": name, "ncaId": "nvcf-default", "authorizedNCAIds": ["*"]}
    cluster |= {"cloudProvider": "ON-PREM", "region": "here", "nvcaVersion": "0", "jwks": keys, "oidcIssuer": "none"}
    ok(plane.http.post("/v1/accounts/nvcf-default/clusters", json=cluster))


@pytest.fixture(scope="module", params=[Engine, Podman], ids=["docker", "podman"])
def shared_rig(request, tmp_path_factory):
    directory, image = tmp_path_factory.mktemp("rig"), stand_in()
    for name in ("weights", "scratch", "theirs"):
        (directory / name).mkdir()
    (directory / "weights" / "config.json").write_text("{}")
    volumes = [
        {"name": "weights", "hostPath": str(directory / "weights"), "accounts": ["*"]},
        {"name": "scratch", "hostPath": str(directory / "scratch"), "accounts": ["nvcf-default"], "writable": True},
        {"name": "theirs", "hostPath": str(directory / "theirs"), "accounts": ["another"]},
    ]
    with ExitStack() as stack:
        host, up = stack.enter_context(closing(Host())), OpenUp(directory)
        private, public = Registry(PLANE, logins={"dev": "s3cret-pull"}), Registry(PLANE)
        box = stack.enter_context(Box(host, directory, engine=request.param, registries=[private.host, public.host]))
        for part in (host.entered(), private, public, up):
            stack.enter_context(part)
        stack.callback(up.stop)
        _open_to_all(up.plane, box.name)
        ip("address", "add", f"{DENIED}/32", "dev", "lo")
        opened = f"{DENIED}:{OPEN_PORT},{box.address}:{OPEN_PORT}"
        box.join(
            up,
            "--allow-plaintext",
            "--replace-key",
            fake_gpus=f"H100={GPUS}",
            keep_instances=True,
            allowed_hosts=f"{private.host},{public.host},{PLANE}:{TELEMETRY_PORT},{opened}",
            denied_networks=f"{DENIED}/32",
            volumes=json.dumps(volumes),
        )
        add_login(up.plane, private, "dev", "s3cret-pull")
        yield Rig(box, up.plane, private, public, private.push(image, "acme/model:1"))
        box.agent.stop()


@pytest.fixture
def rig(shared_rig):
    """The shared rig. After each test, it checks that no instance left anything behind and that the agent logged no
    traceback or password.
    """
    yield shared_rig
    shared_rig.plane.clear()
    until(lambda: not shared_rig.leftovers())
    assert "Traceback" not in shared_rig.agent_host.agent.output, shared_rig.agent_host.agent.output
    assert "s3cret-pull" not in shared_rig.agent_host.agent.output
