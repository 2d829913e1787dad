"""The setup for container runtime tests: a control plane, image registries, and a host with an agent."""

import os
from contextlib import contextmanager
from dataclasses import dataclass

import httpx2 as httpx
import psutil

from tests.support.commands import FAST_SCALING, Up
from tests.support.containers.agent_host import AgentHost
from tests.support.containers.registry import Registry
from tests.support.plane import Plane, bearer
from tests.support.servers import nats_program
from tests.support.waiting import DEADLINE

CONTROL_PLANE_ADDRESS = "10.78.0.1"
TELEMETRY_PORT = 4318
DENIED_ADDRESS = "10.79.0.1"
"""An IP address of the control plane's host that the tests put in the agent's `denied_networks` setting.

The agent's firewall must block containers' connections to this address, except on `OPEN_PORT` and the DNS port.
"""
OPEN_PORT = 7001
"""A port that the agent's firewall lets containers reach on two hosts that it otherwise blocks.

Those hosts are `DENIED_ADDRESS` and the agent's own host.
"""
FAKE_GPU_COUNT = psutil.virtual_memory().total >> 29
"""The number of fake GPUs that the agent offers: one for each 512 MiB of the machine's memory.

The agent divides the machine's memory among instances in proportion to their GPUs. An instance with one GPU therefore
gets at most about 512 MiB, a limit that a test can exceed quickly.
"""


@dataclass
class ContainerRig:
    """A control plane, an agent's host and two registries, for tests of the container runtime.

    It starts and stops nothing. The `shared_rig` fixture in tests/system/containers passes it parts that already run.
    """

    agent_host: AgentHost
    up: Up
    private: Registry
    public: Registry
    image: str
    """The name of the test function's image in the private registry. The default account has a credential for it."""

    @property
    def plane(self):
        return self.up.plane

    def function(self, image=None, *, plane=None, environment=None, **fields):
        """Register a function that runs `image`, or by default the test function's image from the private registry."""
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
        container_dirs = (self.agent_host.data_dir / "containers").iterdir()
        return [*self.agent_host.engine.containers(), *networks, *self.agent_host.engine.firewall(), *container_dirs]

    @contextmanager
    def other_account(self):
        """Yield a client of the control plane for the account `another`, and delete its functions afterwards."""
        scopes = ("register_function", "deploy_function", "invoke_function", "list_functions", "delete_function")
        key = bearer(self.plane.key(*scopes, account="another")["value"])
        other_plane = Plane.__new__(Plane)
        with httpx.Client(base_url=self.plane.url, headers=key, timeout=DEADLINE, trust_env=False) as http:
            vars(other_plane).update(vars(self.plane), http=http, functions=[], tasks=[], teams=[])
            try:
                yield other_plane
            finally:
                other_plane.clear()


class PlaintextUp(Up):
    """An `fnplane up` that listens on every address without TLS, so that another host can join it.

    The constructor does not start it. `start()` or a `with` block does.
    """

    def __init__(self, directory):
        options = ["--host", "0.0.0.0", "--domain", CONTROL_PLANE_ADDRESS, "--allow-plaintext", "--bus", "spawn"]
        super().__init__(
            directory,
            *options,
            PATH=f"{nats_program().parent}:{os.environ['PATH']}",
            allowed_hosts=CONTROL_PLANE_ADDRESS,
            **FAST_SCALING,
        )
