"""A plane of separate processes on real Cassandra, NATS and Vault, behind the gateway and with an agent of its own."""

import secrets
import shlex
from contextlib import ExitStack

import httpx

from fnplane import catalog
from tests.e2e.commands import Daemon, fnplane, kill_all_in
from tests.e2e.plane import Plane
from tests.servers import NatsServer, free_port
from tests.waiting import DEADLINE, until


def status_of(url):
    try:
        return httpx.get(url, trust_env=False, verify=False, timeout=DEADLINE).status_code
    except httpx.TransportError:
        return None


class Separate(ExitStack):
    """`replicas[service]` are its daemons, each with a `url`. `settings` go to every service."""

    def __init__(self, directory, cassandra, vault, *, copies=2, **settings):
        super().__init__()
        self.directory = directory
        self.secrets = directory / "secrets"
        assert fnplane("generate-secrets", self.secrets).returncode == 0
        self.nats = NatsServer((self.secrets / "nats" / "login.conf").read_text())
        self.prefix = f"t{secrets.token_hex(4)}_"
        ports = {service: [free_port() for _ in range(copies)] for service in catalog.SERVICES} | {
            "gateway": [free_port()]
        }
        self.settings = {
            **{f"{service}_url": ",".join(f"http://127.0.0.1:{port}" for port in ports[service]) for service in ports},
            "store": cassandra.url,
            "store_keyspace_prefix": self.prefix,
            "bus": self.nats.url,
            "agent_bus": self.nats.url,
            "blobs": directory / "blobs",
            "vault": vault.url,
            "vault_prefix": self.prefix,
            "VAULT_TOKEN": vault.token,
            **settings,
        }
        self.url = self.settings["gateway_url"]
        self.replicas = {service: [self._replica(service, port) for port in ports[service]] for service in ports}

    def __enter__(self):
        with ExitStack() as undo:
            undo.callback(self.close)
            self.callback(kill_all_in, self.directory)
            self._start()
            undo.pop_all()
        return self

    def _start(self):
        # Against the order of their needs, and before their bus: they must manage in any order.
        for daemon in reversed(self.daemons):
            self.callback(daemon.start().kill)
        self.enter_context(self.nats)
        self.until_ready()
        self.plane = self.connect(self.url)
        self.agent = self.add_host("local", "--fake-gpus", "H100=4,L40S=1")

    @property
    def daemons(self):
        return [daemon for daemons in self.replicas.values() for daemon in daemons]

    @property
    def bootstrap_secret(self):
        return (self.secrets / "apikeys" / "fnplane_bootstrap_secret").read_text().strip()

    def connect(self, url):
        plane = Plane(url, self.directory, bootstrap_secret=self.bootstrap_secret)
        self.callback(plane.close)
        return plane

    def until_ready(self, *daemons):
        for daemon in daemons or self.daemons:
            daemon.until_it_says("is up at")
            until(lambda daemon=daemon: status_of(f"{daemon.url}/ready") == 200, within=2 * DEADLINE)

    def add_host(self, name, *options):
        """Register a cluster, and run the line that was printed for it."""
        registered = fnplane(
            "cluster", "register", name, "--server", self.url, "--region", "local", token=self.plane.token
        )
        assert registered.returncode == 0, registered.stderr
        key, _, *arguments = shlex.split(registered.stdout)
        port = free_port()
        options = (*options, "--data-dir", self.directory / f"agent-{name}", "--port", port)
        agent = Daemon(self.directory, *arguments, *options, cluster_key=key.partition("=")[2])
        agent.url = f"http://127.0.0.1:{port}"
        self.callback(agent.start().kill)
        agent.until_it_says("has started")
        until(lambda: status_of(f"{agent.url}/ready") == 200)
        return agent

    def _replica(self, service, port):
        own = {} if service == "gateway" else {"secrets_dir": self.secrets / service}
        daemon = Daemon(self.directory, "serve", service, "--port", port, **self.settings, **own)
        daemon.url = f"http://127.0.0.1:{port}"
        return daemon
