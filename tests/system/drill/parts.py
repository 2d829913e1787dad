"""Wraps each process that a fault can hit, so that all are stopped, killed and started in the same way.

The processes are fnplane's own daemons, third-party servers, and function instances.
"""

import time
from urllib.parse import urlsplit

import psutil

from tests.support.waiting import DEADLINE, until
from tests.system.drill.requests import send_request


class Part:
    name: str

    def __repr__(self):
        return self.name


class DaemonPart(Part):
    """Wraps one of fnplane's own server processes (a daemon) for the fault-injection test.

    Create the wrapper before starting the daemon, because the constructor changes the daemon's working directory to the
    subdirectory `logs/<name>`. The daemon's log goes there too.
    """

    def __init__(self, name, daemon):
        self.name = name
        self.daemon = daemon
        daemon.directory /= f"logs/{name}"
        daemon.directory.mkdir(parents=True)
        self.address = urlsplit(daemon.url).hostname, urlsplit(daemon.url).port
        self.endpoints = [self.address]
        self.is_leaving = False
        self.is_in_rotation = False
        """Whether the process has been seen ready since it last started, and has not been told to stop."""
        self.exited_at = None

    @property
    def process(self):
        return psutil.Process(self.daemon.process.pid)

    def run_by(self, launcher):
        self.daemon.command[:0] = launcher

    def stop(self):
        self.is_leaving, self.is_in_rotation = True, False
        self.daemon.process.terminate()
        # An agent waits until its results are stored. One whose 202 an earlier fault lost is given up after 75 s.
        assert self.daemon.process.wait(2 * DEADLINE) == 0, f"{self.name} did not stop cleanly"
        self.exited_at = time.monotonic()

    def kill(self):
        self.exited_at = time.monotonic()
        self.daemon.kill()

    def start(self):
        self.is_in_rotation = False
        self.daemon.start()
        self.is_leaving = False

    def until_connected_to(self, parts):
        """Wait until the process has a connection to one of `parts`, and return that time."""
        until(lambda: self.is_connected_to(parts), within=2 * DEADLINE, every=0.03)
        return time.monotonic()

    def is_connected_to(self, parts):
        endpoints = {endpoint for part in parts for endpoint in part.endpoints}
        return not endpoints.isdisjoint(connection.raddr for connection in self.process.net_connections())

    def until_listening(self):
        until(lambda: send_request([self], "GET", "/health").status == 200, within=2 * DEADLINE, every=0.2)

    def is_healthy(self):
        assert self.daemon.process.poll() is None, f"{self.name} has exited:\n{self.daemon.output[-2000:]}"
        is_ready = send_request([self], "GET", "/ready", timeout=10).status == 200
        self.is_in_rotation |= is_ready
        return is_ready


class ServerPart(Part):
    def __init__(self, name, server):
        self.name = name
        self.server = server
        self.endpoints = server.endpoints
        self.stop, self.kill, self.start = server.shut_down, server.stop, server.start
        self.is_healthy = getattr(server, "reaches_its_peers", lambda: True)

    @property
    def process(self):
        return psutil.Process(self.server.pid)

    def run_by(self, launcher):
        self.server.launcher = launcher


class InstancePart(Part):
    """A function's process. `start` does nothing, because the control plane replaces the instance by itself."""

    def __init__(self, process, plane):
        environment = process.environ()
        self.name = environment["SECRETS_PATH"].split("/")[-2]
        self.function, self.cluster = environment["NVCF_FUNCTION_NAME"], environment["NVCF_BACKEND"]
        self.process = process
        self._plane = plane

    def stop(self):
        self._plane.http.delete(f"/v2/nvcf/instances/{self.name}").raise_for_status()
        until(lambda: not self.process.is_running())

    def kill(self):
        self.process.kill()
        until(lambda: not self.process.is_running())

    def start(self):
        pass

    def is_healthy(self):
        return True
