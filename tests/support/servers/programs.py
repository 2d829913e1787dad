"""Installs the servers and tools that tests need, each with its own ecosystem's package manager.

Debian packages are installed on the system. Everything else goes into a cache that outlives the test run.
"""

import os
import shutil
import subprocess
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

CASSANDRA_VERSION = "5.0.9"
NATS_VERSION = "2.15.3"
OASDIFF_VERSION = "1.39.0"
PROMETHEUS_VERSION = "2.34.0"
VAULT_VERSION = "2.0.1"

CASSANDRA_MAIN = "org.apache.cassandra.service.CassandraDaemon"
RELAX_TIMERS = "echo 400000 >/proc/self/timerslack_ns"
"""A shell command that lets Linux delay the timers of the shell, and of what it starts, by up to 0.4 ms.

After each request, Cassandra's threads poll for the next one in sleeps of 10 µs. With exact timers, those wake-ups are
two thirds of the CPU time of a lightly loaded server.
"""

_APT = ("apt-get", "--option", "DPkg::Lock::Timeout=300")
_POM = f"""<project>
  <modelVersion>4.0.0</modelVersion>
  <groupId>fnplane</groupId><artifactId>test-servers</artifactId><version>0</version>
  <dependencies><dependency>
    <groupId>org.apache.cassandra</groupId><artifactId>cassandra-all</artifactId><version>{CASSANDRA_VERSION}</version>
  </dependency></dependencies>
</project>
"""

# The packages that Cassandra's own conf/jvm17-server.options opens and exports.
_OPENS = """
    java.base/java.io java.base/java.nio java.base/java.math java.base/java.util java.base/java.util.concurrent
    java.base/java.util.concurrent.atomic java.base/java.lang java.base/java.lang.module java.base/java.lang.reflect
    java.base/sun.nio.ch java.base/jdk.internal.loader java.base/jdk.internal.ref java.base/jdk.internal.reflect
    java.base/jdk.internal.math java.base/jdk.internal.module java.base/jdk.internal.util.jar
    jdk.management/com.sun.management.internal
"""
_EXPORTS = """
    java.base/jdk.internal.misc java.base/jdk.internal.ref java.base/jdk.internal.util java.base/sun.nio.ch
    java.base/java.lang.ref java.rmi/sun.rmi.registry java.rmi/sun.rmi.server java.sql/java.sql jdk.unsupported/sun.misc
    java.management.rmi/com.sun.jmx.remote.internal.rmi jdk.compiler/com.sun.tools.javac.file
"""


def require_program(name: str) -> str:
    if path := shutil.which(name):
        return path
    raise RuntimeError(f"The tests against real servers need `{name}` on the PATH.")


def cassandra_class_path() -> list[Path]:
    """Install Cassandra if it is missing, and return its jars, which are all in one directory."""

    def install(home: Path) -> None:
        (home / "pom.xml").write_text(_POM)
        goal = ["dependency:copy-dependencies", "-DincludeScope=runtime", f"-DoutputDirectory={home / 'lib'}"]
        run_installer(home, "mvn", "--batch-mode", "--quiet", *goal)

    return sorted((install_once(f"cassandra-{CASSANDRA_VERSION}", install) / "lib").glob("*.jar"))


