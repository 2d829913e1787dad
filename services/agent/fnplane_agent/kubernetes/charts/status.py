"""Derives the readiness, completion or failure of a chart instance from the status of its objects."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta

from pydantic import ValidationError

from fnplane_agent.kubernetes import verdict
from fnplane_agent.kubernetes.brief import GAVE_UP
from fnplane_agent.kubernetes.charts.rewrite import WORKER
from fnplane_agent.kubernetes.log import containers_of
from fnplane_agent.kubernetes.model_pods import MODELS_INIT
from fnplane_agent.kubernetes.verdict import Failed, Snag
from fnplane_core.kubernetes.client import Manifest
from fnplane_core.kubernetes.objects import Conditioned, ContainerStatus, Event, Pod

OURS = (WORKER, MODELS_INIT)
"""The names of the containers that the agent adds to a chart's pods."""
WITHOUT_STATUS = (
    "ConfigMap",
    "Secret",
    "Service",
    "ServiceAccount",
    "PersistentVolumeClaim",
    "CronJob",
    "ComputeDomain",
)
"""The kinds whose status is not checked. A problem with a volume claim shows in the pods that wait for it."""

_REPLICATED = ("Deployment", "ReplicaSet", "StatefulSet")
_MOST_RESTARTS = 3
_VOLUME_PATIENCE = timedelta(minutes=5)
_REFUSAL_PATIENCE = timedelta(seconds=10)


@dataclass(frozen=True)
class Blame:
    """The failure of a chart instance, and the pod and container that caused it, if those are known."""

    failed: Failed
    pod: str = ""
    container: str = ""
    """The container whose log may explain the failure."""


def name_of(each: Manifest) -> str:
    return f"{each['kind']} {each['metadata']['name']}"


def is_ready(each: Manifest) -> bool:
    """Return whether a chart's object is ready.

    A running Job counts, as a function may include a Job that never ends. So does a custom resource with no conditions.
    """
    status = each.get("status") or {}
    if each["kind"] in _REPLICATED:
        return bool(status.get("readyReplicas", 0) >= each["spec"]["replicas"])
    if each["kind"] == "Job":
        return has_succeeded(each) or bool(status.get("ready"))
    if each["kind"] == "Pod":
        return has_succeeded(each) or _conditions(each).is_ready
    return all(_conditions(each).condition(type).status != "False" for type in ("Ready", "Available"))


def has_succeeded(each: Manifest) -> bool:
    if each["kind"] == "Pod":
        return (each.get("status") or {}).get("phase") == "Succeeded"
    return any(_conditions(each).condition(type).status == "True" for type in ("Complete", "Succeeded"))


def is_finished(objects: Sequence[Manifest]) -> bool:
    """Return whether a task has objects that run to completion, and all of them have succeeded.

    Other objects, such as Deployments, only support those and are ignored.
    """
    finite = [
        each
        for each in objects
        if each["kind"] == "Job"
        or (each["kind"] == "Pod" and each["spec"]["restartPolicy"] != "Always")
        or has_succeeded(each)
    ]
    return bool(finite) and all(map(has_succeeded, finite))


def of_objects(objects: Iterable[Manifest], pods: Sequence[Pod]) -> Blame | None:
    """Return the failure of the first object that has a `Failed` condition, or None."""
    for each in objects:
        if (condition := _conditions(each).condition("Failed")).status == "True":
            cause = f"{name_of(each)} has failed: {condition.message or condition.reason}."
            own = [
                it for it in pods if any(by["uid"] == each["metadata"]["uid"] for by in it.metadata.owner_references)
            ]
            latest = sorted(own, key=lambda pod: pod.metadata.creation_timestamp, reverse=True)
            if exit := next(filter(None, map(_exit, latest)), None):
                return Blame(Failed(f"{cause} {exit.failed.cause}", "crash"), exit.pod, exit.container)
            return Blame(Failed(cause))
    return None


