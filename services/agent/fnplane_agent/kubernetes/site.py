"""The cluster driver for Kubernetes. It reads the cluster's state from informers, which watch the API server."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import asynccontextmanager
from functools import partial

import httpx
from lightkube.operators import exists
from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, Metric

from fnplane_agent.identity import Location
from fnplane_agent.instance import Instance, StartFailed
from fnplane_agent.kubernetes.brief import Brief
from fnplane_agent.kubernetes.catalog import Catalog
from fnplane_agent.kubernetes.charts.installation import Installer
from fnplane_agent.kubernetes.charts.instance import ChartInstance, Charts
from fnplane_agent.kubernetes.discovery import DRA_DRIVER
from fnplane_agent.kubernetes.model_cache import ModelCache
from fnplane_agent.kubernetes.plan import Plan
from fnplane_agent.kubernetes.pod import PodInstance
from fnplane_agent.kubernetes.settings import KubernetesSettings
from fnplane_agent.kubernetes.task import PodTask
from fnplane_agent.kubernetes.upkeep import Plane, Upkeep
from fnplane_agent.kubernetes.watched import Cluster, Watched
from fnplane_agent.secrets import SecretSource
from fnplane_agent.site import Membership, Site
from fnplane_core.clients.agent_link import AgentLink, Assignment, Offer
from fnplane_core.clients.ess import EssClient
from fnplane_core.clients.icms import IcmsClient
from fnplane_core.clients.reval import RevalClient
from fnplane_core.errors import Unavailable
from fnplane_core.kubernetes import client
from fnplane_core.kubernetes.mirror import Mirror
from fnplane_core.kubernetes.names import CHART_LABEL, INSTANCE_LABEL, WORKLOAD_NAMESPACE, chart_namespace
from fnplane_core.kubernetes.objects import Event, Namespace, Node, Object, Pod, ResourceSlice
from fnplane_core.loops import background
from fnplane_core.service.probes import VERSION
from fnplane_core.workloads import Gpu, Isolation, Launch, RuntimeKind

_SETTLE_SECONDS = 0.5  # Nodes change constantly, and most changes do not affect the offer.


@asynccontextmanager
async def kubernetes_site(
    settings: KubernetesSettings, http: httpx.AsyncClient, membership: Membership, plane: Plane
) -> AsyncIterator[Site]:
    """Connect to the Kubernetes API server, and yield a driver for the cluster."""
    async with client.connect("fnplane-agent") as kubernetes:
        upkeep = Upkeep(kubernetes, IcmsClient(http, membership.token), plane, settings)
        secrets = SecretSource(membership.cluster_id, AgentLink(http, membership.token), EssClient(http))
        yield KubernetesSite(kubernetes, upkeep, secrets, http, settings)


class KubernetesSite:
    """Runs a cluster's instances as pods and Helm charts. Implements `ClusterDriver`."""

    keeps_instances = True

    def __init__(
        self,
        kubernetes: client.Kubernetes,
        upkeep: Upkeep,
        secrets: SecretSource,
        http: httpx.AsyncClient,
        settings: KubernetesSettings,
    ) -> None:
        mirror = partial(Mirror, kubernetes)
        self._kubernetes = kubernetes
        self._upkeep = upkeep
        self._settings = settings
        self._nodes = mirror(Node)
        self._slices = mirror(ResourceSlice, optional=True, fields={"spec.driver": DRA_DRIVER})
        self._pods = mirror(Pod, namespace=WORKLOAD_NAMESPACE, labels={INSTANCE_LABEL: exists()})
        self._pod_events = mirror(Event, namespace=WORKLOAD_NAMESPACE, fields={"involvedObject.kind": "Pod"})
        self._node_events = mirror(Event, namespace=client.ALL_NAMESPACES, fields={"involvedObject.kind": "Node"})
        self._cluster = Cluster(
            kubernetes,
            self._pods,
            self._nodes,
            secrets,
            self._plan,
            settings.pods.scheduling_timeout,
            settings.outbound,
            ModelCache(kubernetes, settings, settings.pods.model_cache),
            http,
        )
        of_charts = {CHART_LABEL: exists()}
        self._charts = Charts(
            Mirror(kubernetes, Namespace, labels=of_charts),
            Mirror(
                kubernetes, Pod, namespace=client.ALL_NAMESPACES, key=lambda pod: pod.metadata.uid, labels=of_charts
            ),
            Installer(kubernetes, secrets, partial(RevalClient, http), upkeep, self._devices),
            settings,
        )
        self._location = Location()
        self._surveyed: Catalog | None = None
        self._stale = asyncio.Event()

    async def watch(self, on_new_offer: Callable[[], None]) -> None:
        async with background(
            self._upkeep.run(on_new_offer),
            self._cluster.models.keep_swept(self._launches),
            self._nodes.run(self._on_stock),
            self._slices.run(self._on_stock),
            self._pods.run(self._on_pod),
            self._charts.namespaces.run(self._on_chart),
            self._charts.pods.run(self._on_chart),
            self._pod_events.run(self._on_event),
            self._node_events.run(self._on_event),
        ):
            offered = None
            while True:
                await self._stale.wait()
                self._stale.clear()
                if offered != (offered := self._gpus()):
                    on_new_offer()
                await asyncio.sleep(_SETTLE_SECONDS)

    async def offer(self, location: Location) -> Offer:
        self._locate(location)
        self._require_lists()
        return Offer(
            agent_version=VERSION,
            runtimes=[RuntimeKind.KUBERNETES],
            gpus=self._gpus(),
            trouble=(self._upkeep.trouble or self._nodes.trouble or self._pods.trouble or "")[:1000] or None,
            attributes=sorted(self._attributes & {*Isolation, *self._settings.attributes}),
            volumes=[volume.offer for volume in self._settings.volumes],
            k8s_version=self._upkeep.version,
        )

    async def adopt(self, assigned: Mapping[str, Assignment], location: Location) -> list[Instance]:
        self._locate(location)
        self._require_lists()
        adopted: dict[str, Instance] = {}
        for name, pod in self._pods.items.items():
            if name not in self._cluster.instances and (told := _brief(pod)):
                adopted[name] = self._instance(assigned.get(name, told.assignment), location, adopted=True)
        for name, namespace in self._charts.namespaces.items.items():
            id = namespace.metadata.labels[CHART_LABEL]
            has_ended = namespace.metadata.deletion_timestamp and not self._charts.pods_in(name)
            is_orphan = id not in self._cluster.instances and name == chart_namespace(id) and not has_ended
            if is_orphan and (told := Brief.on(namespace)):
                adopted[id] = self._instance(assigned.get(id, told.assignment), location, adopted=True)
        for event in sorted(self._pod_events.items.values(), key=lambda event: event.time) if adopted else ():
            if event.involved_object.name in adopted:
                self._on_event(event)
        return list(adopted.values())

    def create(self, assignment: Assignment, location: Location) -> Instance:
        if RuntimeKind.KUBERNETES not in assignment.launch.runtimes:
            raise StartFailed("The cluster does not have a runtime for this function.")
        return self._instance(assignment, location, adopted=False)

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
            "Instances that cordoned or unready nodes would hold",
            labels=["instance_type"],
        )
        for name, shape in catalog.shapes.items():
            unschedulable.add_metric([name], catalog.unschedulable[shape.stocks[0].name] // shape.type.gpu_count)
        yield unschedulable

    @property
    def _attributes(self) -> frozenset[str]:
        return self._location.attributes | frozenset(self._settings.attributes)

    def _instance(self, assignment: Assignment, location: Location, *, adopted: bool) -> Watched:
        if assignment.launch.chart:
            return ChartInstance(assignment, location, self._cluster, self._charts, adopted=adopted)
        kind = PodTask if assignment.launch.task else PodInstance
        return kind(assignment, location, self._cluster, adopted=adopted)

    def _locate(self, location: Location) -> None:
        if location != self._location:
            self._location, self._surveyed = location, None

    def _require_lists(self) -> None:
        """Raise `Unavailable` unless the node, device, pod and namespace informers have completed their first list."""
        for mirror in (self._nodes, self._slices, self._pods, self._charts.namespaces, self._charts.pods):
            if not mirror.has_listed:
                raise Unavailable(mirror.trouble or "")

    @property
    def _catalog(self) -> Catalog:
        nodes, slices = self._nodes.items.values(), self._slices.items.values()
        self._surveyed = self._surveyed or Catalog(nodes, slices, self._attributes, self._settings.pods)
        return self._surveyed

    def _gpus(self) -> list[Gpu]:
        """Return the GPU capacity to offer, allowing for the instances that run on cordoned or unready nodes."""
        held = defaultdict(list)
        for pod in self._pods.items.values():
            if self._is_on_closed_node(pod) and (told := _brief(pod)):
                held[told.assignment.gpu].append(told.assignment.gpu_count)
        displaced = filter(self._is_on_closed_node, self._charts.pods.items.values())
        for id in {it.metadata.labels[CHART_LABEL] for it in displaced if INSTANCE_LABEL in it.metadata.labels}:
            if instance := self._cluster.instances.get(id):
                held[instance.assignment.gpu].append(instance.assignment.gpu_count)
        return self._catalog.gpus(held)

    def _devices(self) -> set[str]:
        """Return the extended resource names under which the nodes' device plugins offer GPUs."""
        stocks = [stock for shape in self._catalog.shapes.values() for stock in shape.stocks]
        return {stock.resource for stock in stocks if stock.resource and stock.claim_filter is None}

    def _launches(self) -> list[Launch]:
        self._require_lists()
        return [told.assignment.launch for told in map(_brief, self._pods.items.values()) if told]

    def _is_on_closed_node(self, pod: Pod) -> bool:
        return pod.spec.node_name is not None and pod.spec.node_name not in self._catalog.usable_nodes

    def _plan(self, assignment: Assignment, location: Location) -> Plan:
        """Return the plan for an instance's pods.

        Raises `StartFailed`, or `Unavailable` until prerequisites are met.
        """
        if self._upkeep.trouble:
            raise Unavailable(self._upkeep.trouble)
        if (shape := self._catalog.shapes.get(assignment.instance_type)) is None:
            raise StartFailed(f"No node of the cluster can run {assignment.instance_type} now.")
        if shape.nodes > 1 and not assignment.launch.chart:
            raise StartFailed(f"{shape.type.name} spans {shape.nodes} nodes, which only a Helm chart can use.")
        return Plan(assignment, location, shape, self._attributes, self._settings, self._upkeep.worker_environment)

    def _on_stock(self, changed: object) -> None:
        self._surveyed = None
        self._stale.set()

    def _on_pod(self, pod: Pod) -> None:
        if instance := self._cluster.instances.get(pod.metadata.name):
            instance.stir()
        if self._is_on_closed_node(pod):
            self._stale.set()

    def _on_chart(self, changed: Object) -> None:
        if instance := self._cluster.instances.get(changed.metadata.labels.get(CHART_LABEL, "")):
            instance.stir()
        if isinstance(changed, Pod) and self._is_on_closed_node(changed):
            self._stale.set()

    def _on_event(self, event: Event) -> None:
        """Pass an event to the instance whose pod it concerns, or to every instance on the node that it concerns."""
        about = event.involved_object
        if about.kind == "Node":
            there = [pod.metadata for pod in self._pods.items.values() if pod.spec.node_name == about.name]
            names = [each.name for each in there if each.creation_timestamp <= event.time]
        else:
            names = [about.name]
        for name in names:
            if instance := self._cluster.instances.get(name):
                instance.hear(event)


def _brief(pod: Pod) -> Brief | None:
    """Return the sidecar config of an instance's pod, or None if the pod has no valid config for its own name."""
    told = Brief.on(pod)
    return told if told and told.assignment.instance_id == pod.metadata.name else None
