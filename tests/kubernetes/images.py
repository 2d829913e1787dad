"""Builds the images that are preloaded on the test node: the pause image, fnplane, and stand-ins for the servers."""

import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from tests.compose import images as servers
from tests.containers.images import Image, cached_layer, layer
from tests.containers.packages import need
from tests.containers.stand_in import stand_in
from tests.servers.programs import cassandra_jvm_flags, nats_program, run_installer, tool, vault_program

ROOT = Path(__file__).parents[3]
_PYTHON, _LIBRARY = "/usr/bin/python3.11", "/usr/lib/python3.11"


def pause():
    need({"catatonit": "catatonit"})
    return Image([layer(lambda files: files.program(tool("catatonit"), "/pause"))], ["/pause", "-P"])


def fnplane(source=ROOT):
    """Return an image like the Dockerfile's, with the wheel of `source`, the pinned libraries, and the same entry point
    and user.
    """
    need({_PYTHON: "python3.11"})
    libraries = cached_layer("libraries", _libraries, (ROOT / "requirements.txt").read_text())
    wheel = layer(lambda files: _install(files, "/app", "--no-deps", source))
    return Image(
        [libraries, wheel], ["python3", "-m", "fnplane"], user="10001", environment={"PYTHONPATH": "/app:/libraries"}
    )


def echo():
    script = layer(lambda files: files.copy(ROOT / "examples/echo/server.py", "/app/server.py"))
    return replace(stand_in(environment={"HOST": "0.0.0.0"}), layers=[stand_in().layers[0], script])


def cassandra():
    return _server("cassandra", servers.add_cassandra, cassandra_jvm_flags())


def nats():
    return _server("nats", servers.add_nats, nats_program())


def openbao():
    return _server("openbao", servers.add_openbao, vault_program())


def _server(name, fill, key):
    return Image([cached_layer("system", servers.add_system), cached_layer(name, fill, str(key))])


def _libraries(files):
    files.base()
    files.program(_PYTHON, "/usr/bin/python3")
    files.copy(_LIBRARY, _LIBRARY, without={"test", *(it.name for it in Path(_LIBRARY).glob("config-*"))})
    files.libraries_of(*Path(_LIBRARY).glob("lib-dynload/*.so"))
    _install(files, "/libraries", "--requirement", ROOT / "requirements.txt")


def _install(files, path, *what):
    with tempfile.TemporaryDirectory() as scratch:
        target = Path(scratch, "target")
        pip = [sys.executable, "-m", "pip", "--python", _PYTHON]
        run_installer(Path(scratch), *pip, "install", "--target", str(target), *map(str, what))
        files.copy(target, path)
        files.libraries_of(*target.rglob("*.so"))
