"""Makes `icms` run what each deployment asks for, and updates the version's status from the result.

`icms` gets one workload (a set of identical instances) for each of the deployment's GPU specifications.
"""

from contextlib import suppress
from datetime import timedelta
from uuid import UUID

from fnplane_api.accounts.store import AccountStore
from fnplane_api.deployments import model
from fnplane_api.deployments.gauges import StateGauges
from fnplane_api.deployments.workloads import workload_spec
from fnplane_api.versions.deployment import Deployment
from fnplane_api.versions.store import DeploymentIndex, FunctionVersion, VersionStore
from fnplane_contracts.errors import NotFound
from fnplane_contracts.fleet import WorkloadView, instance_ids
from fnplane_contracts.routing import FunctionStatus
from fnplane_core.bus import Bus
from fnplane_core.bus.notices import NAMES_CHANGED, ROUTES_CHANGED, ROUTES_REVOKED
from fnplane_core.clients.icms import IcmsClient
from fnplane_core.clock import Clock, age
from fnplane_core.identity.keys import digest_of
from fnplane_core.loops import Reconciler
from fnplane_relay.protocol.load import LoadAggregator

_SWEEP_SECONDS = 30
_RECHECK_SECONDS = 2.0
_DRAIN_POLL_SECONDS = 0.5
_IMMEDIATELY = 0.0
_UNCONFIRMED_GRACE = timedelta(minutes=5)


