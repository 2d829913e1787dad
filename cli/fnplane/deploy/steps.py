"""The steps from which a deploy or rollback is planned. `str(step)` is the line that `--dry-run` prints."""

from dataclasses import dataclass
from datetime import timedelta
from uuid import UUID

from fnplane.deploy.state import NEW_VERSION_ID, RolloutAnnotation, Specs, Weights
from fnplane_contracts.api.functions import FunctionDefinition


def version_label(version: UUID) -> str:
    return "the new version" if version == NEW_VERSION_ID else str(version)[:8]


def _format_instances(count: int) -> str:
    return "1 instance" if count == 1 else f"{count} instances"


def _format_bounds(specs: Specs) -> str:
    return " and ".join(f"{spec.min_instances} to {spec.max_instances} of {spec.instance_type}" for spec in specs)


@dataclass(frozen=True)
class RegisterVersion:
    """Register a new version, and the function too if it does not exist."""

    definition: FunctionDefinition
    annotation: RolloutAnnotation

    def __str__(self) -> str:
        return "Register a new version"


@dataclass(frozen=True)
class SaveAnnotation:
    """Save a rollout's progress in an annotation on a version. This step is not shown to the user."""

    version: UUID
    annotation: RolloutAnnotation


@dataclass(frozen=True)
class UpdateSettings:
    """Update the fields of a version's definition that can be changed in place."""

    version: UUID
    definition: FunctionDefinition

    def __str__(self) -> str:
        return f"Update the settings of {version_label(self.version)}"


@dataclass(frozen=True)
class Deploy:
    """A rollout step that deploys a version, without waiting for its instances."""

    version: UUID
    specs: Specs

    def __str__(self) -> str:
        return f"Deploy {version_label(self.version)} with {_format_bounds(self.specs)}"


@dataclass(frozen=True)
class Resize:
    """Change a deployed version's instance counts, or other deployment settings that need no redeployment."""

    version: UUID
    specs: Specs

    def __str__(self) -> str:
        return f"Give {version_label(self.version)} {_format_bounds(self.specs)}"


@dataclass(frozen=True)
class WaitHealthy:
    """Wait until the version accepts calls and has enough healthy instances.

    The step waits for `preferred` or `needed` instances, whichever is more. If the clusters have no room for that many,
    it accepts fewer, but never fewer than `needed`.
    """

    version: UUID
    needed: int
    preferred: int = 0

    def __str__(self) -> str:
        if count := max(self.needed, self.preferred):
            return f"Wait for {_format_instances(count)} of {version_label(self.version)} to be healthy"
        return f"Wait until {version_label(self.version)} can queue calls"


@dataclass(frozen=True)
class WaitForCapacity:
    """Wait until the version has an instance, or is no longer waiting for GPUs.

    A plan uses this step while GPUs pass from one version to another. The receiving version is first deployed with a
    minimum of zero instances, so it accepts calls and queues them. Its minimum is raised only after this step. If the
    minimum were raised while no GPUs were free, the version would reject calls instead.
    """

    version: UUID

    def __str__(self) -> str:
        return f"Pass the freed GPUs to {version_label(self.version)}"


@dataclass(frozen=True)
class SetTraffic:
    """Set each version's percentage of the function's calls."""

    weights: Weights

    def __str__(self) -> str:
        return "Send " + ", ".join(f"{percent}% to {version_label(id)}" for id, percent in self.weights.items())


@dataclass(frozen=True)
class Undeploy:
    """Undeploy a version, without waiting for it to stop. If `graceful`, its queued calls are served first."""

    version: UUID
    graceful: bool = True

    def __str__(self) -> str:
        return f"Undeploy {version_label(self.version)}"


@dataclass(frozen=True)
class KeepWarm:
    """Keep a version deployed for `duration`, after which the control plane undeploys it."""

    version: UUID
    duration: timedelta

    def __str__(self) -> str:
        return f"Keep {version_label(self.version)} warm for {self.duration}"


@dataclass(frozen=True)
class WaitDrained:
    """Wait until at most `remaining` of the version's instances still hold GPUs."""

    version: UUID
    remaining: int = 0

    def __str__(self) -> str:
        return f"Drain {version_label(self.version)}" + (
            f" to {_format_instances(self.remaining)}" if self.remaining else ""
        )


VisibleStep = (
    RegisterVersion
    | UpdateSettings
    | Deploy
    | Resize
    | WaitHealthy
    | WaitForCapacity
    | SetTraffic
    | Undeploy
    | KeepWarm
    | WaitDrained
)
Step = VisibleStep | SaveAnnotation
