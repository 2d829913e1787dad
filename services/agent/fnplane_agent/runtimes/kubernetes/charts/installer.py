"""Installs a chart in its namespace. Every step is idempotent, so a new agent can simply repeat them all."""

import json
from collections.abc import Callable
from dataclasses import dataclass

from fnplane_agent.instances.base import StartFailed
from fnplane_agent.instances.secrets import SecretSource
from fnplane_agent.runtimes.kubernetes.charts import release, support_objects
from fnplane_agent.runtimes.kubernetes.charts.release import ChartRelease
from fnplane_agent.runtimes.kubernetes.charts.rewrite import needs_worker_containers, rewrite_objects
from fnplane_agent.runtimes.kubernetes.charts.status import display_name
from fnplane_agent.runtimes.kubernetes.charts.support_objects import namespaced_metadata, worker_namespace_metadata
from fnplane_agent.runtimes.kubernetes.charts.templates import find_pod_templates
from fnplane_agent.runtimes.kubernetes.prerequisites import Prerequisites
from fnplane_agent.runtimes.kubernetes.specs import manifests, network
from fnplane_agent.runtimes.kubernetes.specs.plan import InstancePlan
from fnplane_agent.runtimes.registries import check_registry
from fnplane_contracts.agents import AssertionPurpose, Assignment
from fnplane_contracts.errors import Invalid, NotFound
from fnplane_contracts.launches import FunctionLaunch
from fnplane_core.clients.credentials import Credential
from fnplane_core.clients.reval import RevalClient
from fnplane_kube.client import KubernetesClient, Manifest
from fnplane_kube.names import WORKLOAD_NAMESPACE
from fnplane_kube.objects import Namespace, Secret


def check_installable(plan: InstancePlan) -> None:
    """Raise `StartFailed` if this cluster cannot install the instance's Helm chart.

    That happens in two cases. In the first, the chart needs permissions that the cluster's `helmValidationPolicy` does
    not grant. In the second, the cluster offers the instance's GPUs only through DRA (Dynamic Resource Allocation).
    Charts cannot use those GPUs, because they request GPUs through the device plugin.
    """
    assert plan.launch.chart
    if disallowed := plan.launch.chart.policy.excess_over(plan.settings.pods.helm_validation_policy.policy):
        raise StartFailed(f"The cluster's helmValidationPolicy does not allow {', '.join(disallowed)}.")
    if plan.uses_dra:
        raise StartFailed(f"A chart asks the device plugin for GPUs, and {plan.assignment.gpu} is offered only by DRA.")


