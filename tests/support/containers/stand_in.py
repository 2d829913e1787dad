"""Builds the container images of the test function and the test task.

The function's image is a small substitute for the official vLLM and Triton images. It makes the same demands on the
container runtime as those images do, so that the tests show whether they would run.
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
    """Return the test function's container image, with any of its fields replaced by `changes`.

    By default, the image's entry point starts the server, as in vLLM's image. With `entrypoint=[]`, the container must
    be given a command, as with Triton's image.
    """
    layers = [cached_layer("bare-python", _add_bare_python), layer(_add_server)]
    return ContainerImage(layers, **{"entrypoint": _SERVER, "environment": {"NVIDIA_VISIBLE_DEVICES": "all"}} | changes)


def job_image():
    """Return a container image that runs the task `examples/batch` as a non-root user.

    The image's entry point is Python, and its default argument is the example's script. A test can run another program
    by giving container arguments, which replace that default.
    """
    job = layer(lambda files: files.copy(Path(__file__).parents[3] / "examples/batch/job.py", "/app/job.py"))
    return ContainerImage(
        [cached_layer("bare-python", _add_bare_python), job], _SERVER[:1], ["-S", "/app/job.py"], user="999"
    )