def cassandra_jvm_flags(lib: Path | None = None) -> list[str]:
    """Return the JDK 17 flags for running Cassandra, except the flags that locate its configuration files.

    They go before the main class, `CASSANDRA_MAIN`. Pass `lib` if the jars have been copied to another directory.
    """
    (agent,) = (jar for jar in cassandra_class_path() if jar.name.startswith("jamm-"))
    lib = lib or agent.parent
    return [
        *("-cp", f"{lib}/*", f"-javaagent:{lib / agent.name}"),
        *("-Djdk.attach.allowAttachSelf=true", "-Dcassandra-foreground=yes"),
        *(f"--add-opens={package}=ALL-UNNAMED" for package in _OPENS.split()),
        *(f"--add-exports={package}=ALL-UNNAMED" for package in _EXPORTS.split()),
        # A small server that starts quickly, at some cost in peak speed.
        *("-Xms128m", "-Xmn64m", "-Xmx1g", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1", "-XX:-UsePerfData"),
        *("-XX:+UnlockDiagnosticVMOptions", "-XX:-BytecodeVerificationRemote"),
        # Flushing the schema after each new table doubles the table's cost. A graceful stop still flushes it.
        "-Dcassandra.test.flush_local_schema_changes=false",
        *("-Dcassandra.skip_wait_for_gossip_to_settle=0", "-Dcassandra.ring_delay_ms=0"),
        *("-Dcassandra.superuser_setup_delay_ms=0", "-Dcassandra.auth_bcrypt_gensalt_log2_rounds=4"),
        # The default, a wake-up every 2 ms, is most of an idle server's CPU use.
        "-Dcassandra.approximate_time_precision_ms=20",
    ]


def nats_program() -> Path:
    return _go_program("nats-server", "github.com/nats-io/nats-server/v2", NATS_VERSION)


def oasdiff_program() -> Path:
    return _go_program("oasdiff", "github.com/oasdiff/oasdiff", OASDIFF_VERSION)


def _go_program(name: str, module: str, version: str) -> Path:
    """Build a Go program if it is missing, and return its path. It is static, so it also runs in an empty image."""

    def install(home: Path) -> None:
        run_installer(home, "go", "install", f"{module}@v{version}", GOBIN=str(home), CGO_ENABLED="0", GOGC="400")

    return install_once(f"{name}-{version}", install) / name


def vault_program() -> Path:
    """Install HashiCorp Vault if it is missing, and return the path of its program.

    The tests use Vault in place of its fork OpenBao, which is not available from the package managers that they use.
    """
    return conda_program("vault", VAULT_VERSION)


def prometheus_program() -> Path:
    return conda_program("prometheus", PROMETHEUS_VERSION)


def promtool_program() -> Path:
    def install(home: Path) -> None:  # Only unpack the package, because installing it would start a server.
        with _lock("apt"):
            run_installer(home, *_APT, "update")
            run_installer(home, *_APT, "download", "prometheus")
        run_installer(home, "dpkg", "--extract", str(next(home.glob("*.deb"))), ".")

    return install_once("promtool", install) / "usr/bin/promtool"


def conda_program(package: str, version: str, name: str = "") -> Path:
    return conda_environment(f"{package}-{version}", f"{package}={version}") / "bin" / (name or package)


def conda_environment(name: str, *packages: str) -> Path:
    return install_once(name, lambda home: conda_create(home / "env", *packages)) / "env"


def conda_create(prefix: Path, *packages: str) -> None:
    options = ["--yes", "--quiet", "--prefix", str(prefix), "--channel", "conda-forge"]
    run_installer(prefix.parent, "micromamba", "create", *options, *packages)


def install_once(name: str, install: Callable[[Path], None]) -> Path:
    """Return the cache directory called `name`.

    If no installation into that directory has succeeded yet, first call `install` with the empty directory.
    """
    home = _cache() / name
    with _lock(name):
        if not (home / "complete").exists():
            shutil.rmtree(home, ignore_errors=True)
            home.mkdir()
            install(home)
            (home / "complete").touch()
    return home


def _cache() -> Path:
    cache = Path(os.environ.get("FNPLANE_TEST_CACHE") or Path.home() / ".cache" / "fnplane-tests").resolve()
    cache.mkdir(parents=True, exist_ok=True)
    return cache


def _lock(name: str) -> FileLock:
    return FileLock(_cache() / f"{name}.lock")


def run_installer(directory: Path, name: str, *arguments: str, **environment: str) -> None:
    result = subprocess.run(
        [require_program(name), *arguments], cwd=directory, env=os.environ | environment, capture_output=True, text=True
    )
    if result.returncode:
        raise RuntimeError(
            f"`{name}` could not install {directory.name}:\n{result.stdout[-3000:]}{result.stderr[-3000:]}"
        )


def install_debian_packages(packages):
    """Install the Debian packages of any programs that are missing.

    `packages` maps a program's name or path to the package that provides it.
    """
    with _lock("apt"):  # `apt-get update` fails instead of waiting if another is running.
        if missing := [package for program, package in packages.items() if not shutil.which(program)]:
            run_installer(Path("/"), *_APT, "update")
            install = ("install", "--yes", "--no-install-recommends")
            run_installer(Path("/"), *_APT, *install, *missing, DEBIAN_FRONTEND="noninteractive")