@dataclass(frozen=True)
class ChartInstaller:
    """Prepares the namespace of a chart instance, renders the chart, and creates its objects."""

    kubernetes: KubernetesClient
    secrets: SecretSource
    reval: Callable[[Credential], RevalClient]
    prerequisites: Prerequisites
    gpu_resource_names: Callable[[], set[str]]

    async def prepare_namespace(self, plan: InstancePlan, namespace: Namespace) -> bool:
        """Apply the role bindings, quota, service account and network policies of a chart's namespace.

        Return whether the namespace is ready for pods. It is ready once Kubernetes has computed the quota's usage,
        because Kubernetes rejects every pod before that.
        """
        for role in support_objects.AGENT_ROLES:
            await self.kubernetes.apply(support_objects.agent_role_binding(namespace, role))
        quota = await self.kubernetes.apply(support_objects.resource_quota(plan, namespace, self.gpu_resource_names()))
        await self.kubernetes.apply(support_objects.service_account(namespace))
        await self.apply_network_policies(plan.assignment, namespace)
        return bool(quota.get("status", {}).get("used"))

    async def apply_network_policies(self, assignment: Assignment, namespace: Namespace) -> None:
        """Apply the network policies for a chart's pods, and for the worker pod that relays calls to them.

        Some charts' pods get extra containers from fnplane, which download models or upload a task's results. For such
        a chart, this also applies the ConfigMap of CA certificates with which those containers verify the control
        plane.
        """
        launch = assignment.launch
        specs = network.chart_policies(
            self.prerequisites.policies, assignment.instance_id, has_sidecars=needs_worker_containers(launch)
        )
        await network.apply_policies(self.kubernetes, namespace.metadata.name, specs)
        if needs_worker_containers(launch):
            await self.kubernetes.apply(support_objects.ca_config_map(namespace, self.prerequisites.authorities))
        if isinstance(launch, FunctionLaunch):
            await self.kubernetes.apply(support_objects.worker_network_policy(namespace))

    async def install(self, plan: InstancePlan, namespace: Namespace) -> None:
        """Install a chart in its namespace: apply the instance's secrets, then create the chart's objects.

        The chart is rendered only once, and repeated calls use the stored result. Raises `StartFailed` if the chart is
        refused.
        """
        await self.apply_secrets(plan.assignment, namespace)
        pull_secrets = await self._apply_pull_secrets(plan, namespace)
        if (chart_release := await self.load_release(namespace)) is None:
            chart_release = await self._render(plan, namespace, pull_secrets)
            await self.kubernetes.apply(
                chart_release.to_secret(worker_namespace_metadata(namespace, release.SECRET_SUFFIX))
            )
        for manifest in chart_release.objects:
            try:
                # Skip a pod that exists. Creating it again would fail on the quota before the name conflict is seen.
                if not (manifest["kind"] == "Pod" and await self.kubernetes.get_any(manifest)):
                    await self.kubernetes.create_any(manifest)
            except (Invalid, NotFound) as error:
                raise StartFailed(f"The chart's {display_name(manifest)} is refused. {error}") from error

    async def load_release(self, namespace: Namespace) -> ChartRelease | None:
        """Return the chart's rendered objects as `install` stored them, or None if they are not stored."""
        stored = await self.kubernetes.get(
            Secret, worker_namespace_metadata(namespace, release.SECRET_SUFFIX)["name"], WORKLOAD_NAMESPACE
        )
        return ChartRelease.from_secret(stored) if stored else None

    async def apply_secrets(self, assignment: Assignment, namespace: Namespace) -> None:
        """Fetch the instance's secrets, and store them in the Secret that the chart's pods mount."""
        files = {name: json.dumps(value).encode() for name, value in (await self.secrets.fetch(assignment)).items()}
        await self.kubernetes.apply(
            manifests.secret(namespaced_metadata(namespace, support_objects.SECRETS_NAME), files)
        )

    async def _apply_pull_secrets(self, plan: InstancePlan, namespace: Namespace) -> list[str]:
        """Create the image pull secrets in the chart's namespace, and return their names."""
        names: list[str] = []

        def next_metadata() -> Manifest:
            names.append(f"fnplane-pull-{len(names)}")
            return namespaced_metadata(namespace, names[-1])

        for registry, path in plan.launch.chart_pull_paths.items():
            for credentials in await self.secrets.registry_credentials(plan.assignment, path):
                await self.kubernetes.apply(manifests.pull_secret(next_metadata(), [registry], credentials))
        for name in plan.settings.worker_pull_secrets if needs_worker_containers(plan.launch) else ():
            if worker_secret := await self.kubernetes.get(Secret, name, WORKLOAD_NAMESPACE):
                await self.kubernetes.apply(
                    manifests.secret(next_metadata(), {}) | {"type": worker_secret.type, "data": worker_secret.data}
                )
        return names

    async def _render(self, plan: InstancePlan, namespace: Namespace, pull_secrets: list[str]) -> ChartRelease:
        """Render the chart, and return its objects as they will be created for this instance.

        `reval`, the control plane's Helm service, does the rendering. The agent then rewrites the objects to enforce
        the cluster's settings. It also rejects any image whose registry is at an address that users may not reach, such
        as a private one.
        """
        assignment, launch = plan.assignment, plan.launch
        assert launch.chart
        objects = await self.reval(self.secrets.credential(assignment, AssertionPurpose.RENDER)).render(
            launch.chart,
            port=plan.chart_port,
            credentials=await self.secrets.encoded_credentials(assignment, launch.chart_secrets_path),
            namespace=namespace.metadata.name,
            values=plan.chart_values,
            k8s_version=self.prerequisites.version or "",
            api_versions=await self.kubernetes.api_versions(),
        )
        chart_release = ChartRelease.from_objects(rewrite_objects(plan, objects, pull_secrets))
        images = {
            str(container.get("image", ""))
            for pod in find_pod_templates(chart_release.objects)
            for container in pod.containers
        }
        for image in images - {plan.settings.worker_image}:
            await check_registry(image, plan.settings.egress_guard)
        return chart_release
