"""A simulated machine with a container engine and an agent, linked to the control plane's host."""

import base64
import shlex

from tests.support.commands import Daemon, fnplane
from tests.support.containers.engine import DockerEngine
from tests.support.managed import ManagedStack
from tests.support.network import ip
from tests.support.plane import ok
from tests.support.waiting import until


class AgentHost(ManagedStack):
    """A simulated machine: a network namespace that runs a container engine and, after `join`, an agent.

    The constructor only installs the engine's packages. A `with` block creates the machine and starts the engine.
    `join()` then registers the machine as a cluster and starts the agent. Leaving the block ends both processes.

    The machine is linked to the control plane's host by a private network. `subnet` gives the first three octets of
    that network's addresses. This machine's address ends in .2, and that of the control plane's host ends in .1. This
    machine can reach any address of the control plane's host, and no other host.
    """

    def __init__(self, plane_host, directory, name="box", subnet="10.78.0", engine=DockerEngine, registries=()):
        super().__init__()
        self.name, self.address = name, f"{subnet}.2"
        self.directory = directory / name
        self.data_dir = self.directory / "data"
        self.engine = engine(registries)
        self._plane_host, self._gateway = plane_host, f"{subnet}.1"

    def _start(self):
        self.directory.mkdir()
        self.enter_context(self.engine)
        self._plane_host.wire(self._gateway, self.engine.host, self.address, link=self.name)
        self.callback(self._link, "delete", self.name)
        self.reconnect()

    def join(self, up, *options, **settings):
        """Register this host as a cluster, start its agent, and wait until the cluster is ready.

        `options` are passed to `fnplane cluster register`, which prints the command that starts the agent. That command
        is run with `settings` in its environment.
        """
        self._plane = up.plane
        registered = fnplane(
            "cluster", "register", self.name, "--runtime", "docker", "--data-dir", up.data_dir, *options
        )
        assert registered.returncode == 0, registered.stderr
        key, _, *arguments = shlex.split(registered.stdout)
        host_settings = {
            "cluster_key": key.partition("=")[2],
            "data_dir": self.data_dir,
            "DOCKER_HOST": self.engine.url,
        }
        self.agent = Daemon(self.directory, *arguments, **host_settings | settings)
        self.callback(self.agent.kill)
        self.start_agent()
        until(lambda: self.cluster()["status"] == "READY")
        return self

    def start_agent(self):
        with self.engine.host.entered():
            self.agent.start().until_output_matches("has started")

    def cluster(self):
        """Return this host's cluster as the API lists it."""
        clusters = ok(self._plane.http.get("/v1/accounts/nvcf-default/clusters"))
        return next(cluster for cluster in clusters if cluster["clusterName"] == self.name)

    def cut_off(self):
        self._link("set", self.name, "down")

    def reconnect(self):
        self._link("set", self.name, "up")
        with self.engine.host.entered():
            ip("route", "replace", "default", "via", self._gateway)

    def _link(self, *arguments):
        with self.engine.host.entered():
            ip("link", *arguments)


def add_registry_credential(plane, registry, user, password, *, team=None, **request):
    """Add a credential for a container registry to a team's account, or else to the admin's, and return its JSON."""
    secret = {"name": user, "value": base64.b64encode(f"{user}:{password}".encode()).decode()}
    body = {"registryHostname": registry.host, "secret": secret, "artifactTypes": ["CONTAINER"]}
    path = f"{team.path if team else '/v2/nvcf'}/registry-credentials"
    return ok(plane.http.post(path, json=body, **request))["registryCredential"]
