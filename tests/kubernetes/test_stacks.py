"""Tests of the compute plane and observability charts, and of k3d's service aliases, against a real API server."""

import socket
from functools import partial

import pytest

from tests.e2e.test_second_machine import PLANE
from tests.helm.profiles import HANDOFF, OBSERVABILITY, by_both_helms, compute_plane, observability
from tests.helm.stacks import CHARTS, run
from tests.kubernetes.rig import until

pytestmark = [pytest.mark.real, pytest.mark.timeout(900)]


def _definition(kind):
    """Return a CustomResourceDefinition with the name of one of the Prometheus Operator's, and no schema."""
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
        # A pod that violates the restricted standard causes a warning on stderr.
        assert (done.returncode, done.stderr) == (0, "")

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
    # The control plane's own NATS already listens on the other port.
    with socket.create_server((PLANE, 8080)), rig.host.entered():
        for (name, namespace), port in aliases.items():
            address = rig.cluster.get("service", name, namespace=namespace)["spec"]["clusterIP"]
            until(partial(_is_open, (address, port)))


def _is_open(place):
    with socket.socket() as probe:
        probe.settimeout(1)
        return probe.connect_ex(place) == 0
