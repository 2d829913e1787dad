"""The test function's image. It stands in for the stock vLLM and Triton images, and needs what they need."""

from pathlib import Path

from tests.containers.images import Image, cached_layer, layer
from tests.containers.packages import need

_PYTHON, _LIBRARY = "/usr/bin/python3.11", "/usr/lib/python3.11"
_UNUSED = {"asyncio", "distutils", "ensurepip", "idlelib", "lib2to3", "pydoc_data", "test", "tkinter", "unittest"}
_SERVER = ["/usr/bin/python3", "-S", "/app/server.py"]


def _bare_python(files):
    need({_PYTHON: "python3.11"})
    files.base()
    files.program(_PYTHON, "/usr/bin/python3")
    files.copy(_LIBRARY, _LIBRARY, without=_UNUSED | {it.name for it in Path(_LIBRARY).glob("config-*")})
    files.libraries_of(*Path(_LIBRARY).glob("lib-dynload/*.so"))


def _server(files):
    files.copy(Path(__file__).with_name("server.py"), "/app/server.py")
    files.write("/usr/local/bin/tritonserver", f'#!/bin/sh\nexec {" ".join(_SERVER)} "$@"\n')


def stand_in(**changes):
    """As in vLLM's image, the server is the entry point. `entrypoint=[]` makes it Triton's, which takes a command."""
    layers = [cached_layer("bare-python", _bare_python), layer(_server)]
    return Image(layers, **{"entrypoint": _SERVER, "environment": {"NVIDIA_VISIBLE_DEVICES": "all"}} | changes)


def job_image():
    """The batch example, run by a user who is not root. With arguments, it is only a Python."""
    job = layer(lambda files: files.copy(Path(__file__).parents[2] / "examples/batch/job.py", "/app/job.py"))
    return Image([cached_layer("bare-python", _bare_python), job], _SERVER[:1], ["-S", "/app/job.py"], user="999")
