"""The cluster driver for Kubernetes. It reads the cluster's state from informers, which watch the API server."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import asynccontextmanager
from functools import partial

import httpx2 as httpx
from lightkube.operators import exists
from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, Metric

from fnplane_agent.instances.base import Instance, StartFailed
from fnplane_agent.instances.identity import ClusterLocation
from fnplane_agent.instances.secrets import SecretSource
from fnplane_agent.runtimes.driver import ClusterDriver, ClusterMembership
from fnplane_agent.runtimes.kubernetes.bundle_cache import NodeBundleCaches
from fnplane_agent.runtimes.kubernetes.charts.function import ChartFunction
from fnplane_agent.runtimes.kubernetes.charts.installer import ChartInstaller
from fnplane_agent.runtimes.kubernetes.charts.instance import ChartContext
from fnplane_agent.runtimes.kubernetes.charts.task import ChartTask
from fnplane_agent.runtimes.kubernetes.model_cache import ModelCache
from fnplane_agent.runtimes.kubernetes.nodes.catalog import InstanceTypeCatalog
from fnplane_agent.runtimes.kubernetes.nodes.discovery import DRA_DRIVER
from fnplane_agent.runtimes.kubernetes.pods.base import KubernetesContext, KubernetesInstance
from fnplane_agent.runtimes.kubernetes.pods.instance import PodInstance
from fnplane_agent.runtimes.kubernetes.pods.task import PodTask
from fnplane_agent.runtimes.kubernetes.prerequisites import ControlPlaneEndpoints, Prerequisites
from fnplane_agent.runtimes.kubernetes.settings import KubernetesSettings
from fnplane_agent.runtimes.kubernetes.sidecars.contract import SidecarConfig
from fnplane_agent.runtimes.kubernetes.specs.plan import InstancePlan, bundle_cache_dir, plan_class
from fnplane_contracts.agents import AgentOffer, Assignment
from fnplane_contracts.enums import RuntimeKind
from fnplane_contracts.errors import Unavailable
from fnplane_contracts.launches import Launch, TaskLaunch
from fnplane_contracts.workloads import Gpu, Isolation
from fnplane_core.clients.ess import EssClient
from fnplane_core.clients.icms import IcmsAgentClient, IcmsClient
from fnplane_core.clients.reval import RevalClient
from fnplane_core.loops import background
from fnplane_core.service.probes import VERSION
from fnplane_kube import client
from fnplane_kube.informer import Informer
from fnplane_kube.names import CHART_LABEL, INSTANCE_LABEL, WORKLOAD_NAMESPACE, chart_namespace
from fnplane_kube.objects import Event, Namespace, Node, Object, Pod, ResourceSlice

_DEBOUNCE_SECONDS = 0.5  # Nodes change constantly, and most changes do not affect the offer.


@asynccontextmanager
async def kubernetes_driver(
    settings: KubernetesSettings,
    http: httpx.AsyncClient,
    membership: ClusterMembership,
    control_plane: ControlPlaneEndpoints,
) -> AsyncIterator[ClusterDriver]:
    """Connect to the Kubernetes API server, and yield the `ClusterDriver` that runs instances on this cluster."""
    async with client.connect("fnplane-agent") as kubernetes:
        prerequisites = Prerequisites(kubernetes, IcmsClient(http, membership.token), control_plane, settings)
        secrets = SecretSource(membership.cluster_id, IcmsAgentClient(http, membership.token), EssClient(http))
        yield KubernetesDriver(kubernetes, prerequisites, secrets, http, settings)


class KubernetesDriver:
    """Runs a cluster's instances as pods and Helm charts. Implements `ClusterDriver`."""

    keeps_instances = True

    def __init__(
        self,
        kubernetes: client.KubernetesClient,
        prerequisites: Prerequisites,
        secrets: SecretSource,
        http: httpx.AsyncClient,
        settings: KubernetesSettings,
    ) -> None:
        informer = partial(Informer, kubernetes)
        self._kubernetes = kubernetes
        self._prerequisites = prerequisites
        self._settings = settings
        self._nodes = informer(Node)
        self._slices = informer(ResourceSlice, optional=True, fields={"spec.driver": DRA_DRIVER})
        self._pods = informer(Pod, namespace=WORKLOAD_NAMESPACE, labels={INSTANCE_LABEL: exists()})
        self._pod_events = informer(Event, namespace=WORKLOAD_NAMESPACE, fields={"involvedObject.kind": "Pod"})
        self._node_events = informer(Event, namespace=client.ALL_NAMESPACES, fields={"involvedObject.kind": "Node"})
        self._bundle_caches = NodeBundleCaches(kubernetes, settings, self._pods, self._nodes)
        self._cluster = KubernetesContext(
            kubernetes,
            self._pods,
            self._nodes,
            secrets,
            self._plan,
            settings.pods.scheduling_timeout,
            settings.egress_guard,
            ModelCache(kubernetes, settings, settings.pods.model_cache),
            http,
        )
        chart_selector = {CHART_LABEL: exists()}
        self._charts = ChartContext(
            Informer(kubernetes, Namespace, labels=chart_selector),
            Informer(
                kubernetes,
                Pod,
                namespace=client.ALL_NAMESPACES,
                key=lambda pod: pod.metadata.uid,
                labels=chart_selector,
            ),
            ChartInstaller(kubernetes, secrets, partial(RevalClient, http), prerequisites, self._gpu_resource_names),
            settings,
        )
        self._location = ClusterLocation()
        self._cached_catalog: InstanceTypeCatalog | None = None
        self._offer_stale = asyncio.Event()

    async def watch(self, on_new_offer: Callable[[], None]) -> None:
        async with background(
            self._prerequisites.run(on_new_offer),
            self._cluster.model_cache.run_sweeps(self._launches),
            self._bundle_caches.loop.run(),
            self._nodes.run(self._on_devices_changed),
            self._slices.run(self._on_devices_changed),
            self._pods.run(self._on_pod),
            self._charts.namespaces.run(self._on_chart),
            self._charts.pods.run(self._on_chart),
            self._pod_events.run(self._on_event),
            self._node_events.run(self._on_event),
        ):
            offered = None
            while True:
                await self._offer_stale.wait()
                self._offer_stale.clear()
                if offered != (offered := self._gpus()):
                    on_new_offer()
                await asyncio.sleep(_DEBOUNCE_SECONDS)

    async def offer(self, location: ClusterLocation) -> AgentOffer:
        self._set_location(location)
        self._require_synced()
        return AgentOffer(
            agent_version=VERSION,
            runtimes=[RuntimeKind.KUBERNETES],
            gpus=self._gpus(),
            trouble=(self._prerequisites.error or self._nodes.error or self._pods.error or "")[:1000] or None,
            attributes=sorted(self._attributes & {*Isolation, *self._settings.attributes}),
            volumes=[volume.offer for volume in self._settings.volumes],
            k8s_version=self._prerequisites.version,
        )

    async def adopt(self, assigned: Mapping[str, Assignment], location: ClusterLocation) -> list[Instance]:
        self._set_location(location)
        self._require_synced()
        adopted: dict[str, Instance] = {}
        for name, pod in self._pods.items.items():
            if name not in self._cluster.instances and (config := _sidecar_config(pod)):
                adopted[name] = self._new_instance(assigned.get(name, config.assignment), location, adopted=True)
        for name, namespace in self._charts.namespaces.items.items():
            instance_id = namespace.metadata.labels[CHART_LABEL]
            has_ended = namespace.metadata.deletion_timestamp and not self._charts.pods_in(name)
            is_orphan = (
                instance_id not in self._cluster.instances and name == chart_namespace(instance_id) and not has_ended
            )
            if is_orphan and (config := SidecarConfig.from_annotation(namespace)):
                adopted[instance_id] = self._new_instance(
                    assigned.get(instance_id, config.assignment), location, adopted=True
                )
        for event in sorted(self._pod_events.items.values(), key=lambda event: event.time) if adopted else ():
            if event.involved_object.name in adopted:
                self._on_event(event)
        return list(adopted.values())

    def create(self, assignment: Assignment, location: ClusterLocation) -> Instance:
        if RuntimeKind.KUBERNETES not in assignment.launch.runtimes:
            raise StartFailed("The cluster does not have a runtime for this function.")
        return self._new_instance(assignment, location, adopted=False)

    def metrics(self) -> Iterator[Metric]:
        catalog, failures, requests = self._catalog, self._cluster.failures, self._kubernetes.requests
        yield GaugeMetricFamily("nvca_gpu_node_total_count", "Nodes with GPUs", catalog.gpu_nodes)
        yield GaugeMetricFamily(
            "nvca_gpu_node_unclassified_count", "GPU nodes that provide no instance type", catalog.unclassified_nodes
        )
        yield CounterMetricFamily("nvca_container_crash", "Instances ended by a container's exit", failures["crash"])
        yield CounterMetricFamily("nvca_image_pull_issue", "Instances ended by a failed image pull", failures["pull"])
        yield CounterMetricFamily("nvca_k8s_api_success", "Successful API server requests", requests["success"])
        yield CounterMetricFamily("nvca_k8s_api_failure", "Failed API server requests", requests["failure"])
        unschedulable = GaugeMetricFamily(
            "nvca_instance_type_unschedulable",
            "Instances that would fit on cordoned or unready nodes",
            labels=["instance_type"],
        )
        for name, shape in catalog.shapes.items():
            unschedulable.add_metric([name], catalog.unschedulable[shape.node_devices[0].name] // shape.type.gpu_count)
        yield unschedulable

    @property
    def _attributes(self) -> frozenset[str]:
        return self._location.attributes | frozenset(self._settings.attributes)

    def _new_instance(self, assignment: Assignment, location: ClusterLocation, *, adopted: bool) -> KubernetesInstance:
        is_task = isinstance(assignment.launch, TaskLaunch)
        if assignment.launch.chart:
            chart_class = ChartTask if is_task else ChartFunction
            return chart_class(assignment, location, self._cluster, self._charts, adopted=adopted)
        instance_class = PodTask if is_task else PodInstance
        return instance_class(assignment, location, self._cluster, adopted=adopted)

    def _set_location(self, location: ClusterLocation) -> None:
        if location != self._location:
            self._location, self._cached_catalog = location, None

    def _require_synced(self) -> None:
        """Raise `Unavailable` until the informers have loaded the cluster's nodes, devices, pods and namespaces."""
        for informer in (self._nodes, self._slices, self._pods, self._charts.namespaces, self._charts.pods):
            if not informer.has_synced:
                raise Unavailable(informer.error or "")

    @property
    def _catalog(self) -> InstanceTypeCatalog:
        nodes, slices = self._nodes.items.values(), self._slices.items.values()
        self._cached_catalog = self._cached_catalog or InstanceTypeCatalog(
            nodes, slices, self._attributes, self._settings.pods
        )
        return self._cached_catalog

    def _gpus(self) -> list[Gpu]:
        """Return the GPU capacity to report to the control plane.

        The control plane computes the free GPUs by subtracting those of all running instances from this capacity. A
        cordoned or unready node must add no free GPUs. Its GPUs are therefore counted only if an instance still runs on
        them, so that the subtraction cancels them out.
        """
        gpu_counts = defaultdict(list)
        for pod in self._pods.items.values():
            if self._is_on_unusable_node(pod) and (config := _sidecar_config(pod)):
                gpu_counts[config.assignment.gpu].append(config.assignment.gpu_count)
        displaced = filter(self._is_on_unusable_node, self._charts.pods.items.values())
        for instance_id in {
            chart_pod.metadata.labels[CHART_LABEL]
            for chart_pod in displaced
            if INSTANCE_LABEL in chart_pod.metadata.labels
        }:
            if instance := self._cluster.instances.get(instance_id):
                gpu_counts[instance.assignment.gpu].append(instance.assignment.gpu_count)
        return self._catalog.gpus(gpu_counts)

    def _gpu_resource_names(self) -> set[str]:
        """Return the extended resource names under which the nodes' device plugins offer GPUs."""
        node_devices = [devices for shape in self._catalog.shapes.values() for devices in shape.node_devices]
        return {devices.resource for devices in node_devices if devices.resource and devices.claim_filter is None}

    def _launches(self) -> list[Launch]:
        self._require_synced()
        return [config.assignment.launch for config in map(_sidecar_config, self._pods.items.values()) if config]

    def _is_on_unusable_node(self, pod: Pod) -> bool:
        return pod.spec.node_name is not None and pod.spec.node_name not in self._catalog.usable_nodes

    def _plan(self, assignment: Assignment, location: ClusterLocation) -> InstancePlan:
        """Return the `InstancePlan` from which an instance's Kubernetes objects are built.

        Raises `StartFailed` if the cluster cannot run the instance. Raises `Unavailable` if the agent has not yet set
        up the namespace in which instances' pods run.
        """
        if self._prerequisites.error:
            raise Unavailable(self._prerequisites.error)
        if (shape := self._catalog.shapes.get(assignment.instance_type)) is None:
            raise StartFailed(f"No node of the cluster can run {assignment.instance_type} now.")
        if shape.nodes > 1 and not assignment.launch.chart:
            raise StartFailed(f"{shape.type.name} spans {shape.nodes} nodes, which only a Helm chart can use.")
        return plan_class(assignment.launch)(
            assignment,
            location,
            shape,
            self._attributes,
            self._settings,
            self._prerequisites.worker_environment,
            bundle_cache_dir(assignment.launch, self._attributes, self._settings.pods.bundle_cache),
            self._bundle_caches.likely_nodes(assignment.launch),
        )

    def _on_devices_changed(self, changed: object) -> None:
        self._cached_catalog = None
        self._offer_stale.set()

    def _on_pod(self, pod: Pod) -> None:
        self._bundle_caches.on_pod(pod)
        if instance := self._cluster.instances.get(pod.metadata.name):
            instance.wake()
        if self._is_on_unusable_node(pod):
            self._offer_stale.set()

    def _on_chart(self, changed: Object) -> None:
        if instance := self._cluster.instances.get(changed.metadata.labels.get(CHART_LABEL, "")):
            instance.wake()
        if isinstance(changed, Pod) and self._is_on_unusable_node(changed):
            self._offer_stale.set()

    def _on_event(self, event: Event) -> None:
        """Pass a Kubernetes event to the instances that it affects.

        An event about a pod goes to that pod's instance. An event about a node goes to each single-pod instance on that
        node, unless the event is older than the pod. Instances that are Helm charts get no events about nodes.
        """
        involved = event.involved_object
        if involved.kind == "Node":
            node_pods = [pod.metadata for pod in self._pods.items.values() if pod.spec.node_name == involved.name]
            names = [each.name for each in node_pods if each.creation_timestamp <= event.time]
        else:
            names = [involved.name]
        for name in names:
            if instance := self._cluster.instances.get(name):
                instance.handle_event(event)


def _sidecar_config(pod: Pod) -> SidecarConfig | None:
    """Return the instance description that the agent stored in a pod's annotation.

    Return None if the annotation is missing or invalid, or if the instance id in it differs from the pod's name.
    """
    config = SidecarConfig.from_annotation(pod)
    return config if config and config.assignment.instance_id == pod.metadata.name else None
