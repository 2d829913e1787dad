"""Lets the pods of one chart instance use NVLink across nodes.

The pods that use GPUs share a ComputeDomain, which is NVIDIA's resource for sharing GPU memory between nodes. The
instance's pods also prefer to run in one NVLink clique, which is a group of nodes that NVLink connects. A chart can
turn that preference into a requirement.
"""

import hashlib

from fnplane_agent.runtimes.kubernetes.charts.templates import ChartPodTemplate, ensure_dict, ensure_list
from fnplane_agent.runtimes.kubernetes.specs.plan import PREFERRED_AFFINITY, REQUIRED_AFFINITY
from fnplane_kube.client import Manifest

CLIQUE_REQUIREMENT = {"key": "nvidia.com/gpu.clique", "operator": "Exists"}

_DOMAIN, _CHANNEL = "nvcf-cd-index-0", "nvcf-cd-channel-0"
_PARTITION_LABEL = "dra.nvcf.nvidia.io/nvlink-domain-partition"
_INDEX_ANNOTATION = "dra.nvcf.nvidia.io/required-nvlink-domain-index"


def compute_domain(namespace: str) -> Manifest:
    """Return the ComputeDomain through which the pods of one instance share GPU memory across nodes."""
    return {
        "apiVersion": "resource.nvidia.com/v1beta1",
        "kind": "ComputeDomain",
        "metadata": {"name": _DOMAIN, "namespace": namespace},
        "spec": {"numNodes": 0, "channel": {"resourceClaimTemplate": {"name": _CHANNEL}}},
    }


def join_compute_domain(pod: ChartPodTemplate, gpu_containers: list[Manifest], namespace: str) -> None:
    """Edit a pod template so that the pod can use NVLink with the instance's other pods.

    The containers in `gpu_containers` join the instance's ComputeDomain, which is NVIDIA's resource for sharing GPU
    memory between nodes. The pod also gets an affinity for the NVLink clique (a group of nodes that NVLink connects) in
    which the instance's other pods run.

    By default, that affinity is only a preference. A chart can make it a requirement with the annotation
    `required-nvlink-domain-index`: pods that have the same value there must run in the same clique.
    """
    index = ensure_dict(pod.metadata, "annotations").get(_INDEX_ANNOTATION)
    digest = hashlib.sha256(f"{namespace}{'' if index is None else index}".encode()).hexdigest()
    partition = {_PARTITION_LABEL: f"x{digest[:18]}x"}
    ensure_dict(pod.metadata, "labels").update(partition)
    same_clique = {"topologyKey": CLIQUE_REQUIREMENT["key"], "labelSelector": {"matchLabels": partition}}
    affinity = ensure_dict(pod.spec, "affinity", "podAffinity")
    if index is None:
        ensure_list(affinity, PREFERRED_AFFINITY).append({"weight": 100, "podAffinityTerm": same_clique})
    else:
        ensure_list(affinity, REQUIRED_AFFINITY).append(same_clique)
    if gpu_containers:
        ensure_list(pod.spec, "resourceClaims").append({"name": _DOMAIN, "resourceClaimTemplateName": _CHANNEL})
    for container in gpu_containers:
        ensure_list(ensure_dict(container, "resources"), "claims").append({"name": _DOMAIN})
