"""The lifecycle of an instance that is one pod. The agent creates, watches and deletes the pod."""

from datetime import timedelta
from functools import partial

from fnplane_agent.instances.base import StartFailed
from fnplane_agent.instances.identity import ClusterLocation
from fnplane_agent.instances.secrets import secret_variables, values_to_mask
from fnplane_agent.runtimes.kubernetes.pods import image_pins, pod_status
from fnplane_agent.runtimes.kubernetes.pods.base import FAILED_GRACE_SECONDS, KubernetesContext, KubernetesInstance
from fnplane_agent.runtimes.kubernetes.pods.bundles import InstallProgress, create_pod
from fnplane_agent.runtimes.kubernetes.pods.container_log import ContainerLog
from fnplane_agent.runtimes.kubernetes.pods.telemetry import PodTelemetry
from fnplane_agent.runtimes.kubernetes.sidecars.contract import SidecarConfig
from fnplane_agent.runtimes.kubernetes.specs import manifests
from fnplane_agent.runtimes.kubernetes.specs.bundle_volumes import INSTALL_INIT_CONTAINER
from fnplane_agent.runtimes.kubernetes.specs.manifests import SCHEDULING_GATE
from fnplane_agent.runtimes.kubernetes.specs.plan import FUNCTION_CONTAINER, grace_seconds
from fnplane_agent.runtimes.registries import check_registry
from fnplane_contracts.agents import Assignment, RuntimeEvent
from fnplane_contracts.errors import DomainError, Unavailable
from fnplane_contracts.images import FoundImage, ImagePin
from fnplane_contracts.workloads import Failure, InstanceState
from fnplane_core.clock import utc_now
from fnplane_core.loops import background
from fnplane_kube.names import WORKLOAD_NAMESPACE
from fnplane_kube.objects import Namespace, Pod


