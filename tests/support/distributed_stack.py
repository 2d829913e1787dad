"""A control plane with one process per replica, a gateway and an agent, on real Cassandra, NATS and Vault."""

import secrets
import shlex

import httpx2 as httpx

from fnplane_launcher import catalog
from tests.support.commands import Daemon, fnplane, kill_all_in
from tests.support.managed import ManagedStack
from tests.support.plane import Plane
from tests.support.servers import NatsServer, free_port
from tests.support.servers.nats import NatsMember
from tests.support.waiting import DEADLINE, until


def status_of(url):
    """Return the HTTP status of a GET to `url`, or None if the connection fails."""
    try:
        return httpx.get(url, trust_env=False, verify=False, timeout=DEADLINE).status_code
    except httpx.TransportError:
        return None


class DistributedStack(ManagedStack):
    """A context manager that runs every service as separate processes.

    The constructor generates the secrets and chooses the ports, but starts no server, so a test can still change a
    daemon's settings. The `with` block starts NATS, the services, the gateways and an agent, waits until they are
    ready, and sets `plane` and `agent`. It kills them all on exit. The caller starts and stops `cassandra` and `vault`.

    `replicas[service]` lists a service's daemons, each of which has a `url`. `settings` are passed to every service.
    """

    def __init__(self, directory, cassandra, vault, *, copies=2, gateways=1, buses=1, **settings):
        super().__init__()
        self.directory = directory
        self.secrets = directory / "secrets"
        assert fnplane("generate-secrets", self.secrets).returncode == 0
        nats_auth_config = (self.secrets / "nats" / "login.conf").read_text()
        self.buses = NatsMember.cluster(buses, nats_auth_config) if buses > 1 else [NatsServer(nats_auth_config)]
        self.nats, bus_url = self.buses[0], ",".join(bus.url for bus in self.buses)
        self.prefix = f"t{secrets.token_hex(4)}_"
        counts = dict.fromkeys(catalog.SERVICES, copies) | {"gateway": gateways}
        ports = {service: [free_port() for _ in range(count)] for service, count in counts.items()}
        self.settings = {
            **{f"{service}_url": ",".join(f"http://127.0.0.1:{port}" for port in ports[service]) for service in ports},
            "store": cassandra.url,
            "store_keyspace_prefix": self.prefix,
            "bus": bus_url,
            "agent_bus": bus_url,
            "blobs": directory / "blobs",
            "vault": vault.url,
            "vault_prefix": self.prefix,
            "VAULT_TOKEN": vault.token,
            **settings,
        }
        self.replicas = {service: [self._replica(service, port) for port in ports[service]] for service in ports}
        self.url = self.replicas["gateway"][0].url

    def _start(self):
        self.callback(kill_all_in, self.directory)
        # Start the services in reverse dependency order, and before NATS, because they must tolerate any start order.
        for daemon in reversed(self.daemons):
            self.callback(daemon.start().kill)
        for bus in self.buses:
            self.enter_context(bus)
        self.until_ready()
        self.plane = self.connect(self.url)
        self._add_hosts()

    def _add_hosts(self):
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
            daemon.until_output_matches("is up at")
            until(lambda daemon=daemon: status_of(f"{daemon.url}/ready") == 200, within=2 * DEADLINE)

    def add_host(self, name, *options):
        agent = self.register_host(name, *options).start()
        agent.until_output_matches("has started")
        until(lambda: status_of(f"{agent.url}/ready") == 200)
        return agent

    def register_host(self, name, *options):
        """Register a cluster, and return a `Daemon` that will run the cluster's agent once the caller starts it."""
        registered = fnplane(
            "cluster", "register", name, "--server", self.url, "--region", "local", token=self.plane.token
        )
        assert registered.returncode == 0, registered.stderr
        key, _, *arguments = shlex.split(registered.stdout)
        port = free_port()
        options = (*options, "--data-dir", self.directory / f"agent-{name}", "--port", port)
        agent = Daemon(self.directory, *arguments, *options, cluster_key=key.partition("=")[2])
        agent.url = f"http://127.0.0.1:{port}"
        self.callback(agent.kill)
        return agent

    def _replica(self, service, port):
        own = {} if service == "gateway" else {"secrets_dir": self.secrets / service, "trusted_proxies": "127.0.0.1"}
        daemon = Daemon(self.directory, "serve", service, "--port", port, **self.settings, **own)
        daemon.url = f"http://127.0.0.1:{port}"
        return daemon
