"""Builds the container images that are preloaded on the tests' Kubernetes node.

They include Kubernetes' pause image, fnplane, and stand-ins for the images of Cassandra, NATS and OpenBao.
"""

import sys
import tempfile
from dataclasses import replace
from functools import cache
from pathlib import Path

from tests.support.compose import images as servers
from tests.support.containers.images import ContainerImage, cached_layer, layer
from tests.support.containers.stand_in import stand_in_image
from tests.support.servers.programs import (
    RELAX_TIMERS,
    cassandra_jvm_flags,
    install_debian_packages,
    nats_program,
    require_program,
    run_installer,
    vault_program,
)

ROOT = Path(__file__).parents[3]
_PYTHON, _LIBRARY = "/usr/bin/python3.11", "/usr/lib/python3.11"


def pause():
    install_debian_packages({"catatonit": "catatonit"})
    return ContainerImage(
        [layer(lambda files: files.program(require_program("catatonit"), "/pause"))], ["/pause", "-P"]
    )


def libraries_layer():
    """Return the container image layer that holds Python and the libraries in requirements.txt."""
    install_debian_packages({_PYTHON: "python3.11"})
    return cached_layer("libraries", _add_libraries, (ROOT / "requirements.txt").read_text())


@cache
def fnplane(source=ROOT):
    """Return a container image of fnplane that resembles the one that the Dockerfile builds.

    It has fnplane, installed from the checkout `source`, and the pinned libraries. It runs as the same user as the
    Dockerfile's image, and its entry point is `python3 -m fnplane`.
    """
    libraries = libraries_layer()
    wheel = layer(lambda files: _pip_install(files, "/fnplane", "--no-deps", source))
    return ContainerImage(
        [libraries, wheel],
        ["python3", "-m", "fnplane"],
        user="10001",
        environment={"PYTHONPATH": "/fnplane:/libraries"},
    )


def echo():
    script = layer(lambda files: files.copy(ROOT / "examples/echo/server.py", "/app/server.py"))
    return replace(stand_in_image(environment={"HOST": "0.0.0.0"}), layers=[stand_in_image().layers[0], script])


def cassandra():
    return _server_image("cassandra", servers.add_cassandra, [RELAX_TIMERS, *cassandra_jvm_flags()])


def nats():
    return _server_image("nats", servers.add_nats, nats_program())


def openbao():
    return _server_image("openbao", servers.add_openbao, vault_program())


def _server_image(name, fill, key):
    return ContainerImage([cached_layer("system", servers.add_system), cached_layer(name, fill, str(key))])


def _add_libraries(files):
    files.base()
    files.program(_PYTHON, "/usr/bin/python3")
    files.copy(_LIBRARY, _LIBRARY, without={"test", *(it.name for it in Path(_LIBRARY).glob("config-*"))})
    files.libraries_of(*Path(_LIBRARY).glob("lib-dynload/*.so"))
    _pip_install(files, "/libraries", "--requirement", ROOT / "requirements.txt")


def _pip_install(files, path, *requirements):
    with tempfile.TemporaryDirectory() as scratch:
        target = Path(scratch, "target")
        pip = [sys.executable, "-m", "pip", "--python", _PYTHON]
        run_installer(Path(scratch), *pip, "install", "--target", str(target), *map(str, requirements))
        files.copy(target, path)
        files.libraries_of(*target.rglob("*.so"))
