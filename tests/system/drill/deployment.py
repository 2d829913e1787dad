"""The system that faults are injected into.

It has two replicas of every service and of the gateway, three NATS servers, and two clusters.
"""

import random
import shutil
from contextlib import ExitStack, contextmanager

from tests.support.commands import fnplane
from tests.support.distributed_stack import DistributedStack
from tests.support.network import NamespaceHost
from tests.support.plane import bearer
from tests.support.servers import VaultServer, free_port
from tests.support.servers.cassandra import CassandraMember
from tests.support.servers.process import run_in_parallel
from tests.support.waiting import DEADLINE, until
from tests.system.drill.firewall import Firewall
from tests.system.drill.parts import DaemonPart, ServerPart
from tests.system.drill.requests import send_request

CLUSTERS = ("east", "west")
SILENCE_SECONDS = 20


class DrillDeployment(DistributedStack):
    """A distributed control plane into whose processes a test can inject faults.

    The constructor starts nothing. A `with` block starts the services, the gateways, NATS and two agents. The caller
    must start the `cassandra` and `vault` servers itself.

    `parts` maps each role, such as `gateway` or `nats`, to its processes. The agents are added to it when the block
    starts. If `firewall` is given, a test can also cut these processes off from the network. A cluster is
    lost once its agent has been silent for `silence` seconds.
    """

    def __init__(self, directory, cassandra, vault, firewall=None, *, silence=120, **settings):
        # Calls avoid an instance on which a killed replica has left gRPC sessions, until these expire.
        settings |= {"cluster_silence": f"PT{silence}S", "binding_idle_seconds": 3}
        super().__init__(directory, cassandra, vault, gateways=2, buses=3, **settings)
        self.firewall = firewall
        self.cluster_silence = silence
        self.parts = {}
        self.add_parts(ServerPart, "nats", self.buses)
        for service, daemons in self.replicas.items():
            self.add_parts(DaemonPart, service, daemons)
        for frontend in self.parts["invocation"]:
            # Calls carry the frontend's region, so the function can record which replica sent each one.
            frontend.daemon.settings |= {"region": frontend.name, "grpc_port": (port := free_port())}
            frontend.grpc_address = ("127.0.0.1", port)
            frontend.endpoints.append(frontend.grpc_address)

    def add_parts(self, kind, role, targets, names=None):
        names = names or [f"{role}-{number + 1}" for number in range(len(targets))]
        self.parts[role] = [kind(name, thing) for name, thing in zip(names, targets, strict=True)]
        for part in self.parts[role] if self.firewall else ():
            part.run_by(self.firewall.launcher(part.name))

    def _add_hosts(self):
        agents = [self.register_host(name, "--server", self.settings["gateway_url"]) for name in CLUSTERS]
        self.add_parts(DaemonPart, "agent", agents, CLUSTERS)
        for agent in agents:
            agent.settings["keep_instances"] = True
            agent.start()
        self.until_healthy()

    @property
    def all_parts(self):
        return [part for parts in self.parts.values() for part in parts]

    def until_healthy(self, *also):
        for part in (*also, *(part for part in self.all_parts if isinstance(part, DaemonPart))):
            until(part.is_healthy, within=2 * DEADLINE, every=0.2)

    def request(self, method, path, body=None, headers=None):
        """Send a request as the admin through a random gateway, preferring one that is not being stopped."""
        gateways = sorted(self.parts["gateway"], key=lambda gateway: (gateway.is_leaving, random.random()))
        return send_request(gateways, method, path, bearer(self.plane.token) | (headers or {}), body)

    def cutting(self, parts):
        return self.firewall.cutting([it.name for it in parts], {it.name: it.endpoints for it in self.all_parts})

    def clients_of(self, parts):
        """Return the names of the `invocation` replicas and agents that are connected to any process in `parts`.

        The fault-injection test uses this to find the clients of the NATS servers that it is about to disrupt.
        """
        bus_clients = self.parts["invocation"] + self.parts["agent"]
        return frozenset(it.name for it in bus_clients if it.is_connected_to(parts))


@contextmanager
def full_deployment(directory):
    """Yield a control plane with its own three-node Cassandra ring and vault, and a firewall to cut processes off.

    Everything runs in a new network namespace. The calling thread is in that namespace until the block ends.
    """
    with ExitStack() as stack:
        host = NamespaceHost()
        stack.callback(host.close)
        stack.enter_context(host.entered())
        ring, vault = CassandraMember.ring(3), VaultServer()
        for member in ring:
            stack.callback(member.remove)
        store = ",".join([ring[0].url, *(member.host for member in ring[1:])])
        vault.launcher = (firewall := Firewall(host)).launcher("vault-1")
        stack.enter_context(vault)
        site = DrillDeployment(directory, ring[0], vault, firewall, silence=SILENCE_SECONDS, store=store)
        site.parts["vault"] = [ServerPart("vault-1", vault)]
        site.add_parts(ServerPart, "cassandra", ring)
        run_in_parallel(CassandraMember.start, ring)
        until(lambda: all(member.reaches_its_peers() for member in ring))
        migrated = fnplane("migrate", **site.settings)
        assert migrated.returncode == 0, migrated.stderr
        run_in_parallel(CassandraMember.save_schema, ring)
        stack.enter_context(site)
        for part in (*site.parts["cassandra"], *site.parts["nats"]):
            stack.callback(shutil.copy, part.server.directory / "log", directory / "logs" / f"{part.name}.log")
        yield site
