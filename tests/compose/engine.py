"""A Docker engine in namespaces of its own. It has no route out, and leaves no rule, mount or process behind."""

import ctypes
import os
import shutil
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from tests.e2e.commands import environment
from tests.servers.programs import installed, run_installer
from tests.waiting import DEADLINE, until

COMPOSE_VERSION = "5.5.1"

_DEBIAN_PACKAGES = {
    "busybox": "busybox-static",
    "catatonit": "catatonit",
    "dockerd": "docker.io",
    "ip": "iproute2",
    "iptables": "iptables",
    "ps": "procps",
}
_UNSHARE = ["unshare", "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc", "catatonit", "--"]
_COMMAND_SECONDS = 900


def conda_environment(name, *packages):
    def install(home):
        run_installer(
            home, "micromamba", "create", "--yes", "--quiet", "--prefix", "./env", "-c", "conda-forge", *packages
        )

    return installed(name, install) / "env"


def _install_engine():
    if missing := [package for program, package in _DEBIAN_PACKAGES.items() if not shutil.which(program)]:
        apt = (Path("/"), "apt-get", "--option", "DPkg::Lock::Timeout=300")
        run_installer(*apt, "update")
        run_installer(*apt, "install", "--yes", "--no-install-recommends", *missing, DEBIAN_FRONTEND="noninteractive")


class Engine(ExitStack):
    def __enter__(self):
        assert os.geteuid() == 0, "The compose tests start a Docker engine, so they must run as root."
        _install_engine()
        home = conda_environment(f"docker-compose-{COMPOSE_VERSION}", f"docker-compose={COMPOSE_VERSION}")
        self.compose_program = next(path for path in home.rglob("docker-compose") if path.is_file())
        with ExitStack() as undo:
            undo.callback(self.close)
            self._start()
            undo.pop_all()
        return self

    def _start(self):
        self.directory = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="fnplane-docker-")))
        self.callback(_remove_cgroups, self.directory.name)
        command = [*_UNSHARE, "sh", Path(__file__).with_name("engine.sh"), self.directory.name]
        log = self.directory / "log"
        with log.open("wb") as output:
            # Its input closes however this process ends, and everything in the namespaces then goes too.
            self._process = self.enter_context(
                subprocess.Popen(command, cwd=self.directory, stdin=subprocess.PIPE, stdout=output, stderr=output)
            )
        inherited = {name: it for name, it in environment().items() if not name.startswith(("DOCKER_", "COMPOSE_"))}
        self.environment = inherited | {
            "DOCKER_HOST": f"unix://{self.directory}/docker.sock",
            "DOCKER_CONFIG": str(self.directory / "client"),
            "DOCKER_BUILDKIT": "0",
        }
        try:
            until(lambda: self.attempt("docker", "version").returncode == 0, within=2 * DEADLINE)
        except AssertionError:
            raise RuntimeError(f"dockerd did not start. Its log ends:\n{log.read_text()[-4000:]}") from None

    def attempt(self, *command, variables=None, **options):
        env = self.environment | (variables or {})
        options = options or {"stdin": subprocess.DEVNULL}
        return subprocess.run(command, env=env, capture_output=True, text=True, timeout=_COMMAND_SECONDS, **options)

    def docker(self, *arguments, **options):
        return output_of(self.attempt("docker", *arguments, **options))

    @contextmanager
    def as_localhost(self):
        """Within the block, this thread's loopback is the engine's, where ports are published."""
        with Path("/proc/thread-self/ns/net").open() as ours, Path(f"/proc/{self._process.pid}/ns/net").open() as its:
            _enter(its)
            try:
                yield
            finally:
                _enter(ours)


def output_of(done):
    assert done.returncode == 0, f"{done.args} failed:\n{done.stdout[-4000:]}{done.stderr[-4000:]}"
    return done.stdout.strip()


def _enter(namespace):
    if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0):
        raise OSError(ctypes.get_errno(), "setns failed")


def _remove_cgroups(name):
    for pattern in (f"{name}/*/", f"{name}/", f"*/{name}/*/", f"*/{name}/"):
        for cgroup in Path("/sys/fs/cgroup").glob(pattern):
            with suppress(OSError):
                cgroup.rmdir()
