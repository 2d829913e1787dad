"""Runs Docker or Podman in private Linux namespaces.

The engine cannot reach outside networks, and leaves no firewall rule, mount or process behind.
"""

import base64
import json
import os
import shlex
import subprocess
import tempfile
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import psutil

from tests.support.cgroups import remove_cgroup
from tests.support.commands import environment
from tests.support.managed import ManagedStack
from tests.support.network import NamespaceHost
from tests.support.servers.programs import install_debian_packages
from tests.support.waiting import DEADLINE, until

_TOOLS = {
    "catatonit": "catatonit",
    "dockerd": "docker.io",
    "ip": "iproute2",
    "iptables": "iptables",
    "nft": "nftables",
    "ps": "procps",
}
_UNSHARE = ["unshare", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc", "catatonit", "--"]
_COMMAND_SECONDS = 900


class DockerEngine(ManagedStack):
    """A Docker daemon for one set of tests, isolated from any Docker that the machine already runs.

    The constructor only installs missing Debian packages. A `with` block starts the daemon in a new network namespace,
    and sets the attributes `host`, `url` and `directory`. Leaving the block removes the daemon and its containers and
    files.

    Inside the block, a test can stop the daemon and restart it with `start()`. Containers keep running meanwhile.
    `registries` lists the image registries that the daemon may reach over plain HTTP.
    """

    packages = _TOOLS

    def __init__(self, registries=()):
        assert os.geteuid() == 0, "These tests start a container engine, so they must run as root."
        super().__init__()
        install_debian_packages(self.packages)
        self._registries = registries

    def _start(self):
        self.host = self.enter_context(closing(NamespaceHost()))
        self.directory = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="fnplane-engine-")))
        self.url = f"unix://{self.directory}/engine.sock"
        self.callback(remove_cgroup, self.directory.name)
        self._daemon = self._command()
        command = [*_UNSHARE, "sh", Path(__file__).with_name("engine.sh"), *self._daemon]
        with (self.directory / "log").open("wb") as log, self.host.entered():
            # The script's standard input closes however this process ends, and that ends everything in the namespaces.
            self._process = self.enter_context(
                subprocess.Popen(command, cwd=self.directory, stdin=subprocess.PIPE, stdout=log, stderr=log, bufsize=0)
            )
        inherited = {name: it for name, it in environment().items() if not name.startswith(("DOCKER_", "COMPOSE_"))}
        engine_variables = {
            "DOCKER_HOST": self.url,
            "DOCKER_CONFIG": str(self.directory / "client"),
            "DOCKER_BUILDKIT": "0",
        }
        self.environment = inherited | engine_variables
        self.start()

    def _command(self):
        insecure = [f"--insecure-registry={registry}" for registry in self._registries]
        return [
            "dockerd",
            "--host",
            self.url,
            "--cgroup-parent",
            f"/{self.directory.name}",
            "--live-restore",
            *insecure,
        ]

    def start(self):
        self._process.stdin.write(b"\n")
        try:
            until(lambda: self.attempt("docker", "version").returncode == 0, within=2 * DEADLINE)
        except AssertionError:
            log = (self.directory / "log").read_text()
            raise RuntimeError(f"The engine did not start. Its log ends:\n{log[-4000:]}") from None

    @contextmanager
    def stopped(self):
        daemon = until(self._find_daemon)
        daemon.terminate()
        with suppress(psutil.NoSuchProcess):
            until(lambda: not daemon.is_running() or daemon.status() == psutil.STATUS_ZOMBIE)
        try:
            yield
        finally:
            self.start()

    @contextmanager
    def frozen(self):
        daemon = until(self._find_daemon)
        daemon.suspend()
        try:
            yield
        finally:
            daemon.resume()

    def _find_daemon(self):
        for process in psutil.Process(self._process.pid).children(recursive=True):
            with suppress(psutil.Error):
                if self.url in process.cmdline() and process.name() in ("dockerd", "podman"):
                    return process
        return None

    def attempt(self, *command, variables=None, **options):
        """Run a program, such as `docker`, with `DOCKER_HOST` set to this engine, and return the finished process.

        `command` includes the program's name. The exit code is not checked.
        """
        env = self.environment | (variables or {})
        options = options or {"stdin": subprocess.DEVNULL}
        return subprocess.run(command, env=env, capture_output=True, text=True, timeout=_COMMAND_SECONDS, **options)

    def docker(self, *arguments, **options):
        return checked_output(self.attempt("docker", *arguments, **options))

    def load(self, image, name):
        self.docker("load", "--input", image.save(self.directory / "image.tar", name))
        return name

    def containers(self, label="fnplane.cluster"):
        """Return the ids of the containers with this label, whether or not they are running."""
        return self.docker("ps", "--all", "--quiet", "--filter", f"label={label}").split()

    def inspect(self, container):
        return json.loads(self.docker("container", "inspect", container))[0]

    def firewall(self):
        """Return the nftables tables that agents have made on the engine's host, as `nft` prints them."""
        with self.host.entered():
            tables = checked_output(self.attempt("nft", "list", "ruleset", "inet"))
        return [table for table in tables.split("table inet ") if table.startswith("fnplane_")]

    def as_localhost(self):
        """Return a context manager that moves this thread into the container engine's network namespace.

        Inside the `with` block, the ports that containers publish can be reached on 127.0.0.1.
        """
        return self.host.entered()


