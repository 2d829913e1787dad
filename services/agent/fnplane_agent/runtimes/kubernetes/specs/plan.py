"""The labels, scheduling rules and environment that every pod of an instance gets, with or without a chart."""

import hashlib
import math
from collections.abc import Mapping, Set
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from fnplane_agent.instances import identity
from fnplane_agent.instances.base import StartFailed
from fnplane_agent.instances.identity import ClusterLocation
from fnplane_agent.logs.reading import UNBUFFERED_ENV
from fnplane_agent.runtimes.kubernetes.nodes.catalog import ACCOUNT_LABEL, GPU_TOLERATION, InstanceShape
from fnplane_agent.runtimes.kubernetes.settings import KubernetesSettings
from fnplane_contracts.agents import Assignment
from fnplane_contracts.workloads import Isolation, Launch
from fnplane_kube.client import Manifest
from fnplane_kube.manifests import as_manifest, lost_node_tolerations
from fnplane_kube.names import INSTANCE_LABEL, MANAGED, WORKLOAD_NAMESPACE

_HOSTNAME_LABEL = "kubernetes.io/hostname"
_NODE_LOST_SECONDS = 60
_EXIT_SECONDS = 2

KAI_QUEUE = "default-queue"
VISIBLE_DEVICES = "NVIDIA_VISIBLE_DEVICES"
"""The variable that the device plugin sets to a container's GPUs.

A value in the pod spec would override the plugin's, and an image's value would apply to a container without GPUs.
"""
REQUIRED_AFFINITY = "requiredDuringSchedulingIgnoredDuringExecution"
PREFERRED_AFFINITY = "preferredDuringSchedulingIgnoredDuringExecution"


def grace_seconds(assignment: Assignment) -> int:
    """Return the grace period for the instance's pods: its drain timeout, plus a moment to exit."""
    return math.ceil(assignment.launch.drain_timeout.total_seconds()) + _EXIT_SECONDS


def upload_timeout(launch: Launch) -> timedelta:
    """Return how long a deleted pod may stay after its task's grace period, in order to upload the task's files."""
    return timedelta(days=1 if launch.uploads else 0)


def object_metadata(name: str, **fields: Any) -> Manifest:
    """Return the metadata of an object that fnplane manages, by default in the workload namespace."""
    return {"name": name, "namespace": WORKLOAD_NAMESPACE, "labels": MANAGED} | fields


