"""The steps of a rollout plan. `str(step)` is the line that `--dry-run` prints."""

from dataclasses import dataclass
from datetime import timedelta
from uuid import UUID

from fnplane.rollout.state import NEW, Memo, Specs, Weights
from fnplane_api.functions.model import Definition


def short(version: UUID) -> str:
    return "the new version" if version == NEW else str(version)[:8]


def _instances(count: int) -> str:
    return "1 instance" if count == 1 else f"{count} instances"


def _bounds(specs: Specs) -> str:
    return " and ".join(f"{it.min_instances} to {it.max_instances} of {it.instance_type}" for it in specs)


@dataclass(frozen=True)
class Register:
    definition: Definition
    memo: Memo

    def __str__(self) -> str:
        return "Register a new version"


@dataclass(frozen=True)
class Remember:
    """Write a version's rollout annotation. This step is not shown to the user."""

    version: UUID
    memo: Memo


@dataclass(frozen=True)
class Amend:
    """Update the fields of a version's definition that can be changed in place."""

    version: UUID
    definition: Definition

    def __str__(self) -> str:
        return f"Update the settings of {short(self.version)}"


@dataclass(frozen=True)
class Deploy:
    version: UUID
    specs: Specs

    def __str__(self) -> str:
        return f"Deploy {short(self.version)} with {_bounds(self.specs)}"


@dataclass(frozen=True)
class Resize:
    version: UUID
    specs: Specs

    def __str__(self) -> str:
        return f"Give {short(self.version)} {_bounds(self.specs)}"


@dataclass(frozen=True)
class Prove:
    """Wait until the version takes calls and has `needed` healthy instances, or `preferred` if there is room."""

    version: UUID
    needed: int
    hoped: int = 0

    def __str__(self) -> str:
        if count := max(self.needed, self.hoped):
            return f"See {_instances(count)} of {short(self.version)} healthy"
        return f"See {short(self.version)} ready to queue calls"


@dataclass(frozen=True)
class FindRoom:
    """Wait until the version has an instance, or is no longer waiting for GPUs.

    This comes before raising its minimum, because a minimum that has no room would make the version reject calls.
    """

    version: UUID

    def __str__(self) -> str:
        return f"Pass the freed GPUs to {short(self.version)}"


@dataclass(frozen=True)
class Split:
    weights: Weights

    def __str__(self) -> str:
        return "Send " + ", ".join(f"{percent}% to {short(id)}" for id, percent in self.weights.items())


@dataclass(frozen=True)
class Undeploy:
    version: UUID
    graceful: bool = True

    def __str__(self) -> str:
        return f"Undeploy {short(self.version)}"


@dataclass(frozen=True)
class KeepWarm:
    version: UUID
    duration: timedelta

    def __str__(self) -> str:
        return f"Keep {short(self.version)} warm for {self.duration}"


@dataclass(frozen=True)
class Drain:
    """Wait until at most `remaining` of the version's instances still hold GPUs."""

    version: UUID
    left: int = 0

    def __str__(self) -> str:
        return f"Drain {short(self.version)}" + (f" to {_instances(self.left)}" if self.left else "")


Shown = Register | Amend | Deploy | Resize | Prove | FindRoom | Split | Undeploy | KeepWarm | Drain
Step = Shown | Remember