class PodmanEngine(DockerEngine):
    """A Podman service for one set of tests, controlled with Docker's command-line client.

    As with `DockerEngine`, the constructor only installs packages, and a `with` block starts the service.

    Podman reads Container Device Interface (CDI) files, which describe GPUs, from `cdi` under `self.directory`.
    """

    packages = _TOOLS | {"podman": "podman", "/usr/lib/cni/bridge": "containernetworking-plugins"}

    def _command(self):
        registries = self.directory / "registries.conf"
        registries.write_text("".join(f'[[registry]]\nlocation = "{it}"\ninsecure = true\n' for it in self._registries))
        # Use runc, because Podman's default, crun, cannot run where both versions of cgroups are mounted.
        options = ["--runtime", "runc", "--cgroup-manager", "cgroupfs", "--events-backend", "file"]
        service = ["podman", *options, "system", "service", "--time", "0", self.url]
        return ["env", f"CONTAINERS_REGISTRIES_CONF={registries}", *service]

    def write_client(self, path):
        """Write a script to `path` that runs Podman's own command-line program beside the service."""
        daemon = until(self._find_daemon)
        program = shlex.join(daemon.cmdline()[: daemon.cmdline().index("system")])
        registries = f"CONTAINERS_REGISTRIES_CONF={self.directory / 'registries.conf'}"
        variables = f"unset DOCKER_CONFIG; export PATH={shlex.quote(os.environ['PATH'])} {registries}"
        path.write_text(f'#!/bin/sh\n{variables}\nexec nsenter -t {daemon.pid} -m -n -p {program} "$@"\n')
        path.chmod(0o755)

    @contextmanager
    def logged_in(self, registry, user, password):
        """Give Podman registry credentials of its own for the block, as `podman login` on its host would."""
        path = Path(f"/proc/{until(self._find_daemon).pid}/root/run/containers/0/auth.json")
        path.parent.mkdir(parents=True, exist_ok=True)
        encoded_credentials = base64.b64encode(f"{user}:{password}".encode()).decode()
        path.write_text(json.dumps({"auths": {registry: {"auth": encoded_credentials}}}))
        try:
            yield
        finally:
            path.unlink()

    def _start(self):
        self.callback(remove_cgroup, "libpod_parent")
        super()._start()


def checked_output(result):
    """Assert that a finished command succeeded, and return its standard output."""
    assert result.returncode == 0, f"{result.args} failed:\n{result.stdout[-4000:]}{result.stderr[-4000:]}"
    return result.stdout.strip()
