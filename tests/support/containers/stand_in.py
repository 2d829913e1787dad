"""Builds the images of the test function and the test task.

The function's image stands in for the stock vLLM and Triton images, and makes the same demands of its runtime.
"""

from pathlib import Path

from tests.support.containers.images import ContainerImage, cached_layer, layer
from tests.support.servers.programs import install_debian_packages

_PYTHON, _LIBRARY = "/usr/bin/python3.11", "/usr/lib/python3.11"
_UNUSED = {"asyncio", "distutils", "ensurepip", "idlelib", "lib2to3", "pydoc_data", "test", "tkinter", "unittest"}
_SERVER = ["/usr/bin/python3", "-S", "/app/server.py"]


def _add_bare_python(files):
    install_debian_packages({_PYTHON: "python3.11"})
    files.base()
    files.program(_PYTHON, "/usr/bin/python3")
    files.copy(_LIBRARY, _LIBRARY, without=_UNUSED | {it.name for it in Path(_LIBRARY).glob("config-*")})
    files.libraries_of(*Path(_LIBRARY).glob("lib-dynload/*.so"))


def _add_server(files):
    files.copy(Path(__file__).with_name("function_server.py"), "/app/server.py")
    files.write("/usr/local/bin/tritonserver", f'#!/bin/sh\nexec {" ".join(_SERVER)} "$@"\n')


def stand_in_image(**changes):
    """Return the test function's image, with any of its fields replaced by `changes`.

    As in vLLM's image, the server is the entry point. With `entrypoint=[]` the image takes a command, as Triton's does.
    """
    layers = [cached_layer("bare-python", _add_bare_python), layer(_add_server)]
    return ContainerImage(layers, **{"entrypoint": _SERVER, "environment": {"NVIDIA_VISIBLE_DEVICES": "all"}} | changes)


def job_image():
    """Return an image that runs the batch example as a non-root user. Container arguments go to Python instead."""
    job = layer(lambda files: files.copy(Path(__file__).parents[3] / "examples/batch/job.py", "/app/job.py"))
    return ContainerImage(
        [cached_layer("bare-python", _add_bare_python), job], _SERVER[:1], ["-S", "/app/job.py"], user="999"
    )
