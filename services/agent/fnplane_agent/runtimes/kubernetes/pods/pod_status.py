"""Decides from a pod's status and events whether its instance has failed, and why."""

from dataclasses import dataclass
from datetime import datetime, timedelta

from fnplane_agent.bundles.install_log import INSTALL_FAILED
from fnplane_agent.runtimes.kubernetes.sidecars.contract import FAILURE_EXIT_CODE
from fnplane_agent.runtimes.kubernetes.specs.bundle_volumes import (
    BUNDLE_INIT_CONTAINER,
    INSTALL_INIT_CONTAINER,
    UV_CANNOT_RUN_EXIT_CODE,
)
from fnplane_agent.runtimes.kubernetes.specs.manifests import SECRETS_INIT_CONTAINER
from fnplane_agent.runtimes.kubernetes.specs.model_volumes import MODELS_INIT_CONTAINER
from fnplane_agent.runtimes.kubernetes.specs.worker import SIDECAR_CONTAINER
from fnplane_agent.runtimes.registries import REGISTRY_OUTAGE
from fnplane_kube.objects import ContainerState, ContainerStatus, Event, Pod

_PULL_FAILURES = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull")
_CREATION_FAILURES = ("CreateContainerConfigError", "CreateContainerError", "RunContainerError", "StartError")
_BLOCKER_REASONS = ("FailedMount", "FailedAttachVolume", "FailedCreatePodSandBox", "FailedPrepareDynamicResources")
_WORKER_CONTAINERS = (SIDECAR_CONTAINER, SECRETS_INIT_CONTAINER, MODELS_INIT_CONTAINER, BUNDLE_INIT_CONTAINER)
_PULL_TIMEOUT = timedelta(seconds=60)
_BLOCKER_TIMEOUT = timedelta(seconds=90)


@dataclass(frozen=True)
class PodFailure:
    """The reason that a pod has failed: a sentence for the user, and a category for metrics."""

    cause: str
    kind: str = "other"
    """The category: `pull` (image pull), `crash` (container exit), `room` (unschedulable) or `other`."""


@dataclass(frozen=True)
class StartBlocker:
    """A problem that keeps a pod's containers from starting, such as a failed volume mount.

    The kubelet keeps retrying, and reports the problem only in events.
    """

    since: datetime
    message: str


def update_blocker(blocker: StartBlocker | None, event: Event) -> StartBlocker | None:
    """Given a new Kubernetes event about a pod, return the problem that now keeps the pod from starting.

    An example of such a problem is a failed volume mount. `blocker` is the problem that was known before the event, if
    any. Return None if there is no problem, or if the event shows that the known problem is over.
    """
    if event.reason in _BLOCKER_REASONS:
        return StartBlocker(blocker.since if blocker else event.time, event.message)
    return None if event.reason in ("Pulling", "Pulled", "Created", "Started") else blocker


def find_failure(
    pod: Pod, blocker: StartBlocker | None, now: datetime, scheduling_timeout: timedelta
) -> PodFailure | None:
    """Return the pod's failure, or None if the pod is running or may still start.

    A running pod that is merely unready has not failed. A container that exits is a failure even with exit code 0,
    unless it is an init container.
    """
    status = pod.status
    if status.phase == "Failed" and status.reason:
        return PodFailure(f"Kubernetes ended the pod ({status.reason}): {status.message}")
    scheduled = status.condition("PodScheduled")
    # An image is pulled only after the init containers before it have finished, which can take hours.
    finishes = [state.finished_at for each in status.init_container_statuses for state in each.state.values()]
    pulling_since = max(filter(None, [pod.metadata.creation_timestamp, scheduled.last_transition_time, *finishes]))
    is_young = now - pulling_since < _PULL_TIMEOUT
    # Check the function before the sidecar, whose own failure may only be a result of the function's.
    containers = sorted(status.container_statuses, key=lambda container: container.name == SIDECAR_CONTAINER)
    for container in status.init_container_statuses:
        if pod_failure := _container_failure(container, may_finish=True, may_retry_pull=is_young):
            return pod_failure
    for container in containers:
        if pod_failure := _container_failure(container, may_finish=False, may_retry_pull=is_young):
            return pod_failure
    if scheduled.reason == "Unschedulable" and now - pod.metadata.creation_timestamp >= scheduling_timeout:
        return PodFailure(f"No node takes the pod: {scheduled.message}", "room")
    if blocker and status.phase == "Pending" and now - blocker.since >= _BLOCKER_TIMEOUT:
        return PodFailure(f"The pod's containers cannot be started: {blocker.message}")
    return None


def _container_failure(container: ContainerStatus, *, may_finish: bool, may_retry_pull: bool) -> PodFailure | None:
    role = "worker" if container.name in _WORKER_CONTAINERS else "function"
    for stage, state in container.state.items():
        if state.reason in _PULL_FAILURES:
            # During a pull backoff, an older kubelet does not include the original error.
            is_unexplained = state.reason == "ImagePullBackOff" and "ErrImagePull" not in state.message
            if may_retry_pull and (is_unexplained or REGISTRY_OUTAGE.search(state.message)):
                continue
            return PodFailure(f"The {role}'s image cannot be pulled: {state.message}", "pull")
        if container.name == INSTALL_INIT_CONTAINER and (cause := _install_failure(state)) is not None:
            return PodFailure(f"{INSTALL_FAILED} {cause}".strip())
        if state.reason in _CREATION_FAILURES:
            return PodFailure(f"The {role}'s container cannot be started: {state.message}")
        if stage != "terminated" or (may_finish and state.exit_code == 0):
            continue
        if state.reason == "OOMKilled":
            return PodFailure(f"The {role} ran out of memory, and was killed (exit code {state.exit_code}).", "crash")
        if role == "worker" and state.exit_code == FAILURE_EXIT_CODE:
            return PodFailure(state.message)
        return PodFailure(f"The {role} exited with code {state.exit_code}.", "crash")
    return None


def _install_failure(state: ContainerState) -> str | None:
    """Return None unless the installer has failed, and otherwise whatever the installer's own log cannot tell."""
    if state.reason in _CREATION_FAILURES:
        return "Its base image has no /bin/sh." if "/bin/sh" in state.message else None
    if state.reason == "OOMKilled":
        return "The installer ran out of memory."
    if state.exit_code == UV_CANNOT_RUN_EXIT_CODE:
        return "Its base image cannot run uv. Use an image that has glibc, such as Debian or Ubuntu, and not Alpine."
    return "" if state.exit_code else None
