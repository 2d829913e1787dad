"""Both majors of Helm."""

from tests.servers.programs import conda_program

HELMS = ("3.19.0", "4.2.0")


def helm_of(version):
    return conda_program("kubernetes-helm", version, "helm")