@dataclass(frozen=True)
class InstancePlan:
    """The inputs from which the Kubernetes objects of one instance are built."""

    assignment: Assignment
    location: ClusterLocation
    shape: InstanceShape
    attributes: Set[str]
    settings: KubernetesSettings
    worker_environment: Mapping[str, str]

    @property
    def launch(self) -> Launch:
        return self.assignment.launch

    @property
    def uses_dra(self) -> bool:
        """Whether the instance gets its GPUs from a DRA ResourceClaim, and not from the device plugin."""
        return self.shape.node_devices[0].claim_filter is not None

    @property
    def account_label(self) -> str:
        """The account id as a label value. An id that is too long for a label is hashed, so that it stays unique."""
        account = self.launch.account
        return f"nca-{account}-nca" if len(account) <= 55 else hashlib.sha256(account.encode()).hexdigest()[:63]

    @property
    def labels(self) -> dict[str, str]:
        launch = self.launch
        function_ids = {"function-id": str(launch.function_id), "function-version-id": str(launch.version_id)}
        ids = ({"task-id": str(launch.version_id)} if launch.task else function_ids) | {
            ACCOUNT_LABEL: self.account_label
        }
        instance_id = self.assignment.instance_id
        instance_labels = {
            INSTANCE_LABEL: instance_id,
            "icms-request-id": instance_id,
            "gpu-name": self.assignment.gpu.strip("-_"),
        }
        options = self.settings.pods
        if options.kai_scheduler:
            instance_labels["kai.scheduler/queue"] = KAI_QUEUE
        if not launch.task and not {"*", launch.function_id}.isdisjoint(options.gpu_profiling.function_ids):
            instance_labels["nvidia-nsight-profile"] = "enabled"
        return instance_labels | ids | {name.upper().replace("-", "_"): value for name, value in ids.items()}

    @property
    def runtime_class(self) -> str | None:
        if Isolation.KATA in self.attributes:
            return "kata-qemu-nvidia-gpu" if self.shape.node_devices[0].resource else "kata-qemu"
        return self.settings.pods.runtime_class_name

    @property
    def affinity(self) -> Manifest:
        """The affinity that selects suitable nodes, packs instances together, and enforces the cluster's isolation."""
        terms = [
            {"matchExpressions": [_label_requirement(*label) for label in selector]}
            for selector in self.shape.selectors
        ]
        isolation_labels = {Isolation.HOST: INSTANCE_LABEL, Isolation.ACCOUNT: ACCOUNT_LABEL}
        anti_affinity_terms = [
            {
                "topologyKey": _HOSTNAME_LABEL,
                "namespaceSelector": {},
                "labelSelector": {
                    "matchExpressions": [
                        {"key": label, "operator": "Exists"},
                        {"key": label, "operator": "NotIn", "values": [self.labels[label]]},
                    ]
                },
            }
            for isolation, label in isolation_labels.items()
            if isolation in self.attributes
        ]
        nodes = {"nodeAffinity": {REQUIRED_AFFINITY: {"nodeSelectorTerms": terms}}} if all(self.shape.selectors) else {}
        # By default the scheduler would spread small instances over all nodes, and leave none free for a large one.
        same_gpu = {
            "topologyKey": _HOSTNAME_LABEL,
            "labelSelector": {"matchLabels": {"gpu-name": self.labels["gpu-name"]}},
        }
        bin_packing = {PREFERRED_AFFINITY: [{"weight": 50, "podAffinityTerm": same_gpu}]}
        return nodes | {"podAffinity": bin_packing, "podAntiAffinity": {REQUIRED_AFFINITY: anti_affinity_terms}}

    @property
    def tolerations(self) -> list[Manifest]:
        return [
            *(as_manifest(toleration) for toleration in (GPU_TOLERATION, *self.settings.pods.tolerations)),
            {"key": ACCOUNT_LABEL, "value": self.account_label, "effect": "NoExecute"},
            *([] if self.launch.task else lost_node_tolerations(_NODE_LOST_SECONDS)),  # A task cannot be rescheduled.
        ]

    @property
    def annotations(self) -> dict[str, str]:
        options, annotations = self.settings.pods, dict(self.shape.extras.annotations)
        if options.checkpoints and not self.launch.task:
            checkpoint = options.restore_from.get(self.launch.version_id)
            annotations |= (
                {"nvsnap.io/restore-from": checkpoint} if checkpoint else {"nvsnap.io/checkpoint-on-warm": "true"}
            )
        return annotations

    @property
    def scheduler(self) -> Manifest:
        """The pod spec fields that select the KAI scheduler, if it is enabled."""
        return {"schedulerName": "kai-scheduler"} if self.settings.pods.kai_scheduler else {}

    def environment(self, *, has_gpus: bool) -> dict[str, str]:
        """Return a container's environment. `has_gpus` says whether the device plugin gives the container any GPU."""
        user_variables = {name: value for name, value in self.launch.environment.items() if name != VISIBLE_DEVICES}
        identity_values = identity.identity_variables(self.assignment, self.location) | identity.result_variables(
            self.assignment
        )
        return UNBUFFERED_ENV | user_variables | identity_values | ({} if has_gpus else {VISIBLE_DEVICES: "void"})

    def named_volumes(self) -> list[Manifest]:
        return [self._named_volume(mount.name) for mount in self.launch.volumes]

    def named_mounts(self) -> list[Manifest]:
        writable = {volume.name for volume in self.settings.volumes if volume.writable}
        return [
            {"name": f"named-{mount.name}", "mountPath": mount.mount_path, "readOnly": mount.name not in writable}
            for mount in self.launch.volumes
        ]

    def _named_volume(self, name: str) -> Manifest:
        for volume in self.settings.volumes:
            if volume.name == name and volume.offer.is_open_to(self.launch.account):
                if volume.claim:
                    return {"name": f"named-{name}", "persistentVolumeClaim": {"claimName": volume.claim}}
                return {"name": f"named-{name}", "hostPath": {"path": volume.host_path, "type": "Directory"}}
        raise StartFailed(f"The cluster has no volume {name} that this account may mount.")


def _label_requirement(label: str, value: str | None) -> Manifest:
    return (
        {"key": label, "operator": "DoesNotExist"}
        if value is None
        else {"key": label, "operator": "In", "values": [value]}
    )
