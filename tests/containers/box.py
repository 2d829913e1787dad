"""A host with an engine and an agent, joined by a wire to the plane's."""

import base64
import shlex
from contextlib import ExitStack

from tests.containers.engine import Engine
from tests.e2e.commands import Daemon, fnplane
from tests.e2e.network import ip
from tests.e2e.plane import ok
from tests.waiting import until


class Box(ExitStack):
    """It is `subnet`.2, and the plane's host is `subnet`.1. It reaches all that host's addresses, and no others."""

    def __init__(self, plane_host, directory, name="box", subnet="10.78.0", engine=Engine, registries=()):
        super().__init__()
        self.name, self.address = name, f"{subnet}.2"
        self.directory = directory / name
        self.data_dir = self.directory / "data"
        self.engine = engine(registries)
        self._plane_host, self._gateway = plane_host, f"{subnet}.1"

    def __enter__(self):
        self.directory.mkdir()
        self.enter_context(self.engine)
        self._plane_host.wire(self._gateway, self.engine.host, self.address, link=self.name)
        self.callback(self._link, "delete", self.name)
        self.reconnect()
        return self

    def join(self, up, *options, **settings):
        """Register it, with these options, and run the command that that prints, with these settings."""
        self._plane = up.plane
        registered = fnplane(
            "cluster", "register", self.name, "--runtime", "docker", "--data-dir", up.data_dir, *options
        )
        assert registered.returncode == 0, registered.stderr
        key, _, *arguments = shlex.split(registered.stdout)
        own = {"cluster_key": key.partition("=")[2], "data_dir": self.data_dir, "DOCKER_HOST": self.engine.url}
        self.agent = Daemon(self.directory, *arguments, **own | settings)
        self.callback(self.agent.kill)
        self.start_agent()
        until(lambda: self.cluster()["status"] == "READY")
        return self

    def start_agent(self):
        with self.engine.host.entered():
            self.agent.start().until_it_says("has started")

    def cluster(self):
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


def add_login(plane, registry, user, password, **request):
    """Give an account a credential for a registry."""
    secret = {"name": user, "value": base64.b64encode(f"{user}:{password}".encode()).decode()}
    body = {"registryHostname": registry.host, "secret": secret, "artifactTypes": ["CONTAINER"]}
    return ok(plane.http.post("/v2/nvcf/registry-credentials", json=body, **request))["registryCredential"]
