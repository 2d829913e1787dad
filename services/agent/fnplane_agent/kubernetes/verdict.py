"""Decides from a pod's status and events whether its instance has failed, and why."""

from dataclasses import dataclass
from datetime import datetime, timedelta

from fnplane_agent.kubernetes.brief import GAVE_UP
from fnplane_agent.kubernetes.manifests import SECRETS_INIT
from fnplane_agent.kubernetes.model_pods import MODELS_INIT
from fnplane_agent.kubernetes.worker import SIDECAR
from fnplane_agent.pulls import OUTAGE
from fnplane_core.kubernetes.objects import ContainerStatus, Event, Pod

_PULL_FAILURES = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull")
_CREATION_FAILURES = ("CreateContainerConfigError", "CreateContainerError", "RunContainerError", "StartError")
_SNAGS = ("FailedMount", "FailedAttachVolume", "FailedCreatePodSandBox", "FailedPrepareDynamicResources")
_PULL_PATIENCE = timedelta(seconds=60)
_SNAG_PATIENCE = timedelta(seconds=90)


@dataclass(frozen=True)
class Failed:
    """The reason that a pod has failed: a sentence for the user, and a category for metrics."""

    cause: str
    kind: str = "other"
    """The category: `pull` (image pull), `crash` (container exit), `room` (unschedulable) or `other`."""


@dataclass(frozen=True)
class Snag:
    """A problem that keeps a pod's containers from starting, such as a failed volume mount.

    The kubelet keeps retrying, and reports the problem only in events.
    """

    since: datetime
    message: str


def snag_after(snag: Snag | None, event: Event) -> Snag | None:
    """Return the pod's start blocker after a new event, or None if it has none or has made progress."""
    if event.reason in _SNAGS:
        return Snag(snag.since if snag else event.time, event.message)
    return None if event.reason in ("Pulling", "Pulled", "Created", "Started") else snag


def failure(pod: Pod, snag: Snag | None, now: datetime, scheduling_timeout: timedelta) -> Failed | None:
    """Return the pod's failure, or None if the pod is healthy or may still start."""
    status = pod.status
    if status.phase == "Failed" and status.reason:
        return Failed(f"Kubernetes ended the pod ({status.reason}): {status.message}")
    scheduled = status.condition("PodScheduled")
    is_young = now - (scheduled.last_transition_time or pod.metadata.creation_timestamp) < _PULL_PATIENCE
    # Check the function before the sidecar, whose own failure may only be a result of the function's.
    containers = sorted(status.container_statuses, key=lambda container: container.name == SIDECAR)
    for container in status.init_container_statuses:
        if failed := _container_failure(container, may_finish=True, may_retry_pull=is_young):
            return failed
    for container in containers:
        if failed := _container_failure(container, may_finish=False, may_retry_pull=is_young):
            return failed
    if scheduled.reason == "Unschedulable" and now - pod.metadata.creation_timestamp >= scheduling_timeout:
        return Failed(f"No node takes the pod: {scheduled.message}", "room")
    if snag and status.phase == "Pending" and now - snag.since >= _SNAG_PATIENCE:
        return Failed(f"The pod's containers cannot be started: {snag.message}")
    return None


def _container_failure(container: ContainerStatus, *, may_finish: bool, may_retry_pull: bool) -> Failed | None:
    who = "worker" if container.name in (SIDECAR, SECRETS_INIT, MODELS_INIT) else "function"
    for stage, state in container.state.items():
        if state.reason in _PULL_FAILURES:
            # During a pull backoff, an older kubelet does not include the original error.
            is_unexplained = state.reason == "ImagePullBackOff" and "ErrImagePull" not in state.message
            if may_retry_pull and (is_unexplained or OUTAGE.search(state.message)):
                continue
            return Failed(f"The {who}'s image cannot be pulled: {state.message}", "pull")
        if state.reason in _CREATION_FAILURES:
            return Failed(f"The {who}'s container cannot be started: {state.message}")
        if stage != "terminated" or (may_finish and state.exit_code == 0):
            continue
        if state.reason == "OOMKilled":
            return Failed(f"The {who} ran out of memory, and was killed (exit code {state.exit_code}).", "crash")
        if who == "worker" and state.exit_code == GAVE_UP:
            return Failed(state.message)
        return Failed(f"The {who} exited with code {state.exit_code}.", "crash")
    return None
