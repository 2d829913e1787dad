"""Builds substitutes for official container images, such as Python's, from locally installed programs.

The Docker engine of the tests cannot pull images. Each substitute has only what docker-compose.yaml, the Dockerfile and
the charts need from the official image.
"""

import hashlib
import re
import shlex
import tempfile
from pathlib import Path

from tests.support.containers.images import LayerWriter, command_output
from tests.support.helm.cli import HELM_VERSIONS, install_helm
from tests.support.servers.programs import (
    CASSANDRA_MAIN,
    RELAX_TIMERS,
    cassandra_class_path,
    cassandra_jvm_flags,
    conda_environment,
    install_once,
    nats_program,
    require_program,
    run_installer,
    vault_program,
)

ROOT = Path(__file__).parents[3]

# The system libraries that a manylinux wheel may depend on.
_SYSTEM_LIBRARIES = "c.so.6 m.so.6 dl.so.2 rt.so.1 util.so.1 pthread.so.0 gcc_s.so.1 stdc++.so.6 z.so.1"
_LOGGING = """<configuration>
  <appender name="out" class="ch.qos.logback.core.ConsoleAppender">
    <encoder><pattern>%date %level %msg%n</pattern></encoder>
  </appender>
  <root level="WARN"><appender-ref ref="out"/></root>
</configuration>
"""


class StandInImage(LayerWriter):
    """A single-layer image under construction. It starts with a shell and the system libraries."""

    def __init__(self, engine, name, user="nobody", home="/nonexistent"):
        self._engine = engine
        self._name = f"localhost/{name}:stand-in"
        self._file = tempfile.TemporaryFile(dir=engine.directory)  # noqa: SIM115 - `load` closes it.
        super().__init__(self._file)
        add_system(self, user, home)

    def load(self, *instructions):
        """Import the files added so far into Docker as an image, and return the image's name.

        `instructions` are Dockerfile instructions, such as `ENV`, to apply to the image.
        """
        changes = [f"--change={each}" for each in ("ENV PATH=/usr/local/bin:/bin", *instructions)]
        self.close()
        with self._file:
            self._file.flush()
            self._file.seek(0)
            self._engine.docker("import", *changes, "-", self._name, stdin=self._file)
        return self._name


def python_and_wheels():
    """Install the Python version that the Dockerfile's base image has, and download the pinned wheels for it.

    Return the directory of that Python and the directory of the wheels.
    """
    home = conda_environment("python-3.11", "python=3.11", "pip")
    requirements = ROOT / "requirements.txt"

    def download(directory):
        run_installer(
            directory, str(home / "bin/python"), "-m", "pip", "wheel", "--requirement", str(requirements), "hatchling"
        )

    return home, install_once(f"wheels-{hashlib.sha256(requirements.read_bytes()).hexdigest()[:12]}", download)


def python(engine):
    """Load a Python image whose pip installs from a folder of wheels instead of an index, and return its name."""
    home, wheels = python_and_wheels()
    image = StandInImage(engine, "python")
    for folder in ("bin", "lib"):
        image.copy(home / folder, f"/usr/local/{folder}")
    image.copy(home / "ssl/cacert.pem", "/etc/ssl/certs/ca-certificates.crt")
    image.copy(wheels, "/wheels")
    return image.load("ENV PIP_NO_INDEX=1 PIP_FIND_LINKS=/wheels")


def helm(engine):
    image = StandInImage(engine, "helm")
    image.program(install_helm(HELM_VERSIONS[0]), "/usr/bin/helm")
    return image.load()


def cassandra(engine):
    image = StandInImage(engine, "cassandra", "cassandra", "/var/lib/cassandra")
    add_cassandra(image)
    return image.load("USER cassandra")


def nats(engine):
    image = StandInImage(engine, "nats")
    add_nats(image)
    return image.load()


def openbao(engine):
    image = StandInImage(engine, "openbao", "openbao", "/openbao/file")
    add_openbao(image)
    return image.load()


def add_system(files, user="nobody", home="/nonexistent"):
    files.base(user, home)
    files.libraries_of(require_program("sh"))  # This brings in the dynamic loader.
    wanted = {f"lib{name}" for name in _SYSTEM_LIBRARIES.split()}
    for path in map(Path, re.findall(r"=> (\S+)", command_output(require_program("ldconfig"), "-p"))):
        if path.name in wanted:
            files.copy(path, path)


def add_cassandra(files):
    jdk = Path(require_program("java")).resolve().parents[1]
    for path in (path for folder in ("bin", "conf", "lib") for path in (jdk / folder).rglob("*")):
        # Copy files one by one, because some are links that point outside the JDK.
        if path.is_file() and path.name != "src.zip":
            files.copy(path, "/opt/java" / path.relative_to(jdk))
    files.program(require_program("bash"), "/bin/bash")
    files.copy(cassandra_class_path()[0].parent, "/opt/cassandra")
    files.write("/opt/logback.xml", _LOGGING)
    java = [
        "/opt/java/bin/java",
        *cassandra_jvm_flags(Path("/opt/cassandra")),
        "-Dlogback.configurationFile=/opt/logback.xml",
        "-Dcassandra.skip_sync=true",
    ]
    server = f'{shlex.join(java)} -Dcassandra.jmx.local.port=7199 "$@" {CASSANDRA_MAIN}'
    files.write("/usr/local/bin/cassandra", f'#!/bin/sh\n{RELAX_TIMERS}\n[ "$1" = -f ] && shift && exec {server}\n')
    nodetool = f'{shlex.join(java)} org.apache.cassandra.tools.NodeTool "$@"'
    files.write("/usr/local/bin/nodetool", f"#!/bin/sh\nexec {nodetool}\n")


def add_nats(files):
    files.program(nats_program(), "/usr/local/bin/nats-server")


def add_openbao(files):
    """Add HashiCorp Vault to an image layer, with a `bao` script that runs it, as a substitute for OpenBao."""
    files.program(vault_program(), "/usr/local/bin/vault")
    # Vault requires this setting, which OpenBao has removed.
    files.write("/etc/no-mlock.hcl", "disable_mlock = true\n")
    renamed = " ".join(f'VAULT_{name}="$BAO_{name}"' for name in ("RAFT_NODE_ID", "API_ADDR", "CLUSTER_ADDR"))
    files.write("/usr/local/bin/bao", f'#!/bin/sh\n{renamed} exec vault "$@" -config=/etc/no-mlock.hcl\n')