def of_refusals(events: Iterable[Event], unready: Sequence[Manifest], now: datetime) -> Blame | None:
    """Return a failure if a controller keeps failing to create its pods, as when the quota refuses them.

    Such a pod leaves only `FailedCreate` events, which the controller repeats for as long as the problem lasts.
    """
    refusals = sorted((each for each in events if each.reason == "FailedCreate"), key=lambda each: each.time)
    for waiting in unready:
        own = [each for each in refusals if each.involved_object.name.startswith(waiting["metadata"]["name"])]
        if own and now - own[-1].time < _REFUSAL_PATIENCE <= own[-1].time - min(
            it.metadata.creation_timestamp for it in own
        ):
            return Blame(Failed(f"{name_of(waiting)} cannot create its pods. {own[-1].message}"))
    return None


def of_pods(pods: Iterable[Pod], snags: Mapping[str, Snag | None], now: datetime, patience: timedelta) -> Blame | None:
    """Return the failure of the first pod that has failed, keeps crashing or cannot start, or None.

    A failed pod that has a controller is skipped, because the controller decides whether that failure matters.
    """
    for pod in pods:
        name = pod.metadata.name
        if pod.metadata.deletion_timestamp or (pod.status.phase == "Failed" and pod.metadata.owner_references):
            continue
        if pod.status.phase == "Failed":
            return _exit(pod) or Blame(
                Failed(f"Kubernetes ended Pod {name} ({pod.status.reason}): {pod.status.message}")
            )
        for container in containers_of(pod):
            if container.restart_count >= _MOST_RESTARTS and _is_backing_off(container):
                return _blame(pod, container, f"keeps ending, last {_how(container)}")
        waits_for_volume = "PersistentVolumeClaim" in pod.status.condition("PodScheduled").message
        waiting = [each for each in containers_of(pod) if "waiting" in each.state]
        unstarted = pod.changed(status=pod.status.changed(init_container_statuses=[], container_statuses=waiting))
        timeout = max(patience, _VOLUME_PATIENCE) if waits_for_volume else patience
        if failed := verdict.failure(unstarted, snags.get(name), now, timeout):
            return Blame(Failed(f"Pod {name}: {failed.cause}", failed.kind))
    return None


def has_lost_results(pods: Iterable[Pod]) -> bool:
    """Return whether the sidecar of a succeeded pod exited with an error, and so may not have sent all results."""
    workers = (it for pod in pods if pod.status.phase == "Succeeded" for it in containers_of(pod) if it.name == WORKER)
    return any(state.exit_code for worker in workers for state in worker.state.values())


def _exit(pod: Pod) -> Blame | None:
    for container in containers_of(pod):
        if container.name != WORKER and (ended := container.state.get("terminated")) and ended.exit_code:
            return _blame(pod, container, f"ended {_how(container)}")
    return None


def _blame(pod: Pod, container: ContainerStatus, what: str) -> Blame:
    name, ended = pod.metadata.name, (container.last_state | container.state).get("terminated")
    if container.name in OURS and ended and ended.exit_code == GAVE_UP:
        return Blame(Failed(f"Pod {name}: {ended.message}"))
    return Blame(Failed(f"The container {container.name} of Pod {name} {what}.", "crash"), name, container.name)


def _how(container: ContainerStatus) -> str:
    ended = (container.last_state | container.state).get("terminated")
    if ended is None:
        return "for no known reason"
    return "for lack of memory" if ended.reason == "OOMKilled" else f"with code {ended.exit_code}"


def _is_backing_off(container: ContainerStatus) -> bool:
    return any(state.reason == "CrashLoopBackOff" for state in container.state.values())


def _conditions(each: Manifest) -> Conditioned:
    with suppress(ValidationError):  # A custom resource's status can have any structure.
        return Conditioned.model_validate(each.get("status") or {})
    return Conditioned()
