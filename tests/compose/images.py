"""Stand-ins for the official images, put together from the same servers, since the engine can pull nothing.

Each has only what docker-compose.yaml and the Dockerfile rely on in the image that it replaces.
"""

import hashlib
import io
import re
import shlex
import subprocess
import tarfile
import tempfile
from pathlib import Path

from tests.compose.engine import conda_environment
from tests.servers.programs import (
    CASSANDRA_MAIN,
    cassandra_class_path,
    cassandra_jvm_flags,
    installed,
    nats_program,
    run_installer,
    tool,
    vault_program,
)

ROOT = Path(__file__).parents[2]

# What a manylinux wheel may expect of a system.
_SYSTEM_LIBRARIES = "c.so.6 m.so.6 dl.so.2 rt.so.1 util.so.1 pthread.so.0 gcc_s.so.1 stdc++.so.6 z.so.1"
_LOGGING = """<configuration>
  <appender name="out" class="ch.qos.logback.core.ConsoleAppender">
    <encoder><pattern>%date %level %msg%n</pattern></encoder>
  </appender>
  <root level="WARN"><appender-ref ref="out"/></root>
</configuration>
"""


class Image:
    """A file system with a shell and BusyBox's tools, and a user who owns the directory `home`."""

    def __init__(self, engine, name, user="nobody", home="/nonexistent"):
        self._engine = engine
        self._name = f"localhost/{name}:stand-in"
        self._file = tempfile.TemporaryFile(dir=engine.directory)  # noqa: SIM115 - `load` closes it.
        self._tar = tarfile.TarFile(fileobj=self._file, mode="w")
        self._copied = set()
        self._entry("/tmp", type=tarfile.DIRTYPE, mode=0o1777)
        self._entry(home, type=tarfile.DIRTYPE, uid=999, gid=999)
        self.write("/etc/passwd", f"root:x:0:0::/:/bin/sh\n{user}:x:999:999::{home}:/bin/sh\n")
        self.write("/etc/group", f"root:x:0:\n{user}:x:999:\n")
        self.program(tool("busybox"), "/bin/busybox")
        for applet in set(_output(tool("busybox"), "--list").split()) - {"busybox"}:
            self._entry(f"/bin/{applet}", type=tarfile.SYMTYPE, linkname="busybox")
        self.libraries_of(tool("sh"))  # For the loader.
        wanted = {f"lib{name}" for name in _SYSTEM_LIBRARIES.split()}
        for path in map(Path, re.findall(r"=> (\S+)", _output(tool("ldconfig"), "-p"))):
            if path.name in wanted:
                self.copy(path, path)

    def write(self, path, text):
        self._entry(path, io.BytesIO(text.encode()), size=len(text.encode()))

    def copy(self, source, path):
        if str(path) not in self._copied:
            self._copied.add(str(path))
            self._tar.add(Path(source).resolve(), str(path))

    def program(self, source, path):
        self.copy(source, path)
        self.libraries_of(source)

    def libraries_of(self, program):
        for library in re.findall(r"(/\S+) \(0x", _output("ldd", program)):
            if library.startswith(("/lib", "/usr/lib")) and ".." not in library:
                self.copy(library, library)

    def load(self, *instructions):
        """Give it to the engine, and return its name."""
        changes = [f"--change={each}" for each in ("ENV PATH=/usr/local/bin:/bin", *instructions)]
        self._tar.close()
        with self._file:
            self._file.flush()
            self._file.seek(0)
            self._engine.docker("import", *changes, "-", self._name, stdin=self._file)
        return self._name

    def _entry(self, path, content=None, **fields):
        entry = tarfile.TarInfo(path.lstrip("/"))
        for name, value in ({"mode": 0o755} | fields).items():
            setattr(entry, name, value)
        self._tar.addfile(entry, content)


def python(engine):
    """With a folder of wheels in place of an index."""
    home = conda_environment("python-3.11", "python=3.11", "pip")
    requirements = ROOT / "requirements.txt"

    def download(directory):
        run_installer(
            directory, str(home / "bin/python"), "-m", "pip", "wheel", "--requirement", str(requirements), "hatchling"
        )

    wheels = installed(f"wheels-{hashlib.sha256(requirements.read_bytes()).hexdigest()[:12]}", download)
    image = Image(engine, "python")
    for folder in ("bin", "lib"):
        image.copy(home / folder, f"/usr/local/{folder}")
    image.copy(wheels, "/wheels")
    return image.load("ENV PIP_NO_INDEX=1 PIP_FIND_LINKS=/wheels")


def cassandra(engine):
    image = Image(engine, "cassandra", "cassandra", "/var/lib/cassandra")
    jdk = Path(tool("java")).resolve().parents[1]
    for path in (path for folder in ("bin", "conf", "lib") for path in (jdk / folder).rglob("*")):
        if path.is_file() and path.name != "src.zip":  # One by one, as some are links that lead out of the JDK.
            image.copy(path, "/opt/java" / path.relative_to(jdk))
    image.program(tool("bash"), "/bin/bash")
    image.copy(cassandra_class_path()[0].parent, "/opt/cassandra")
    image.write("/opt/logback.xml", _LOGGING)
    java = [
        "/opt/java/bin/java",
        *cassandra_jvm_flags(Path("/opt/cassandra")),
        "-Dlogback.configurationFile=/opt/logback.xml",
    ]
    launcher = f'#!/bin/sh\n[ "$1" = -f ] && shift && exec {shlex.join(java)} "$@" {CASSANDRA_MAIN}\n'
    image.write("/usr/local/bin/cassandra", launcher)
    return image.load("USER cassandra")


def nats(engine):
    image = Image(engine, "nats")
    image.program(nats_program(), "/usr/local/bin/nats-server")
    return image.load()


def openbao(engine):
    """Vault, under the name of its fork."""
    image = Image(engine, "openbao", "openbao", "/openbao/file")
    image.program(vault_program(), "/usr/local/bin/vault")
    image.write("/etc/no-mlock.hcl", "disable_mlock = true\n")  # Vault demands a setting that OpenBao has dropped.
    image.write("/usr/local/bin/bao", '#!/bin/sh\nexec vault "$@" -config=/etc/no-mlock.hcl\n')
    return image.load()


def _output(*command):
    return subprocess.run(command, capture_output=True, text=True).stdout
