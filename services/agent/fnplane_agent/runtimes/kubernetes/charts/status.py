"""Derives the readiness, completion or failure of a chart instance from the status of its objects."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta

from pydantic import ValidationError

from fnplane_agent.runtimes.kubernetes.charts.rewrite import TASK_SIDECAR
from fnplane_agent.runtimes.kubernetes.pods import pod_status
from fnplane_agent.runtimes.kubernetes.pods.container_log import container_statuses
from fnplane_agent.runtimes.kubernetes.pods.pod_status import PodFailure, StartBlocker
from fnplane_agent.runtimes.kubernetes.sidecars.contract import FAILURE_EXIT_CODE
from fnplane_agent.runtimes.kubernetes.specs.model_volumes import MODELS_INIT_CONTAINER
from fnplane_kube.client import Manifest
from fnplane_kube.objects import ContainerStatus, Event, Pod, StatusWithConditions

INJECTED_CONTAINERS = (TASK_SIDECAR, MODELS_INIT_CONTAINER)
"""The names of the containers that the agent adds to a chart's pods."""
KINDS_WITHOUT_STATUS = (
    "ConfigMap",
    "Secret",
    "Service",
    "ServiceAccount",
    "PersistentVolumeClaim",
    "CronJob",
    "ComputeDomain",
)
"""The kinds of Kubernetes object that are ignored when deciding whether a chart is ready or has failed.

PersistentVolumeClaims can be ignored because a problem with a claim shows in the status of the pods that use it.
"""

_REPLICATED_KINDS = ("Deployment", "ReplicaSet", "StatefulSet")
_MAX_RESTARTS = 3
_VOLUME_TIMEOUT = timedelta(minutes=5)
_FAILED_CREATE_TIMEOUT = timedelta(seconds=10)


@dataclass(frozen=True)
class ChartFailure:
    """The failure of a chart instance, and the pod and container that caused it, if those are known."""

    failure: PodFailure
    pod: str = ""
    container: str = ""
    """The container whose log may explain the failure."""


def display_name(manifest: Manifest) -> str:
    return f"{manifest['kind']} {manifest['metadata']['name']}"


def is_ready(manifest: Manifest) -> bool:
    """Return whether one of a chart's Kubernetes objects is ready.

    A Job or a Pod that has succeeded counts as ready. So does a Job that has a ready pod, because a function may
    include a Job that never ends. A custom resource counts as ready unless its `Ready` or `Available` condition is
    False.
    """
    status = manifest.get("status") or {}
    if manifest["kind"] in _REPLICATED_KINDS:
        return bool(status.get("readyReplicas", 0) >= manifest["spec"]["replicas"])
    if manifest["kind"] == "Job":
        return has_succeeded(manifest) or bool(status.get("ready"))
    if manifest["kind"] == "Pod":
        return has_succeeded(manifest) or _conditions(manifest).is_ready
    return all(_conditions(manifest).condition(type).status != "False" for type in ("Ready", "Available"))


def has_succeeded(manifest: Manifest) -> bool:
    if manifest["kind"] == "Pod":
        return (manifest.get("status") or {}).get("phase") == "Succeeded"
    return any(_conditions(manifest).condition(type).status == "True" for type in ("Complete", "Succeeded"))


def is_finished(objects: Sequence[Manifest]) -> bool:
    """Return whether a task's Helm chart has finished successfully.

    Every Job in `objects` must have succeeded, and so must every Pod whose `restartPolicy` is not `Always`. Other
    objects, such as Deployments, are then ignored. If the chart has no such Job or Pod, it has finished once any other
    object, such as a custom resource, reports success.
    """
    finite = [
        manifest
        for manifest in objects
        if manifest["kind"] == "Job"
        or (manifest["kind"] == "Pod" and manifest["spec"]["restartPolicy"] != "Always")
        or has_succeeded(manifest)
    ]
    return bool(finite) and all(map(has_succeeded, finite))


def find_object_failure(objects: Iterable[Manifest], pods: Sequence[Pod]) -> ChartFailure | None:
    """Describe the failure of the first of a chart's objects that has a `Failed` condition, or return None."""
    for manifest in objects:
        if (condition := _conditions(manifest).condition("Failed")).status == "True":
            cause = f"{display_name(manifest)} has failed: {condition.message or condition.reason}."
            owned_pods = [
                pod
                for pod in pods
                if any(owner["uid"] == manifest["metadata"]["uid"] for owner in pod.metadata.owner_references)
            ]
            latest = sorted(owned_pods, key=lambda pod: pod.metadata.creation_timestamp, reverse=True)
            if crash := next(filter(None, map(_exit_failure, latest)), None):
                return ChartFailure(PodFailure(f"{cause} {crash.failure.cause}", "crash"), crash.pod, crash.container)
            return ChartFailure(PodFailure(cause))
    return None