class DeploymentReconciler:
    """Tells `icms` which instances each deployment needs.

    It also derives each deployed version's status from the state of those instances.
    """

    def __init__(
        self,
        store: VersionStore,
        accounts: AccountStore,
        icms: IcmsClient,
        bus: Bus,
        load_aggregator: LoadAggregator,
        gauges: StateGauges,
        clock: Clock,
    ) -> None:
        self.loop = Reconciler("Reconciling deployments", self.reconcile, self._fingerprints, every=_SWEEP_SECONDS)
        self.gauges = gauges
        self._store = store
        self._accounts = accounts
        self._icms = icms
        self._bus = bus
        self._load_aggregator = load_aggregator
        self._clock = clock

    def version_changed(self, version: FunctionVersion) -> None:
        """Tell `invocation` to reload the function's name and routes, and schedule a reconcile of the deployment."""
        NAMES_CHANGED.send(self._bus, digest_of(version.account))
        ROUTES_CHANGED.send(self._bus, version.function_id)
        if version.deployment:
            self.loop.wake(version.deployment.id)

    def access_changed(self, version: FunctionVersion) -> None:
        """Do as `version_changed` does, after a change that may have ended a caller's access to the version."""
        ROUTES_REVOKED.send(self._bus, version.function_id)
        self.version_changed(version)

    async def reconcile(self, deployment_id: UUID) -> float | None:
        """Take the next step to bring a deployment, its instances in `icms` and its status into agreement.

        Return the seconds until this should run again, or None if it need not run until something changes.
        """
        # Read the index entry before the version. If the entry is confirmed, the version had the deployment before we
        # read it, so a missing deployment has been removed and is not merely unwritten.
        entry = await self._store.deployment_entry(deployment_id)
        if entry is None:
            self.gauges.forget(deployment_id)
            return None
        version = await self._store.versions.get(entry.account, entry.function_id, entry.version_id)
        if version is None or version.deployment is None or version.deployment.id != deployment_id:
            self.gauges.forget(deployment_id)
            if entry.confirmed or age(entry.created_at, self._clock()) > _UNCONFIRMED_GRACE:
                await self._remove_workloads(entry)
                await self._store.deployment_index.delete(entry)
            return None
        if not entry.confirmed:
            await self._store.deployment_index.replace(entry.changed(confirmed=True))
            return _IMMEDIATELY
        if await self._store.index_owner(version):
            ROUTES_CHANGED.send(self._bus, version.function_id)
        if version.status is FunctionStatus.ERROR:
            self.gauges.record(version, version.deployment, [])
            return await self._keep_in_error(entry, version, version.deployment)
        fleet = await self._put_workloads(version, version.deployment)
        if fleet is None:
            return _RECHECK_SECONDS
        if any(_is_incomplete(workload, version) for workload in fleet):  # A new generation replaces the workload.
            resent = version.deployment.changed(generation=version.deployment.generation + 1)
            await self._write(version.changed(deployment=resent))
            return _RECHECK_SECONDS
        self.gauges.record(version, version.deployment, fleet)
        pins = next((view.image_pins for view in fleet if view.image_pins), version.image_pins)
        if pins != version.image_pins:  # The version keeps them for a rollback, as `icms` forgets an ended deployment.
            return await self._write(version.changed(image_pins=pins))
        if version.deployment.draining:
            return await self._drain(version, version.deployment, fleet)
        if version.deployment.warm_until:
            return await self._keep_warm(version, version.deployment, fleet)
        return await self._update_status(version, version.deployment, fleet)

    async def _fingerprints(self) -> dict[UUID, object]:
        """Return a fingerprint of each deployment's state, by deployment id.

        A periodic check compares the fingerprints with the previous ones, and reconciles each deployment that has
        changed.

        Another `api` process may remove a deployment for which this process still exports Prometheus gauges. Such a
        deployment is listed with the fingerprint None. That counts as a change, so this process reconciles the
        deployment and drops its gauges.
        """
        deployments, icms_fingerprints = await self._store.deployment_fingerprints(), {}
        if deployments:
            with suppress(NotFound):  # An `icms` of the previous release does not have this route.
                icms_fingerprints = await self._icms.fingerprints()
        fingerprints = {
            id: (fingerprint, icms_fingerprints.get(version_id))
            for id, (version_id, fingerprint) in deployments.items()
        }
        return {**dict.fromkeys(self.gauges.deployment_ids), **fingerprints}

    async def _put_workloads(self, version: FunctionVersion, deployment: Deployment) -> list[WorkloadView] | None:
        """Make sure that `icms` has an up-to-date workload for each of the deployment's GPU specifications.

        A workload is the description from which the `icms` service runs one specification's instances. If all workloads
        were already up to date, return their status. Otherwise send the missing or outdated ones, and return None.
        `icms` then announces the change on the bus, which makes this reconciler check the deployment again.
        """
        fleet = {
            view.id: view for view in await self._icms.fleet(version.id) if view.spec.deployment_id == deployment.id
        }
        current = {id for id, workload in fleet.items() if workload.spec.generation >= deployment.generation}
        stale = [spec for spec in deployment.specs if spec.gpu_specification_id not in current]
        for spec in stale:
            workload = workload_spec(
                version, deployment, spec, (await self._accounts.record(version.account)).generation
            )
            await self._icms.put_workload(spec.gpu_specification_id, workload)
        return None if stale else list(fleet.values())

    async def _update_status(
        self, version: FunctionVersion, deployment: Deployment, fleet: list[WorkloadView]
    ) -> float | None:
        status = model.next_status(version.status, fleet)
        observed = deployment.changed(health=model.health_of(fleet), failure=model.failure_of(fleet))
        if status is not version.status:
            observed = observed.changed(updated_at=self._clock())
        if (updated := version.changed(status=status, deployment=observed)) != version:
            return await self._write(updated)
        return None if status is FunctionStatus.ACTIVE and not observed.health else _RECHECK_SECONDS

    async def _keep_warm(self, version: FunctionVersion, deployment: Deployment, fleet: list[WorkloadView]) -> float:
        assert deployment.warm_until
        if await self._store.has_traffic(version):
            return await self._write(version.changed(deployment=deployment.with_warm_until(None)))
        if self._clock() >= deployment.warm_until:
            draining = deployment.changed(draining=True, updated_at=self._clock())
            return await self._write(version.changed(status=FunctionStatus.INACTIVE, deployment=draining))
        delay = await self._update_status(version, deployment, fleet)
        return (deployment.warm_until - self._clock()).total_seconds() if delay is None else delay

    async def _drain(self, version: FunctionVersion, deployment: Deployment, fleet: list[WorkloadView]) -> float:
        # Wait before the first check, so that calls routed just before the undeploy can reach their queue.
        if age(deployment.updated_at, self._clock()).total_seconds() >= _DRAIN_POLL_SECONDS:
            load = await self._load_aggregator.fresh_load(version.id, instance_ids(fleet))
            if load and not load.queued and not load.running:
                return await self._write(version.changed(deployment=None))
        return _DRAIN_POLL_SECONDS

    async def _keep_in_error(
        self, entry: DeploymentIndex, version: FunctionVersion, deployment: Deployment
    ) -> float | None:
        if any(not workload.removed for workload in await self._icms.fleet(version.id)):
            await self._remove_workloads(entry)
        if age(deployment.updated_at, self._clock()) < model.ERROR_RETENTION:
            return None
        return await self._write(version.changed(status=FunctionStatus.INACTIVE, deployment=None))

    async def _remove_workloads(self, entry: DeploymentIndex) -> None:
        for workload_id in entry.workload_ids:
            await self._icms.remove_workload(entry.version_id, workload_id)

    async def _write(self, version: FunctionVersion) -> float:
        """Store the version's record, and return 0 as the seconds to wait before the deployment is checked again.

        The write is skipped if someone else changed the record first. That is harmless, because the next check reads
        the record again and repeats any change that is still needed.
        """
        if await self._store.versions.replace(version):
            ROUTES_CHANGED.send(self._bus, version.function_id)
        return _IMMEDIATELY


def _is_incomplete(workload: WorkloadView, version: FunctionVersion) -> bool:
    """Return whether a workload lacks its bundle or secret variables, because a replica of release 0.1 sent it."""
    launch, definition = workload.spec.launch, version.definition
    return bool(
        (definition.bundle and not launch.bundle) or (definition.secret_environment and not launch.secret_environment)
    )
