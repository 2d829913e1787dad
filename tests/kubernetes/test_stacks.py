"""The charts of the compute plane and of observability, and k3d's aliases, before a real API server."""

import socket
from functools import partial

import pytest

from tests.e2e.test_second_machine import PLANE
from tests.helm.profiles import HANDOFF, OBSERVABILITY, by_both_helms, compute_plane, observability
from tests.helm.stacks import CHARTS, run
from tests.kubernetes.rig import until

pytestmark = [pytest.mark.real, pytest.mark.timeout(900)]


def _definition(kind):
    """Of the Prometheus Operator's, only the name."""
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{kind.lower()}s.monitoring.coreos.com"},
        "spec": {
            "group": "monitoring.coreos.com",
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": f"{kind.lower()}s"},
            "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
        },
    }


def test_the_api_server_accepts_every_profile_from_both_helms(rig):
    def apply(found, *options):
        listed = {"apiVersion": "v1", "kind": "List", "items": found}
        done = rig.cluster.attempt("apply", "--server-side", "--force-conflicts", *options, "-f", "-", input=listed)
        assert (done.returncode, done.stderr) == (0, "")  # A pod that is not restricted is a warning.

    metadata = {"name": "monitoring", "labels": {"pod-security.kubernetes.io/warn": "restricted"}}
    definitions = [_definition("PodMonitor"), _definition("PrometheusRule")]
    apply([{"apiVersion": "v1", "kind": "Namespace", "metadata": metadata}, *definitions])
    until(lambda: rig.cluster.attempt("get", "podmonitors,prometheusrules").returncode == 0)
    for values in OBSERVABILITY.values():
        if found := by_both_helms(observability, values):
            apply(found, "--dry-run=server", "--namespace", "monitoring")
    apply(by_both_helms(compute_plane, HANDOFF | {"priorityClassName": "system-cluster-critical"}), "--dry-run=server")


def test_the_aliases_lead_to_another_host(rig):
    with rig.host.entered():
        done = run(CHARTS / "k3d" / "steps.sh", "aliases", "test", PLANE, STATE=rig.directory, **rig.cluster.variables)
    assert done.returncode == 0, done.stderr
    aliases = {("gateway", "nvcf"): 8080, ("nats", "nats-system"): 4222}
    with socket.create_server((PLANE, 8080)), rig.host.entered():  # The plane's own NATS has the other port.
        for (name, namespace), port in aliases.items():
            address = rig.cluster.get("service", name, namespace=namespace)["spec"]["clusterIP"]
            until(partial(_is_open, (address, port)))


def _is_open(place):
    with socket.socket() as probe:
        probe.settimeout(1)
        return probe.connect_ex(place) == 0
