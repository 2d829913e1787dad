"""Builds Kubernetes objects that pass all of the `reval` service's rules for Helm charts."""

from copy import deepcopy

_SECURITY = {
    "capabilities": {"drop": ["ALL"]},
    "readOnlyRootFilesystem": True,
    "runAsNonRoot": True,
    "seccompProfile": {"type": "RuntimeDefault"},
}


def pod_spec(image, *, container=None, security=None, **fields):
    main = {"name": "main", "image": image, "ports": [{"name": "http", "containerPort": 9000}]}
    return {
        "containers": [main | {"securityContext": deepcopy(_SECURITY) | (security or {})} | (container or {})]
    } | fields


def deployment(image, **changes):
    template = {"metadata": {"labels": {"app": "model"}}, "spec": pod_spec(image, **changes)}
    spec = {"selector": {"matchLabels": {"app": "model"}}, "template": template}
    return {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "model"}, "spec": spec}


def service(name="entry", **fields):
    spec = {"selector": {"app": "model"}, "ports": [{"port": 8000, "targetPort": "http"}]} | fields
    return {"apiVersion": "v1", "kind": "Service", "metadata": {"name": name}, "spec": spec}


def config_map(name, **data):
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, "data": data}
