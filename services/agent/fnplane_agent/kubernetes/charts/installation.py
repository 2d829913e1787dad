"""Installs a chart in its namespace. Every step is idempotent, so a new agent can simply repeat them all."""

import json
from collections.abc import Callable
from dataclasses import dataclass

from fnplane_agent.instance import StartFailed
from fnplane_agent.kubernetes import manifests, network
from fnplane_agent.kubernetes.charts import release, surroundings
from fnplane_agent.kubernetes.charts.release import Release
from fnplane_agent.kubernetes.charts.rewrite import has_workers, rewritten
from fnplane_agent.kubernetes.charts.status import name_of
from fnplane_agent.kubernetes.charts.surroundings import inside, outside
from fnplane_agent.kubernetes.charts.templates import templates
from fnplane_agent.kubernetes.plan import Plan
from fnplane_agent.kubernetes.upkeep import Upkeep
from fnplane_agent.registries import check_registry
from fnplane_agent.secrets import SecretSource
from fnplane_core.charts import task_values
from fnplane_core.clients.agent_link import Assignment, Purpose
from fnplane_core.clients.credentials import Credential
from fnplane_core.clients.reval import RevalClient
from fnplane_core.errors import Invalid, NotFound
from fnplane_core.kubernetes.client import Kubernetes, Manifest
from fnplane_core.kubernetes.names import WORKLOAD_NAMESPACE
from fnplane_core.kubernetes.objects import Namespace, Secret


def require_possible(plan: Plan) -> None:
    """Raise `StartFailed` if the cluster's validation policy or its way of offering GPUs rules out the chart."""
    assert plan.launch.chart
    if beyond := plan.launch.chart.policy.beyond(plan.settings.pods.helm_validation_policy.policy):
        raise StartFailed(f"The cluster's helmValidationPolicy does not allow {', '.join(beyond)}.")
    if plan.is_claimed:
        raise StartFailed(f"A chart asks the device plugin for GPUs, and {plan.assignment.gpu} is offered only by DRA.")


@dataclass(frozen=True)
class Installer:
    """Prepares the namespace of a chart instance, renders the chart, and creates its objects."""

    kubernetes: Kubernetes
    secrets: SecretSource
    reval: Callable[[Credential], RevalClient]
    upkeep: Upkeep
    devices: Callable[[], set[str]]

    async def prepare(self, plan: Plan, home: Namespace) -> bool:
        """Apply the namespace's role bindings, quota, service account and network policies.

        Return False until Kubernetes has computed the quota's usage, because it admits no pod before that.
        """
        for role in surroundings.ROLES:
            await self.kubernetes.apply(surroundings.agents_rights(home, role))
        quota = await self.kubernetes.apply(surroundings.quota(plan, home, self.devices()))
        await self.kubernetes.apply(surroundings.service_account(home))
        await self.fence(plan.assignment, home)
        return bool(quota.get("status", {}).get("used"))

    async def fence(self, assignment: Assignment, home: Namespace) -> None:
        """Apply the network policies of a chart and its worker, and the CA bundle that its sidecars need."""
        launch = assignment.launch
        specs = network.of_chart(self.upkeep.policies, assignment.instance_id, has_sidecars=has_workers(launch))
        await network.enforce(self.kubernetes, home.metadata.name, specs)
        if has_workers(launch):
            await self.kubernetes.apply(surroundings.trust(home, self.upkeep.authorities))
        if not launch.task:
            await self.kubernetes.apply(surroundings.workers_way_in(home))

    async def install(self, plan: Plan, home: Namespace) -> None:
        """Apply the chart's secrets, render it unless that was done before, and create its objects.

        Raises `StartFailed`.
        """
        await self.place_secrets(plan.assignment, home)
        pull_secrets = await self._place_pull_secrets(plan, home)
        if (rendered := await self.stored(home)) is None:
            rendered = await self._render(plan, home, pull_secrets)
            await self.kubernetes.apply(rendered.stored(outside(home, release.SUFFIX)))
        for each in rendered.objects:
            try:
                # Skip a pod that exists. Creating it again would fail on the quota before the name conflict is seen.
                if not (each["kind"] == "Pod" and await self.kubernetes.get_any(each)):
                    await self.kubernetes.create_any(each)
            except (Invalid, NotFound) as error:
                raise StartFailed(f"The chart's {name_of(each)} is refused. {error}") from error

    async def stored(self, home: Namespace) -> Release | None:
        """Return the chart's stored release, or None if it has not been stored."""
        found = await self.kubernetes.get(Secret, outside(home, release.SUFFIX)["name"], WORKLOAD_NAMESPACE)
        return Release.read(found) if found else None

    async def place_secrets(self, assignment: Assignment, home: Namespace) -> None:
        files = {name: json.dumps(it).encode() for name, it in (await self.secrets.fetch(assignment)).items()}
        await self.kubernetes.apply(manifests.secret(inside(home, surroundings.SECRETS), files))

    async def _place_pull_secrets(self, plan: Plan, home: Namespace) -> list[str]:
        """Create the image pull secrets in the chart's namespace, and return their names."""
        names: list[str] = []

        def next_name() -> Manifest:
            names.append(f"fnplane-pull-{len(names)}")
            return inside(home, names[-1])

        for registry, path in plan.launch.chart_pull_paths.items():
            for login in await self.secrets.registry_logins(plan.assignment, path):
                await self.kubernetes.apply(manifests.pull_secret(next_name(), [registry], login))
        for name in plan.settings.worker_pull_secrets if has_workers(plan.launch) else ():
            if own := await self.kubernetes.get(Secret, name, WORKLOAD_NAMESPACE):
                await self.kubernetes.apply(manifests.secret(next_name(), {}) | {"type": own.type, "data": own.data})
        return names

    async def _render(self, plan: Plan, home: Namespace, pull_secrets: list[str]) -> Release:
        """Have the `reval` service render the chart, rewrite its objects, and check the images' registries."""
        assignment, launch = plan.assignment, plan.launch
        assert launch.chart
        objects = await self.reval(self.secrets.credential(assignment, Purpose.RENDER)).render(
            launch.chart,
            port=launch.port,
            logins=await self.secrets.encoded_logins(assignment, launch.chart_secrets_path),
            namespace=home.metadata.name,
            values=task_values(launch.account, launch.version_id, launch.function_name) if launch.task else None,
            k8s_version=self.upkeep.version or "",
            api_versions=await self.kubernetes.api_versions(),
        )
        ours = Release.of(rewritten(plan, objects, pull_secrets))
        images = {str(it.get("image", "")) for pod in templates(ours.objects) for it in pod.containers}
        for image in images - {plan.settings.worker_image}:
            await check_registry(image, plan.settings.outbound)
        return ours
