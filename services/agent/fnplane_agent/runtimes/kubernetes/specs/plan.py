"""The labels, scheduling rules and environment of an instance's pods, including the pods of a Helm chart."""

import hashlib
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, ClassVar

from fnplane_agent.instances import identity
from fnplane_agent.instances.base import StartFailed
from fnplane_agent.instances.identity import DEFAULT_VARIABLES, ClusterLocation
from fnplane_agent.runtimes.kubernetes.nodes.catalog import ACCOUNT_LABEL, GPU_TOLERATION, InstanceShape
from fnplane_agent.runtimes.kubernetes.settings import KubernetesSettings
from fnplane_agent.runtimes.kubernetes.sidecars import contract
from fnplane_contracts.agents import Assignment
from fnplane_contracts.charts import Values, task_values
from fnplane_contracts.launches import FunctionLaunch, Launch, TaskLaunch
from fnplane_contracts.workloads import Isolation
from fnplane_kube.client import Manifest
from fnplane_kube.manifests import as_manifest, lost_node_tolerations
from fnplane_kube.names import INSTANCE_LABEL, MANAGED, WORKLOAD_NAMESPACE
from fnplane_kube.options import BundleCacheOptions

_HOSTNAME_LABEL = "kubernetes.io/hostname"
_NODE_LOST_SECONDS = 60
_EXIT_SECONDS = 2

FUNCTION_CONTAINER, TASK_CONTAINER = "inference", "task"
KAI_QUEUE = "default-queue"
VISIBLE_DEVICES = "NVIDIA_VISIBLE_DEVICES"
"""The environment variable through which NVIDIA's device plugin gives a container its GPUs.

A user who could set this variable could take other GPUs of the node, and there are two ways to set it. A value in the
pod spec overrides the plugin's value, so the agent removes any value that the user gave. A value in the image takes
effect if the container requests no GPU, so the agent sets the variable to `void` in such a container.
"""
REQUIRED_AFFINITY = "requiredDuringSchedulingIgnoredDuringExecution"
PREFERRED_AFFINITY = "preferredDuringSchedulingIgnoredDuringExecution"


def grace_seconds(assignment: Assignment) -> int:
    """Return the seconds that an instance's pods get for finishing their work, plus a moment to exit.

    This is the pods' termination grace period, without the extra time that a task gets for uploading its result files
    (`upload_timeout`).
    """
    return math.ceil(assignment.launch.drain_timeout.total_seconds()) + _EXIT_SECONDS


def upload_timeout(launch: Launch) -> timedelta:
    """Return the extra time that a deleted pod gets for uploading its task's result files.

    This comes on top of the task's own grace period. It is zero for an instance that uploads nothing.
    """
    return timedelta(days=1 if launch.uploads else 0)


def object_metadata(name: str, **fields: Any) -> Manifest:
    """Return the metadata of a Kubernetes object that fnplane manages.

    Unless `fields` names another namespace, the object is in the one where instances' pods run.
    """
    return {"name": name, "namespace": WORKLOAD_NAMESPACE, "labels": MANAGED} | fields


@dataclass(frozen=True)
class InstancePlan(ABC):
    """The inputs from which the Kubernetes objects of one instance are built.

    There is one subclass for functions and one for tasks. `plan_class` returns the right one.
    """

    container_name: ClassVar[str]
    """The name of the container that runs the user's image."""
    outputs_dir: ClassVar[str]
    """The directory in which the user's container writes output files, which the pod's sidecar then reads."""

    assignment: Assignment
    location: ClusterLocation
    shape: InstanceShape
    attributes: Set[str]
    settings: KubernetesSettings
    worker_environment: Mapping[str, str]
    bundle_cache_dir: str | None = None
    """The directory in which the pod's node caches the instance's bundle, or None if the pod uses no such cache."""
    preferred_nodes: Sequence[str] = ()
    """The nodes that probably have the instance's bundle in their caches."""

    @property
    def launch(self) -> Launch:
        return self.assignment.launch

    @property
    def uses_dra(self) -> bool:
        """Whether the instance gets its GPUs from a DRA ResourceClaim, and not from the device plugin."""
        return self.shape.node_devices[0].claim_filter is not None

    @property
    def account_label(self) -> str:
        """The account id in a form that is valid as a label value.

        An id that is too long is hashed instead of truncated, so that different accounts never get the same value.
        """
        account = self.launch.account
        return f"nca-{account}-nca" if len(account) <= 55 else hashlib.sha256(account.encode()).hexdigest()[:63]

    @property
    def labels(self) -> dict[str, str]:
        """The labels of the instance's pods, which identify the instance, its GPU model and what it runs.

        The ids of the account, function, version and task each have two labels with the same value. One has a name like
        `function-id`, and the other a name like `FUNCTION_ID`.
        """
        ids = {name.replace("_", "-"): id for name, id in self.launch.ids.items()} | {ACCOUNT_LABEL: self.account_label}
        instance_id = self.assignment.instance_id
        instance_labels = {
            INSTANCE_LABEL: instance_id,
            "icms-request-id": instance_id,
            "gpu-name": self.assignment.gpu.strip("-_"),
        }
        if self.settings.pods.kai_scheduler:
            instance_labels["kai.scheduler/queue"] = KAI_QUEUE
        return instance_labels | ids | {name.upper().replace("-", "_"): value for name, value in ids.items()}

    @property
    def runtime_class(self) -> str | None:
        if Isolation.KATA in self.attributes:
            return "kata-qemu-nvidia-gpu" if self.shape.node_devices[0].resource else "kata-qemu"
        return self.settings.pods.runtime_class_name

    @property
    def affinity(self) -> Manifest:
        """The affinity rules of the instance's pods.

        The pods must run on nodes that suit the instance type. They prefer nodes that already run instances with the
        same GPU model, which leaves other nodes wholly free for large instances. They also prefer `preferred_nodes`.

        If the cluster is configured to isolate instances, the pods may not share a node with another instance. If it is
        configured to isolate accounts, they may not share a node with another account's instance.
        """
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
        node_rules: Manifest = {REQUIRED_AFFINITY: {"nodeSelectorTerms": terms}} if all(self.shape.selectors) else {}
        if self.preferred_nodes:  # A term can name only one node.
            node_rules[PREFERRED_AFFINITY] = [
                {"weight": 50, "preference": {"matchFields": [_label_requirement("metadata.name", node)]}}
                for node in self.preferred_nodes
            ]
        nodes = {"nodeAffinity": node_rules} if node_rules else {}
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
        ]

    @property
    def annotations(self) -> dict[str, str]:
        return dict(self.shape.extras.annotations)

    @abstractmethod
    def lifecycle(self, worker_port: int) -> Manifest | None:
        """Return the lifecycle hooks of the user's container, given the port of its sidecar."""

    @property
    @abstractmethod
    def chart_values(self) -> Values | None:
        """The Helm values that fnplane sets in a chart, which override the user's."""

    @property
    @abstractmethod
    def chart_port(self) -> int:
        """The port that a chart's Service must expose, or 0 if it needs no Service."""

    @property
    def scheduler(self) -> Manifest:
        """The pod spec fields that select KAI, NVIDIA's GPU scheduler.

        Empty if the cluster's settings do not enable it.
        """
        return {"schedulerName": "kai-scheduler"} if self.settings.pods.kai_scheduler else {}

    def environment(self, *, has_gpus: bool) -> dict[str, str]:
        """Return a container's environment. `has_gpus` says whether the device plugin gives the container any GPU."""
        user_variables = {name: value for name, value in self.launch.environment.items() if name != VISIBLE_DEVICES}
        identity_values = identity.identity_variables(self.assignment, self.location) | identity.result_variables(
            self.assignment
        )
        return DEFAULT_VARIABLES | user_variables | identity_values | ({} if has_gpus else {VISIBLE_DEVICES: "void"})

    def named_volumes(self) -> list[Manifest]:
        """Return the pod spec's `volumes` entries for the volumes that the function or task asks for by name.

        The cluster's administrator configures which such volumes exist. Raises `StartFailed` if a requested volume does
        not exist, or the account may not mount it.
        """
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


