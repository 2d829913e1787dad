"""What rollouts record on a version: how it is meant to run, which version it replaced, and its current role."""

from contextlib import suppress
from enum import StrEnum
from uuid import UUID

from pydantic import ValidationError

from fnplane_contracts.api.deployments import GpuSpecFields
from fnplane_contracts.api.functions import FunctionDefinition
from fnplane_contracts.base import ExtensibleModel

_ANNOTATION = "fnplane/rollout"


class RolloutStage(StrEnum):
    """A version's role in a rollout that has not finished. A canary is `ARRIVING` until it is promoted or abandoned."""

    ARRIVING = "arriving"
    """A deploy is bringing the version into service."""
    RETURNING = "returning"
    """A rollback is bringing the version back into service."""
    LEAVING = "leaving"
    """The version is being retired."""


class RolloutState(ExtensibleModel):
    """What rollouts have recorded on a version."""

    specs: list[GpuSpecFields] | None = None
    """The deployment specifications that the version is meant to run with.

    The live ones are lost when the version is undeployed, and a rollout may change them for a while.
    """
    replaces: UUID | None = None
    """The version that this one replaced, to which a rollback returns."""
    stage: RolloutStage | None = None
    fallback: UUID | None = None
    """The version that serves if this version's rollout fails."""
    was_undeployed: bool = False
    """Whether this version was serving when its whole function was undeployed, so that a rollback restores it."""
    secrets: str | None = None
    """The `salt:hash` of the secrets with which release 0.1 created the version. Later releases do not set it."""

    def finished(self) -> "RolloutState":
        return self.changed(stage=None, fallback=None)


def annotated_state(definition: FunctionDefinition) -> RolloutState | None:
    """Return the state that release 0.1's `fnplane deploy` kept in an annotation, if there is a readable one."""
    with suppress(KeyError, ValidationError):
        return RolloutState.model_validate_json((definition.annotations or {})[_ANNOTATION])
    return None


def without_annotated_state(definition: FunctionDefinition) -> FunctionDefinition:
    others = {key: value for key, value in (definition.annotations or {}).items() if key != _ANNOTATION}
    return definition.changed(annotations=others or None)
