"""The steps of a rollout. `str(step)` is the line that users read, and `kind` names the step in the store."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Annotated, Literal
from uuid import UUID

from pydantic import Discriminator

from fnplane_api.rollouts.state import Specs, VersionSettings, Weights, version_label
from fnplane_api.versions.rollout_state import RolloutState


def _format_instances(count: int) -> str:
    return "1 instance" if count == 1 else f"{count} instances"


def _format_bounds(specs: Specs) -> str:
    return " and ".join(f"{spec.min_instances} to {spec.max_instances} of {spec.instance_type}" for spec in specs)


@dataclass(frozen=True)
class RegisterVersion:
    """Save the first state of a new version. The request that started the rollout stores the version itself."""

    state: RolloutState
    kind: Literal["RegisterVersion"] = "RegisterVersion"

    def __str__(self) -> str:
        return "Register a new version"


@dataclass(frozen=True)
class SaveState:
    """Save a rollout's progress on a version. This step is not shown to the user."""

    version: UUID
    state: RolloutState
    kind: Literal["SaveState"] = "SaveState"


@dataclass(frozen=True)
class Commit:
    """Mark the point after which the rollout is no longer undone. This step is not shown to the user.

    The secrets of the version that has taken over become the function's here.
    """

    version: UUID
    kind: Literal["Commit"] = "Commit"


@dataclass(frozen=True)
class UpdateSettings:
    """Update the fields of a version's definition that can be changed in place."""

    version: UUID
    settings: VersionSettings
    kind: Literal["UpdateSettings"] = "UpdateSettings"

    def __str__(self) -> str:
        return f"Update the settings of {version_label(self.version)}"


@dataclass(frozen=True)
class Deploy:
    """Deploy a version, without waiting for its instances. One that is still draining keeps those that it has."""

    version: UUID
    specs: Specs
    kind: Literal["Deploy"] = "Deploy"

    def __str__(self) -> str:
        return f"Deploy {version_label(self.version)} with {_format_bounds(self.specs)}"


@dataclass(frozen=True)
class Resize:
    """Change a deployed version's instance counts, or other deployment settings that need no redeployment."""

    version: UUID
    specs: Specs
    kind: Literal["Resize"] = "Resize"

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
    kind: Literal["WaitHealthy"] = "WaitHealthy"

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
    kind: Literal["WaitForCapacity"] = "WaitForCapacity"

    def __str__(self) -> str:
        return f"Pass the freed GPUs to {version_label(self.version)}"


@dataclass(frozen=True)
class SetTraffic:
    """Set each version's percentage of the function's calls."""

    weights: Weights
    kind: Literal["SetTraffic"] = "SetTraffic"

    def __str__(self) -> str:
        return "Send " + ", ".join(f"{percent}% to {version_label(id)}" for id, percent in self.weights.items())


@dataclass(frozen=True)
class Undeploy:
    """Undeploy a version, without waiting for it to stop. If `graceful`, its queued calls are served first."""

    version: UUID
    graceful: bool = True
    kind: Literal["Undeploy"] = "Undeploy"

    def __str__(self) -> str:
        return f"Undeploy {version_label(self.version)}"


@dataclass(frozen=True)
class KeepWarm:
    """Keep a version deployed for `duration`, after which the control plane undeploys it."""

    version: UUID
    duration: timedelta
    kind: Literal["KeepWarm"] = "KeepWarm"

    def __str__(self) -> str:
        return f"Keep {version_label(self.version)} warm for {self.duration}"


@dataclass(frozen=True)
class CancelKeepWarm:
    """Keep a warm version deployed for good, as it is about to serve again. This step is not shown to the user."""

    version: UUID
    kind: Literal["CancelKeepWarm"] = "CancelKeepWarm"


@dataclass(frozen=True)
class WaitDrained:
    """Wait until at most `remaining` of the version's instances still hold GPUs.

    An undeployed version is waited for only until its drain timeout, as one open connection can keep it running.
    """

    version: UUID
    remaining: int = 0
    kind: Literal["WaitDrained"] = "WaitDrained"

    def __str__(self) -> str:
        return f"Drain {version_label(self.version)}" + (
            f" to {_format_instances(self.remaining)}" if self.remaining else ""
        )


Wait = WaitHealthy | WaitForCapacity | WaitDrained
_Hidden = SaveState | Commit | CancelKeepWarm
Action = _Hidden | RegisterVersion | UpdateSettings | Deploy | Resize | SetTraffic | Undeploy | KeepWarm
Step = Annotated[Action | Wait, Discriminator("kind")]


def describe(steps: list[Step]) -> list[str]:
    """Return the lines for the steps that users see."""
    return [str(step) for step in steps if not isinstance(step, _Hidden)]
