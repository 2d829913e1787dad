"""Profiles of values for the compute plane and observability charts, and functions that render those charts."""

from uuid import uuid4

from tests.helm.stacks import objects, template
from tests.kubernetes.helm import HELMS

EXISTING = {"mode": "existing", "remoteWriteEndpoint": "https://metrics.lan/api/v1/write"}
OBSERVABILITY = {
    **{name: {"observability": {"profile": name}} for name in ("disabled", "control", "compute", "all")},
    "token": {
        "metricsBackend": EXISTING | {"authentication": {"mode": "token", "secretName": "login"}},
        "collector": {"tracesEndpoint": "https://traces.lan"},
    },
    "mtls": {
        "metricsBackend": EXISTING
        | {"promqlEndpoint": "https://metrics.lan", "caSecretName": "trust"}
        | {"authentication": {"mode": "mtls", "secretName": "login"}},
        "alerts": {"alertmanagerURL": "http://alertmanager:9093"},
        "imagePullSecrets": [{"name": "registry"}],
    },
    "operator": {"metricsBackend": {"mode": "disabled"}, "prometheusOperator": {"labels": {"release": "ours"}}},
}
HANDOFF = {
    "clusterID": str(uuid4()),
    "clusterGroupID": str(uuid4()),
    "ncaID": "0123",
    "region": "no",
    "clusterName": "gpu-a",
    "selfManaged": {"identitySource": "psat", "icmsServiceURL": "https://plane", "natsURL": "", "natsHostOverride": ""},
}


def observability(values, *options, **how):
    return template("observability", "monitoring", values, *options, **how)


def compute_plane(values, *options, **how):
    return template("compute-plane", "nvca-operator", values, *options, **how)


def by_both_helms(render, values):
    """Render a chart with Helm 3 and Helm 4, assert that the objects are equal, and return them."""
    by_three, by_four = (objects(render(values, version=version)) for version in HELMS)
    assert by_three == by_four
    return by_three
