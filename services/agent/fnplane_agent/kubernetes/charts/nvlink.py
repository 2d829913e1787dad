"""Sets up multi-node NVLink: an instance's pods share a ComputeDomain and are placed in one NVLink clique."""

import hashlib

from fnplane_agent.kubernetes.charts.templates import Template, entries, section
from fnplane_agent.kubernetes.plan import PREFERRED, REQUIRED
from fnplane_core.kubernetes.client import Manifest

IN_A_CLIQUE = {"key": "nvidia.com/gpu.clique", "operator": "Exists"}

_DOMAIN, _CHANNEL = "nvcf-cd-index-0", "nvcf-cd-channel-0"
_PARTITION = "dra.nvcf.nvidia.io/nvlink-domain-partition"
_INDEX = "dra.nvcf.nvidia.io/required-nvlink-domain-index"


def compute_domain(namespace: str) -> Manifest:
    return {
        "apiVersion": "resource.nvidia.com/v1beta1",
        "kind": "ComputeDomain",
        "metadata": {"name": _DOMAIN, "namespace": namespace},
        "spec": {"numNodes": 0, "channel": {"resourceClaimTemplate": {"name": _CHANNEL}}},
    }


def join(pod: Template, gpu_containers: list[Manifest], namespace: str) -> None:
    """Add a pod to the instance's ComputeDomain, and give it an affinity for its peers' NVLink clique.

    Pods annotated with the same domain index must share a clique. Pods without the annotation only prefer to.
    """
    index = section(pod.metadata, "annotations").get(_INDEX)
    digest = hashlib.sha256(f"{namespace}{'' if index is None else index}".encode()).hexdigest()
    partition = {_PARTITION: f"x{digest[:18]}x"}
    section(pod.metadata, "labels").update(partition)
    together = {"topologyKey": IN_A_CLIQUE["key"], "labelSelector": {"matchLabels": partition}}
    affinity = section(pod.spec, "affinity", "podAffinity")
    if index is None:
        entries(affinity, PREFERRED).append({"weight": 100, "podAffinityTerm": together})
    else:
        entries(affinity, REQUIRED).append(together)
    if gpu_containers:
        entries(pod.spec, "resourceClaims").append({"name": _DOMAIN, "resourceClaimTemplateName": _CHANNEL})
    for container in gpu_containers:
        entries(section(container, "resources"), "claims").append({"name": _DOMAIN})
