"""Where things are in a cluster. The namespaces, the agent's name and its port are NVCF's."""

OPERATOR_NAMESPACE = "nvca-operator"
AGENT_NAMESPACE = "nvca-system"
WORKLOAD_NAMESPACE = "nvcf-backend"
AGENT = "nvca"
AGENT_LABELS = {"app.kubernetes.io/name": AGENT}
AGENT_PORT = 8000
WORKER = "worker"
"""The service account of instances' pods. It has no rights in the cluster."""

INSTANCE_LABEL = "fnplane/instance"
MANAGED = {"app.kubernetes.io/managed-by": "fnplane"}
CHART_LABEL = "fnplane/chart"
"""The instance that a chart's namespace, pods and worker belong to."""


def chart_namespace(instance_id: str) -> str:
    """The prefix is all that an admission policy in install.yaml lets the agent make or remove."""
    return f"sr-{instance_id}"
