"""Builds the Kubernetes objects that run the agent."""

import json

from pydantic_core import to_jsonable_python

from fnplane_contracts.cluster_options import Maintenance
from fnplane_core.identity.clusters import AUDIENCE_PREFIX
from fnplane_kube.client import Manifest
from fnplane_kube.manifests import (
    as_manifest,
    env_entries,
    lost_node_tolerations,
    pod_ip_env_entry,
    restricted_security_context,
)
from fnplane_kube.names import AGENT, AGENT_LABELS, AGENT_NAMESPACE, AGENT_PORT, MANAGED
from fnplane_operator.backend import FORCED_ROLLOUT_ANNOTATION, BackendSpec

_CREDENTIALS_DIR = "/var/run/fnplane"
_NODE_LOST_SECONDS = 10  # Short, so that the agent is rescheduled before the control plane declares the cluster lost.
_METADATA = {"name": AGENT, "namespace": AGENT_NAMESPACE, "labels": MANAGED | AGENT_LABELS}


def agent_manifests(spec: BackendSpec, maintenance: Maintenance, forced_at: str) -> list[Manifest]:
    """Return the manifests of the agent's ConfigMap, Service and Deployment.

    `forced_at` is copied into an annotation of the agent's pod, so a new value forces the agent to restart.
    """
    # A new bundle needs no restart: the kubelet updates the file, and the agent rereads it.
    bundle = spec.agent_config.ca_bundle or ""
    deployment = {
        "replicas": 1,
        "strategy": {"type": "Recreate"},  # Calls bypass the agent, so downtime only delays scaling.
        "selector": {"matchLabels": AGENT_LABELS},
        "template": {
            "metadata": {"labels": AGENT_LABELS, "annotations": {FORCED_ROLLOUT_ANNOTATION: forced_at}},
            "spec": _pod_spec(spec, maintenance),
        },
    }
    service = {"selector": AGENT_LABELS, "ports": [{"name": "http", "port": AGENT_PORT}]}
    return [
        {"apiVersion": "v1", "kind": "ConfigMap", "metadata": _METADATA, "data": {"ca.crt": bundle}},
        {"apiVersion": "v1", "kind": "Service", "metadata": _METADATA, "spec": service},
        {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": _METADATA, "spec": deployment},
    ]


def _pod_spec(spec: BackendSpec, maintenance: Maintenance) -> Manifest:
    config = spec.agent_config
    probe = {"httpGet": {"path": "/health", "port": AGENT_PORT}, "timeoutSeconds": 5}
    agent = {
        "name": "agent",
        "image": spec.image,
        "args": ["agent", "--runtime", "kubernetes", "--port", str(AGENT_PORT)],
        "env": [
            pod_ip_env_entry("FNPLANE_HOST"),
            *env_entries(_agent_environment(spec, maintenance)),
        ],
        "ports": [{"name": "http", "containerPort": AGENT_PORT}],
        # There is no readiness probe, so that an unhealthy agent stays reachable and can report its error.
        "startupProbe": probe | {"periodSeconds": 1, "failureThreshold": 120},
        "livenessProbe": probe,
        "resources": as_manifest(config.resources),
        "securityContext": restricted_security_context() | {"readOnlyRootFilesystem": True, "runAsNonRoot": True},
        "volumeMounts": [{"name": "private", "mountPath": _CREDENTIALS_DIR, "readOnly": True}],
    }
    token = {"path": "token", "audience": f"{AUDIENCE_PREFIX}{spec.cluster_config.cluster_id}"}
    sources = [{"serviceAccountToken": token | {"expirationSeconds": 3600}}, {"configMap": {"name": AGENT}}]
    return {
        "serviceAccountName": AGENT,
        "enableServiceLinks": False,
        "securityContext": {"seccompProfile": {"type": "RuntimeDefault"}},
        "imagePullSecrets": [{"name": name} for name in config.image_pull_secrets],
        "nodeSelector": config.node_selector,
        "tolerations": [*map(as_manifest, config.tolerations), *lost_node_tolerations(_NODE_LOST_SECONDS)],
        "containers": [agent],
        "volumes": [{"name": "private", "projected": {"sources": sources}}],
    }


def _agent_environment(spec: BackendSpec, maintenance: Maintenance) -> dict[str, str]:
    """Return the agent's settings as environment variables."""
    cluster, config = spec.cluster_config, spec.agent_config
    settings = {
        "server": spec.icms_config.icms_service_url,
        "ess_server": spec.icms_config.ess_service_url,
        "tasks_server": spec.icms_config.tasks_service_url,
        "reval_server": spec.mini_service.reval_service_url,
        "bus": config.nats_url,
        "ca_file": f"{_CREDENTIALS_DIR}/ca.crt" if config.ca_bundle else None,
        "allow_plaintext": config.allow_plaintext,
        "allowed_hosts": ",".join(config.allowed_hosts) or None,
        "debug_routes": config.debug_routes,
        "cluster_id": cluster.cluster_id,
        "cluster_token_file": f"{_CREDENTIALS_DIR}/token",
        "cluster_name": cluster.cluster_name,
        "cluster_account": spec.account_config.nca_id,
        "attributes": cluster.attributes,
        "maintenance": maintenance,
        "unhealthy_timeout": config.worker_degradation_period,
        "volumes": config.volumes,
        "worker_image": spec.image,
        "worker_pull_secrets": config.image_pull_secrets,
        # The agent may be an older release, which would refuse the options that it does not know.
        "pods": spec.pod_options.model_dump(mode="json", exclude_defaults=True),
    }
    return {
        f"FNPLANE_{name.upper()}": value if isinstance(value, str) else json.dumps(value)
        for name, value in to_jsonable_python(settings).items()
        if value is not None
    }
