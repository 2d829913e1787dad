"""The names, namespaces and labels that fnplane uses in a cluster.

The namespaces, and the agent's name and port, are the same as NVCF's.
"""

OPERATOR_NAMESPACE = "nvca-operator"
AGENT_NAMESPACE = "nvca-system"
WORKLOAD_NAMESPACE = "nvcf-backend"
AGENT = "nvca"
AGENT_LABELS = {"app.kubernetes.io/name": AGENT}
AGENT_PORT = 8000
WORKER = "worker"
"""The service account of the pods that run a worker or clean up a cache.

It has no permissions in the cluster. A Helm chart's own pods use their namespace's `default` account instead.
"""

INSTANCE_LABEL = "fnplane/instance"
MANAGED = {"app.kubernetes.io/managed-by": "fnplane"}
CHART_LABEL = "fnplane/chart"
"""The label on the namespace, pods and worker of a Helm chart instance. Its value is the instance's id."""

BUNDLE_CACHE_DIR = "/var/cache/fnplane-bundles"
"""The path at which fnplane's own containers see a cache of bundles."""
BUNDLE_CACHE_EMPTY = "The cache is empty."
"""The termination message of a pod that has swept a node's cache of bundles, and has left nothing in it."""


def chart_namespace(instance_id: str) -> str:
    """Return the name of a Helm chart instance's namespace, which is `sr-` followed by the instance's id.

    An admission policy in install.yaml lets the agent create and delete only namespaces whose names begin with `sr-`.
    """
    return f"sr-{instance_id}"
