"""Sets of Helm values for testing the control plane's chart. Together they render every template."""

import json

import yaml

from tests.support.helm.cli import CHARTS, of_kind, rendered_objects, template

CHART = CHARTS / "control-plane"
NAMESPACES = ("nvcf", "sis", "ess", "api-keys", "nvcf-ui", "cassandra-system", "nats-system", "vault-system")
EXTERNAL_KINDS = {
    "cert-manager.io/v1": {"Certificate": "Namespaced", "ClusterIssuer": "Cluster"},
    "gateway.networking.k8s.io/v1": {"HTTPRoute": "Namespaced"},
    "gateway.networking.k8s.io/v1alpha2": {"TCPRoute": "Namespaced"},
}
"""The custom resource kinds that the chart uses but does not define, each marked as namespaced or cluster-wide."""

GATEWAYS = {name: {"name": name, "namespace": "edge"} for name in ("shared", "grpc", "nats")}
EXISTING = {
    "cassandra": {
        "mode": "existing",
        "existing": {
            "hosts": ["a.example:9142", "b.example"],
            "secretName": "cassandra-login",
            "replication": {"class": "NetworkTopologyStrategy", "dc1": 3},
        },
    },
    "nats": {"mode": "existing", "existing": {"url": "tls://nats.example:4222"}},
    "openbao": {"mode": "existing", "existing": {"url": "https://bao.example", "secretName": "bao-login"}},
}
PROFILES = {
    "default": {},
    "production": yaml.safe_load((CHART / "examples/production.yaml").read_text()),
    "existing": EXISTING | {"tls": {"mode": "existingSecret", "existingSecret": "wildcard"}},
    "development": {"tls": {"mode": "plaintext"}, "apikeys": {"openAdmin": True}, "gateway": {"enabled": False}},
    "routed": {
        "global": {"domain": "example.com", "imagePullSecrets": ["pull"], "nodeSelector": {"pool": "plane"}},
        "ingress": {
            "gatewayApi": {
                "enabled": True,
                "gateways": GATEWAYS,
                "routes": {"nats": {"enabled": True}, "ess": {"enabled": True}},
            }
        },
        "addons": {"nvcfUi": {"enabled": True}, "vanityGateway": {"enabled": True, "config": {"v2config": {}}}},
        "blobs": {"existingClaim": "shared"},
    },
}


def render(values, *options, **choice):
    return rendered_objects(template("control-plane", "nvcf", values, *options, **choice))


def plan_of(rendered):
    """Return the plan of the rendered chart: the JSON instructions for its setup job, `fnplane-prepare`.

    The plan tells that job which credentials and certificates to prepare.
    """
    (variable,) = of_kind(rendered, "Job")["fnplane-prepare"]["spec"]["template"]["spec"]["containers"][0]["env"]
    return json.loads(variable["value"])


def external_crds():
    """Yield a CustomResourceDefinition for each kind that the chart uses but another project defines.

    The definitions accept any fields, so the API server validates only the metadata of these objects.
    """
    for api_version, kinds in EXTERNAL_KINDS.items():
        group, version = api_version.split("/")
        schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
        for kind, scope in kinds.items():
            plural = f"{kind.lower()}s"
            approval = {"api-approved.kubernetes.io": "unapproved, for tests"}
            yield {
                "apiVersion": "apiextensions.k8s.io/v1",
                "kind": "CustomResourceDefinition",
                "metadata": {"name": f"{plural}.{group}", "annotations": approval},
                "spec": {
                    "group": group,
                    "scope": scope,
                    "names": {"kind": kind, "plural": plural},
                    "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
                },
            }
