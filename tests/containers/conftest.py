"""A plane and its registries on one host, and for each engine in turn a second host with an agent."""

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
DENIED, OPEN_PORT = "10.79.0.1", 7001
"""An address of the plane's host that containers may not reach, and a port that is allowed there and on the box."""
GPUS = psutil.virtual_memory().total >> 29
"""So many that one's share of the memory is soon used up."""


@dataclass
class Rig:
    box: Box
    plane: Plane
    private: Registry
    public: Registry
    image: str
    """In the private registry, for which the default account has a credential."""

    def function(self, image=None, *, plane=None, environment=None, **fields):
        variables = [{"key": key, "value": value} for key, value in (environment or {}).items()]
        definition = {"name": "stand-in", "inferenceUrl": "/inspect", "containerEnvironment": variables}
        return (plane or self.plane).register(definition | {"containerImage": image or self.image} | fields)

    def container(self, function):
        (instance,) = function.instances()
        (container,) = self.box.engine.containers(f"fnplane.instance={instance['instanceId']}")
        return container

    def leftovers(self):
        networks = self.box.engine.docker("network", "ls", "--quiet", "--filter", "label=fnplane.cluster").split()
        homes = (self.box.data_dir / "containers").iterdir()
        return [*self.box.engine.containers(), *networks, *self.box.engine.firewall(), *homes]

    @contextmanager
    def stranger(self):
        """The plane, as another account sees it."""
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
    """`fnplane cluster register --replace-key` then takes it over."""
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
    """Every test also shows that nothing is left of its instances."""
    yield shared_rig
    shared_rig.plane.clear()
    until(lambda: not shared_rig.leftovers())
    assert "Traceback" not in shared_rig.box.agent.output, shared_rig.box.agent.output
    assert "s3cret-pull" not in shared_rig.box.agent.output
