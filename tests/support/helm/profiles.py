"""Sets of Helm values for the compute plane and observability charts, and functions that render those charts."""

from uuid import uuid4

from tests.support.helm.cli import HELM_VERSIONS, rendered_objects, template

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


def render_observability(values, *options, **template_options):
    return template("observability", "monitoring", values, *options, **template_options)


def render_compute_plane(values, *options, **template_options):
    return template("compute-plane", "nvca-operator", values, *options, **template_options)


def render_with_both_helms(render, values):
    """Render a chart with Helm 3 and Helm 4, assert that the objects are equal, and return them."""
    from_helm3, from_helm4 = (rendered_objects(render(values, version=version)) for version in HELM_VERSIONS)
    assert from_helm3 == from_helm4
    return from_helm3
