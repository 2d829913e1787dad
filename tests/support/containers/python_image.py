"""Builds a substitute for the official Python image, which is the default base image of bundles."""

import tarfile
from pathlib import Path

from tests.support.compose.images import add_system
from tests.support.containers.images import ContainerImage, cached_layer, layer
from tests.support.servers.programs import install_debian_packages, require_program

PYTHON_VERSION = "3.11"
IMAGE_PACKAGES = f"/usr/local/lib/python{PYTHON_VERSION}/dist-packages"
"""The directory from which the image's own Python imports installed packages."""

_PYTHON, _LIBRARY = f"/usr/bin/python{PYTHON_VERSION}", f"/usr/lib/python{PYTHON_VERSION}"
_CERTIFICATES = "/etc/ssl/certs/ca-certificates.crt"


def _add_python(files):
    install_debian_packages({_PYTHON: f"python{PYTHON_VERSION}", "update-ca-certificates": "ca-certificates"})
    add_system(files)
    files.program(_PYTHON, f"/usr/local/bin/python{PYTHON_VERSION}")
    unused = {"test", "EXTERNALLY-MANAGED", "sitecustomize.py", *(it.name for it in Path(_LIBRARY).glob("config-*"))}
    files.copy(_LIBRARY, f"/usr/local/lib/python{PYTHON_VERSION}", without=unused)
    files.libraries_of(*Path(_LIBRARY).glob("lib-dynload/*.so"))
    files.copy(_CERTIFICATES, _CERTIFICATES)
    links = {
        "/usr/local/bin/python": "python3",
        "/usr/local/bin/python3": f"python{PYTHON_VERSION}",
        "/usr/bin/env": "/bin/busybox",
        "/usr/lib/ssl/cert.pem": _CERTIFICATES,
    }
    for path, target in links.items():
        files.entry(path, type=tarfile.SYMTYPE, linkname=target)


def _add_debian_tools(files):
    """Add what an environment's scripts start with. They run `realpath --`, which BusyBox's own shell gets wrong."""
    files.copy(require_program("dash"), "/bin/sh")
    for tool in ("dirname", "realpath"):
        files.copy(require_program(tool), f"/usr/bin/{tool}")


def python_image(*extra_layers, **changes):
    """Return an image with a shell, CA certificates, the libraries that manylinux wheels need, and Python.

    As in the official image, Python is in /usr/local, and the user is root. The image also has the user 999. `changes`
    replace fields of the `ContainerImage`.
    """
    layers = [cached_layer("python", _add_python, PYTHON_VERSION), layer(_add_debian_tools), *extra_layers]
    return ContainerImage(layers, **{"command": ["python3"], "environment": {"LANG": "C.UTF-8"}} | changes)
