"""Adds nodes without a kubelet to the test cluster, and configures the agent to use them."""

from contextlib import contextmanager

from tests.support.kubernetes.rig import until

A100 = {"gpu": "A100", "instanceType": "NCP.GPU.A100_1x", "drainTimeout": "PT1S"}
A100_LABELS = {"nvidia.com/gpu.present": "true", "nvidia.com/gpu.product": "NVIDIA-A100-SXM4-40GB"}
FAKE_NODE_TAINT = {"key": "fake", "effect": "NoSchedule"}


def configure_agent(rig, attributes=(), gates=(), volumes=(), **workload):
    """Override the agent's settings for a test that uses fake nodes (nodes without a kubelet).

    The pods that the agent creates then tolerate the taint on those nodes.
    """
    workload = {"tolerations": [FAKE_NODE_TAINT | {"operator": "Exists"}], "schedulingTimeout": "PT2S"} | workload
    rig.override(
        {
            "clusterConfig": {"attributes": attributes},
            "featureGate": {"values": gates},
            "agentConfig": {"workload": workload, "volumes": volumes},
        }
    )


@contextmanager
def fake_nodes(rig, *names, labels=A100_LABELS, resources=(("nvidia.com/gpu", "4"),)):
    """Add ready nodes that have no kubelet. On exit, delete them and the test's functions."""
    capacity = {"cpu": "32", "memory": "256Gi", "ephemeral-storage": "1Ti", "pods": "110"} | dict(resources)
    for name in names:
        node = {
            "metadata": {"name": name, "labels": labels | {"kubernetes.io/hostname": name}},
            "spec": {"taints": [FAKE_NODE_TAINT]},
            "status": {"capacity": capacity, "conditions": [{"type": "Ready", "status": "True"}]},
        }
        rig.cluster.create({"apiVersion": "v1", "kind": "Node", **node})
    try:
        yield
    finally:
        rig.plane.clear()
        rig.cluster.kubectl("delete", "node", *names)


def until_offered(rig, gpu, capacity):
    until(lambda: rig.view()["gpuUsage"].get(gpu, {}).get("capacity") == capacity)