class PodInstance(KubernetesInstance):
    """A function instance that runs as one pod, whose sidecar takes the calls and checks the function's health."""

    _CONTAINER = FUNCTION_CONTAINER
    _telemetry: PodTelemetry

    def __init__(
        self, assignment: Assignment, location: ClusterLocation, cluster: KubernetesContext, *, adopted: bool
    ) -> None:
        super().__init__(assignment, location, cluster, adopted=adopted)
        self._log = ContainerLog(cluster.kubernetes, cluster.pods, self._secrets, self._id, self._CONTAINER)
        self._telemetry = PodTelemetry(assignment, self._new_exporter(), self._log)
        install_log = ContainerLog(cluster.kubernetes, cluster.pods, self._secrets, self._id, INSTALL_INIT_CONTAINER)
        self._install = InstallProgress(install_log, self._secrets.masker, self.record_event, adopted=adopted)
        self._pin: ImagePin | None = None
        """The deployment's image pin when the pod was created."""
        self._has_wrong_image = False

    async def _run(self) -> None:
        async with background(self._install.run()):
            await super()._run()

    async def _force_stop(self) -> None:
        await self._retry(partial(self._delete_own_pod, FAILED_GRACE_SECONDS))

    async def _reconcile(self) -> None:
        # The informer may lag behind a new pod, so only the API server can confirm that there is none.
        pod = self._cluster.pods.items.get(self._id) or await self._kubernetes.get(Pod, self._id, WORKLOAD_NAMESPACE)
        self._exists |= pod is not None
        await self._secrets.update(pod)
        self._telemetry.check_started()
        self._install.check_started()
        self._ship_logs({"": self._log})
        is_wanted = not (self._stop_requested.is_set() or self._failure)
        if pod is None and (self._exists or not is_wanted):
            await self._end(self._failure)
        elif pod and pod.metadata.deletion_timestamp:
            await self._await_deletion(pod)
        elif not is_wanted:
            await self._stop_pod(pod)
        elif pod is None or SCHEDULING_GATE in pod.spec.scheduling_gates:
            await self._create_pod(pod)
        else:
            await self._monitor(pod)

    async def _create_pod(self, pod: Pod | None) -> None:
        """Create the instance's pod if it does not exist yet, and then let it be scheduled.

        A pod may need Secrets or a ResourceClaim. Those objects name the pod as their Kubernetes owner, so the pod
        must be created first. It is created with a scheduling gate, which keeps it from being scheduled. This method
        then creates the other objects, and removes the gate.
        """
        try:
            plan = self._cluster.plan(self.assignment, self._location)
            credentials = await self._cluster.secrets.registry_credentials(self.assignment)
            if pod is None:
                await check_registry(self.assignment.launch.image, self._cluster.egress_guard)
                await self._cluster.model_cache.prepare(self.assignment.launch)
                namespace = await self._kubernetes.get(Namespace, WORKLOAD_NAMESPACE)
                if namespace is None:
                    raise StartFailed(f"The cluster has no namespace {WORKLOAD_NAMESPACE}.")
                # Only the pod gets this plan. Its image may be a bare id, which names no registry for pull secrets.
                pinned = self._cluster.plan(await self._with_pinned_image(), self._location)
                build = partial(manifests.instance_pod, namespace=namespace, credentials=credentials)
                pod = await create_pod(self._kubernetes, pinned, build, self.record_event)
            self._exists = True
            if SCHEDULING_GATE in pod.spec.scheduling_gates and self._may_start():
                for manifest in manifests.owned_objects(plan, pod, credentials, await self._secret_variables()):
                    await self._kubernetes.apply(manifest)
                other_gates = [gate for gate in pod.spec.scheduling_gates if gate != SCHEDULING_GATE]
                await self._kubernetes.patch(pod, {"spec": {"schedulingGates": other_gates}})
        except Unavailable:
            raise
        except StartFailed as error:
            self._fail(Failure(cause=str(error)))
        except DomainError as error:
            self._fail(Failure(cause=f"The pod cannot be created. {error}"))

    async def _secret_variables(self) -> dict[str, str]:
        if not self.assignment.launch.secret_environment:
            return {}
        files = await self._cluster.secrets.fetch(self.assignment)
        self._secrets.masker.update(values_to_mask(files))
        return secret_variables(self.assignment.launch, files)

    async def _with_pinned_image(self) -> Assignment:
        """Return the assignment with the image name that gets the deployment's pinned image, if it has one."""
        assignment, source = self.assignment, self._cluster.secrets
        if not assignment.launch.needs_image_pin:
            return assignment
        self._pin = await source.icms.image_pin(source.cluster_id, self._id)
        image = image_pins.image_to_run(assignment.launch.image, self._pin)
        return assignment.changed(launch=assignment.launch.changed(image=image))

    async def _check_image(self, pod: Pod) -> bool:
        """Return whether the pod is known to run its deployment's image. If it runs another, stop the instance."""
        config, source = SidecarConfig.from_annotation(pod), self._cluster.secrets
        if not (config and config.awaits_image_check):
            return True
        container = next((it for it in pod.status.container_statuses if it.name == self._CONTAINER), None)
        if container is None or "running" not in container.state:
            return False
        found = image_pins.found_image(self.assignment.launch.image, container.image_id)
        pin = await source.icms.report_image(source.cluster_id, self._id, found) if found else None
        if found and pin and pin.digest != found.digest:
            self._stop_for_image(f"It got the image {found.digest}, but its deployment runs {pin.digest}")
            return False
        return True

    async def _replace_missing_pin(self, failure: pod_status.PodFailure) -> bool:
        """Report it if the pod failed for lack of the pinned image. Return whether the deployment now has another."""
        old, source = self._pin, self._cluster.secrets
        if not (old and failure.kind == "pull" and image_pins.is_missing(old, failure.cause)):
            return False
        missing = FoundImage(digest=old.digest, source=old.source, is_missing=True)
        pin = await source.icms.report_image(source.cluster_id, self._id, missing)
        if pin is None or pin.digest == old.digest:
            return False
        self._stop_for_image(f"The image {old.digest} cannot be pulled, and its deployment now runs {pin.digest}")
        return True

    def _stop_for_image(self, cause: str) -> None:
        """Stop the instance. This is not a failure, because its replacement is created with the pinned image."""
        message = f"{cause}, so it is replaced."
        self.record_event(RuntimeEvent(key="image", time=utc_now(), reason="ImageMismatch", message=message))
        self._has_wrong_image = True
        self.stop()

    def _may_start(self) -> bool:
        """Return whether the agent may now let Kubernetes schedule the pod, by removing its scheduling gate.

        This is always true for a function. The subclass for tasks overrides it.
        """
        return True

    @property
    def _scheduling_timeout(self) -> timedelta:
        return self._cluster.scheduling_timeout

    async def _monitor(self, pod: Pod) -> None:
        """Update the instance's state from its pod's status.

        Unless the pod has failed, also update the pod annotation that holds the worker sidecar's configuration.
        """
        if pod_failure := pod_status.find_failure(pod, self._blocker, utc_now(), self._scheduling_timeout):
            if not await self._replace_missing_pin(pod_failure):
                await self._fail_with_log(pod_failure, await self._last_log_lines())
        else:
            self._set_readiness(pod.status.is_ready)
            config = SidecarConfig.for_instance(self.assignment, self._location)
            await self._update_sidecar_config(pod, config.changed(awaits_image_check=not await self._check_image(pod)))

    async def _stop_pod(self, pod: Pod | None) -> None:
        # A pod with the wrong image has no calls to finish, and a sidecar that is still starting can miss SIGTERM.
        is_urgent = self._failure or self._has_wrong_image
        await self._delete_own_pod(FAILED_GRACE_SECONDS if is_urgent else grace_seconds(self.assignment))

    async def _await_deletion(self, pod: Pod) -> None:
        """Report the instance as TERMINATING while its pod is being deleted, unless the instance has failed.

        If the pod's grace period has passed and its node is down, force the deletion.
        """
        # After a TERMINATING report, the control plane would treat a failure as a requested stop.
        if self._failure is None:
            self._ensure_state(InstanceState.TERMINATING)
        await self._force_delete_if_stranded(pod)

    async def _last_log_lines(self) -> str:
        container = INSTALL_INIT_CONTAINER if self._install.has_failed else self._CONTAINER
        return await self._tail_log(WORKLOAD_NAMESPACE, self._id, container)

    async def _delete_own_pod(self, grace: int | None) -> None:
        await self._kubernetes.delete(Pod, self._id, WORKLOAD_NAMESPACE, grace=grace)
