"""Reads and writes the Kubernetes objects, such as Secrets, that the Helm chart's jobs manage.

Helm does not own these objects, so they remain after the Helm release is uninstalled.
"""

from base64 import b64decode, b64encode
from collections.abc import Mapping

from fnplane_kube.client import KubernetesClient, Manifest
from fnplane_kube.objects import Secret

FIELD_MANAGER = "fnplane-stack"
TLS_SECRET_TYPE = "kubernetes.io/tls"


def manifest(kind: str, name: str, namespace: str | None = None, **fields: object) -> Manifest:
    """Build the manifest of a Kubernetes object of API version `v1`, such as a Secret, with fnplane's labels."""
    labels = {"app.kubernetes.io/part-of": "fnplane", "app.kubernetes.io/managed-by": FIELD_MANAGER}
    namespace_field = {"namespace": namespace} if namespace else {}
    return {"apiVersion": "v1", "kind": kind, "metadata": {"name": name, **namespace_field, "labels": labels}, **fields}


async def read_secret(kubernetes: KubernetesClient, name: str, namespace: str) -> dict[str, str]:
    """Return a Secret's data as text, or an empty dict if the Secret does not exist."""
    secret = await kubernetes.get(Secret, name, namespace)
    # A certificate issuer may add binary key stores, so tolerate data that is not text.
    return {key: b64decode(value).decode(errors="replace") for key, value in secret.data.items()} if secret else {}


async def write_secret(
    kubernetes: KubernetesClient, name: str, namespace: str, files: Mapping[str, str], type: str = "Opaque"
) -> None:
    data = {key: b64encode(value.encode()).decode() for key, value in files.items()}
    await kubernetes.apply(manifest("Secret", name, namespace, type=type, data=data))
