"""Both majors of Helm."""

from tests.servers.programs import conda_program

HELMS = ("3.19.0", "4.2.0")


def helm_of(version):
    """Install this version of Helm if it is missing, and return the path of its program."""
    return conda_program("kubernetes-helm", version, "helm")
