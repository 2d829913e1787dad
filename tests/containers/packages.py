"""Debian's engines and tools, installed when a test first needs them."""

import shutil
from pathlib import Path

from tests.servers.programs import run_installer


def need(packages):
    """Install the Debian packages of any programs that are missing.

    `packages` maps a program's name or path to the package that provides it.
    """
    if missing := [package for program, package in packages.items() if not shutil.which(program)]:
        apt = (Path("/"), "apt-get", "--option", "DPkg::Lock::Timeout=300")
        run_installer(*apt, "update")
        run_installer(*apt, "install", "--yes", "--no-install-recommends", *missing, DEBIAN_FRONTEND="noninteractive")
