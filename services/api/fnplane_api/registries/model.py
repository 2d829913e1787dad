"""The registry credential model, the rules for which functions need a credential, and its paths in `ess`."""

from contextlib import suppress
from datetime import datetime
from uuid import UUID

from fnplane_api.functions.model import Definition
from fnplane_core.artifacts import Kind, artifact_secrets_path, artifacts_of
from fnplane_core.charts import host_of
from fnplane_core.clients.ess import MAX_SECRET_BYTES
from fnplane_core.errors import Conflict, Invalid
from fnplane_core.wire import Choice, Document
from fnplane_core.workloads import canonical_registry, chart_secrets_path, pull_secrets_path, registry_of

_JSON_PER_ENTRY = 44


class ArtifactType(Choice):
    CONTAINER = "CONTAINER"
    HELM = "HELM"
    MODEL = "MODEL"
    RESOURCE = "RESOURCE"


class Credential(Document):
    """A registry credential's metadata. Its secret value is stored in `ess`."""

    id: UUID
    name: str
    host: str
    artifact_types: list[ArtifactType]
    tags: list[str] | None = None
    description: str | None = None
    system: bool = False
    """Whether the credential was created with its account. If so, it is deleted only with the account."""
    value_id: UUID
    """Identifies the secret value in `ess`.

    Each new value gets its own path, so a change takes effect atomically when this record is written.
    """
    value_size: int
    created_at: datetime
    updated_at: datetime

    @property
    def registry(self) -> str:
        return canonical_registry(self.host)


def needs(definition: Definition) -> set[tuple[str, ArtifactType]]:
    """Return the (registry, artifact type) pairs that a function downloads from."""
    chart = definition.helm_chart
    found = {(canonical_registry(host_of(chart)), ArtifactType.HELM)} if chart else set()
    for artifact in artifacts_of(definition.models, definition.resources):
        with suppress(ValueError):  # A function with an invalid artifact URI can be registered, but not deployed.
            found.add((artifact.source.registry, ArtifactType[artifact.kind.name]))
    if definition.container_image and not definition.is_process:
        found.add((registry_of(definition.container_image), ArtifactType.CONTAINER))
    return found


def for_pulls(credentials: list[Credential], registry: str, kind: ArtifactType) -> list[Credential]:
    """Return the credentials that can pull this type of artifact from a registry."""
    return [it for it in credentials if it.registry == registry and kind in it.artifact_types]


def published_paths(account: str, registry: str) -> dict[ArtifactType, str]:
    """Return the `ess` paths from which agents and instances read a registry's credentials, by artifact type."""
    return {
        ArtifactType.CONTAINER: pull_secrets_path(account, registry),
        ArtifactType.HELM: chart_secrets_path(account, registry),
        ArtifactType.MODEL: artifact_secrets_path(account, Kind.MODEL, registry),
        ArtifactType.RESOURCE: artifact_secrets_path(account, Kind.RESOURCE, registry),
    }


def with_one(credentials: list[Credential], credential: Credential) -> list[Credential]:
    """Return the list with `credential` added, or replacing the entry that has the same id.

    Raise `Conflict` if its name is taken for that registry, and `Invalid` if the registry's credentials would not fit
    in one secret.
    """
    if any(
        it.id != credential.id and (it.registry, it.name) == (credential.registry, credential.name)
        for it in credentials
    ):
        raise Conflict(f"secret.name: {credential.host} already has a credential named {credential.name}.")
    result = list(({it.id: it for it in credentials} | {credential.id: credential}).values())
    alike = (for_pulls(result, credential.registry, kind) for kind in credential.artifact_types)
    if any(sum(it.value_size + _JSON_PER_ENTRY for it in each) > MAX_SECRET_BYTES for each in alike):
        raise Invalid(f"secret.value: the credentials of one registry can hold {MAX_SECRET_BYTES} bytes together.")
    return result


def value_path(account: str, value_id: UUID) -> str:
    """Return the `ess` path of one credential's secret value."""
    return f"accounts/{account}/registry-credentials/{value_id}"