class FunctionPlan(InstancePlan):
    """The inputs for building the Kubernetes objects of a function instance.

    A function differs from a task in two ways. It finishes its open calls before it stops. And a snapshot (checkpoint)
    of its running pod may be saved, from which later pods start faster.
    """

    container_name = FUNCTION_CONTAINER
    outputs_dir = str(contract.OUTPUTS_DIR)

    @property
    def launch(self) -> FunctionLaunch:
        return self.assignment.launch.as_function()

    @property
    def labels(self) -> dict[str, str]:
        is_profiled = not {"*", self.launch.function_id}.isdisjoint(self.settings.pods.gpu_profiling.function_ids)
        return super().labels | ({"nvidia-nsight-profile": "enabled"} if is_profiled else {})

    @property
    def tolerations(self) -> list[Manifest]:
        """The tolerations of a function's pods.

        They are the tolerations that all instances get, plus tolerations with a short `tolerationSeconds` for a node
        that is down. Kubernetes therefore evicts the pod from such a node sooner than by default, and the instance can
        be replaced.
        """
        return [*super().tolerations, *lost_node_tolerations(_NODE_LOST_SECONDS)]

    @property
    def annotations(self) -> dict[str, str]:
        if not self.settings.pods.checkpoints:
            return super().annotations
        if checkpoint := self.settings.pods.restore_from.get(self.launch.id):
            return super().annotations | {"nvsnap.io/restore-from": checkpoint}
        return super().annotations | {"nvsnap.io/checkpoint-on-warm": "true"}

    def lifecycle(self, worker_port: int) -> Manifest:
        """Return a `preStop` hook, so that Kubernetes sends the function SIGTERM only after its calls finish.

        The hook also runs when the pod is evicted.
        """
        return {"preStop": {"httpGet": {"path": "/drained", "port": worker_port}}}

    @property
    def chart_values(self) -> None:
        return None

    @property
    def chart_port(self) -> int:
        return self.launch.port


class TaskPlan(InstancePlan):
    """The inputs for building the Kubernetes objects of a task instance.

    Unlike a function, a task writes result files, and is never moved to another node.
    """

    container_name = TASK_CONTAINER
    outputs_dir = identity.TASK_RESULTS_DIR

    def lifecycle(self, worker_port: int) -> None:
        return None

    @property
    def chart_values(self) -> Values:
        return task_values(self.launch.account, self.launch.id, self.launch.name)

    @property
    def chart_port(self) -> int:
        return 0


def plan_class(launch: Launch) -> type[FunctionPlan | TaskPlan]:
    """Return the class that describes an instance's pods: `TaskPlan` for a task, or `FunctionPlan` for a function."""
    return TaskPlan if isinstance(launch, TaskLaunch) else FunctionPlan


def bundle_cache_dir(launch: Launch, attributes: Set[str], options: BundleCacheOptions) -> str | None:
    """Return the directory in which nodes cache an instance's bundle, or None if they should not.

    Kata's pods use no such cache. They are meant to share no files with their node, and file locks do not reach from
    one virtual machine to another.
    """
    return options.host_path if launch.bundle and options.enabled and Isolation.KATA not in attributes else None


def _label_requirement(label: str, value: str | None) -> Manifest:
    return (
        {"key": label, "operator": "DoesNotExist"}
        if value is None
        else {"key": label, "operator": "In", "values": [value]}
    )
