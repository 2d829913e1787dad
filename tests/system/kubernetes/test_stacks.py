"""Tests that a real Kubernetes API server accepts the compute plane and observability charts.

This module also tests the Services that the k3d setup script creates as aliases for a control plane on another host.
"""

import socket
from functools import partial

import pytest

from tests.support.helm.cli import CHARTS, run
from tests.support.helm.profiles import (
    HANDOFF,
    OBSERVABILITY,
    render_compute_plane,
    render_observability,
    render_with_both_helms,
)
from tests.support.kubernetes.rig import until
from tests.support.second_machine import PLANE_ADDRESS

pytestmark = [pytest.mark.real, pytest.mark.timeout(900)]


def _definition(kind):
    """Return a CustomResourceDefinition for one of the Prometheus Operator's kinds, which accepts any fields."""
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
    def apply(manifests, *options):
        listed = {"apiVersion": "v1", "kind": "List", "items": manifests}
        result = rig.cluster.attempt("apply", "--server-side", "--force-conflicts", *options, "-f", "-", input=listed)
        # A pod that violates the restricted standard causes a warning on stderr.
        assert (result.returncode, result.stderr) == (0, "")

    metadata = {"name": "monitoring", "labels": {"pod-security.kubernetes.io/warn": "restricted"}}
    definitions = [_definition("PodMonitor"), _definition("PrometheusRule")]
    apply([{"apiVersion": "v1", "kind": "Namespace", "metadata": metadata}, *definitions])
    until(lambda: rig.cluster.attempt("get", "podmonitors,prometheusrules").returncode == 0)
    for values in OBSERVABILITY.values():
        if manifests := render_with_both_helms(render_observability, values):
            apply(manifests, "--dry-run=server", "--namespace", "monitoring")
    apply(
        render_with_both_helms(render_compute_plane, HANDOFF | {"priorityClassName": "system-cluster-critical"}),
        "--dry-run=server",
    )


def test_the_aliases_lead_to_another_host(rig):
    with rig.host.entered():
        result = run(
            CHARTS / "k3d" / "steps.sh", "aliases", "test", PLANE_ADDRESS, STATE=rig.directory, **rig.cluster.variables
        )
    assert result.returncode == 0, result.stderr
    aliases = {("gateway", "nvcf"): 8080, ("nats", "nats-system"): 4222}
    # The control plane's own NATS already listens on the other port.
    with socket.create_server((PLANE_ADDRESS, 8080)), rig.host.entered():
        for (name, namespace), port in aliases.items():
            address = rig.cluster.get("service", name, namespace=namespace)["spec"]["clusterIP"]
            until(partial(_is_open, (address, port)))


def _is_open(address):
    with socket.socket() as probe:
        probe.settimeout(1)
        return probe.connect_ex(address) == 0