def find_creation_failure(events: Iterable[Event], unready: Sequence[Manifest], now: datetime) -> ChartFailure | None:
    """Return a failure if a controller, such as a Deployment, keeps failing to create its pods, or else None.

    This happens when the namespace's quota refuses the pods, for example. There is then no pod to inspect. The only
    evidence is the `FailedCreate` events, which the controller repeats for as long as the problem lasts.
    """
    refusals = sorted((event for event in events if event.reason == "FailedCreate"), key=lambda event: event.time)
    for manifest in unready:
        own_events = [
            event for event in refusals if event.involved_object.name.startswith(manifest["metadata"]["name"])
        ]
        if own_events and now - own_events[-1].time < _FAILED_CREATE_TIMEOUT <= own_events[-1].time - min(
            event.metadata.creation_timestamp for event in own_events
        ):
            return ChartFailure(
                PodFailure(f"{display_name(manifest)} cannot create its pods. {own_events[-1].message}")
            )
    return None


def find_pod_failure(
    pods: Iterable[Pod], blockers: Mapping[str, StartBlocker | None], now: datetime, scheduling_timeout: timedelta
) -> ChartFailure | None:
    """Return the failure of the first of a chart's pods that has failed, keeps crashing or cannot start.

    Return None if there is no such pod. A pod in the phase `Failed` is ignored if it has a controller, such as a Job.
    The controller may replace the pod, and reports a failure of its own if it gives up.
    """
    for pod in pods:
        name = pod.metadata.name
        if pod.metadata.deletion_timestamp or (pod.status.phase == "Failed" and pod.metadata.owner_references):
            continue
        if pod.status.phase == "Failed":
            return _exit_failure(pod) or ChartFailure(
                PodFailure(f"Kubernetes ended Pod {name} ({pod.status.reason}): {pod.status.message}")
            )
        for container in container_statuses(pod):
            if container.restart_count >= _MAX_RESTARTS and _is_backing_off(container):
                return _container_failure(pod, container, f"keeps ending, last {_describe_exit(container)}")
        waits_for_volume = "PersistentVolumeClaim" in pod.status.condition("PodScheduled").message
        waiting = [
            container_status for container_status in container_statuses(pod) if "waiting" in container_status.state
        ]
        unstarted = pod.changed(status=pod.status.changed(init_container_statuses=[], container_statuses=waiting))
        timeout = max(scheduling_timeout, _VOLUME_TIMEOUT) if waits_for_volume else scheduling_timeout
        if failure := pod_status.find_failure(unstarted, blockers.get(name), now, timeout):
            return ChartFailure(PodFailure(f"Pod {name}: {failure.cause}", failure.kind))
    return None


def has_lost_results(pods: Iterable[Pod]) -> bool:
    """Return whether some of a task's results may not have reached the control plane.

    Each of the task's pods has a sidecar that sends the results. Kubernetes marks a pod as succeeded even if that
    sidecar failed. This returns True if the sidecar of any succeeded pod exited with an error.
    """
    sidecars = (
        container
        for pod in pods
        if pod.status.phase == "Succeeded"
        for container in container_statuses(pod)
        if container.name == TASK_SIDECAR
    )
    return any(state.exit_code for sidecar in sidecars for state in sidecar.state.values())


def _exit_failure(pod: Pod) -> ChartFailure | None:
    for container in container_statuses(pod):
        if container.name != TASK_SIDECAR and (ended := container.state.get("terminated")) and ended.exit_code:
            return _container_failure(pod, container, f"ended {_describe_exit(container)}")
    return None


def _container_failure(pod: Pod, container: ContainerStatus, description: str) -> ChartFailure:
    name, ended = pod.metadata.name, (container.last_state | container.state).get("terminated")
    if container.name in INJECTED_CONTAINERS and ended and ended.exit_code == FAILURE_EXIT_CODE:
        return ChartFailure(PodFailure(f"Pod {name}: {ended.message}"))
    return ChartFailure(
        PodFailure(f"The container {container.name} of Pod {name} {description}.", "crash"), name, container.name
    )


def _describe_exit(container: ContainerStatus) -> str:
    ended = (container.last_state | container.state).get("terminated")
    if ended is None:
        return "for no known reason"
    return "for lack of memory" if ended.reason == "OOMKilled" else f"with code {ended.exit_code}"


def _is_backing_off(container: ContainerStatus) -> bool:
    return any(state.reason == "CrashLoopBackOff" for state in container.state.values())


def _conditions(manifest: Manifest) -> StatusWithConditions:
    with suppress(ValidationError):  # A custom resource's status can have any structure.
        return StatusWithConditions.model_validate(manifest.get("status") or {})
    return StatusWithConditions()
