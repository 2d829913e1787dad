"""The registry credential model, the rules for which functions need a credential, and its paths in `ess`."""

from contextlib import suppress
from datetime import datetime
from uuid import UUID

from fnplane_contracts.api.functions import FunctionDefinition
from fnplane_contracts.artifacts import ArtifactKind, artifact_secrets_path, artifacts_of
from fnplane_contracts.base import ExtensibleModel
from fnplane_contracts.charts import host_of
from fnplane_contracts.enums import CaseInsensitiveEnum
from fnplane_contracts.errors import Conflict, Invalid
from fnplane_contracts.secrets import MAX_SECRET_BYTES
from fnplane_contracts.workloads import canonical_registry, chart_secrets_path, pull_secrets_path, registry_of

_JSON_BYTES_PER_ENTRY = 44


class ArtifactType(CaseInsensitiveEnum):
    CONTAINER = "CONTAINER"
    HELM = "HELM"
    MODEL = "MODEL"
    RESOURCE = "RESOURCE"


class RegistryCredential(ExtensibleModel):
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


def required_registries(definition: FunctionDefinition) -> set[tuple[str, ArtifactType]]:
    """Return the (registry, artifact type) pairs that a function downloads from."""
    chart = definition.helm_chart
    required = {(canonical_registry(host_of(chart)), ArtifactType.HELM)} if chart else set()
    for artifact in artifacts_of(definition.models, definition.resources):
        with suppress(ValueError):  # A function with an invalid artifact URI can be registered, but not deployed.
            required.add((artifact.source.registry, ArtifactType[artifact.kind.name]))
    if definition.container_image and not definition.is_process:
        required.add((registry_of(definition.container_image), ArtifactType.CONTAINER))
    return required


def credentials_for(
    credentials: list[RegistryCredential], registry: str, kind: ArtifactType
) -> list[RegistryCredential]:
    """Return the credentials that can pull this type of artifact from a registry."""
    return [
        credential
        for credential in credentials
        if credential.registry == registry and kind in credential.artifact_types
    ]


def published_paths(account: str, registry: str) -> dict[ArtifactType, str]:
    """Return the `ess` paths from which agents and instances read a registry's credentials, by artifact type."""
    return {
        ArtifactType.CONTAINER: pull_secrets_path(account, registry),
        ArtifactType.HELM: chart_secrets_path(account, registry),
        ArtifactType.MODEL: artifact_secrets_path(account, ArtifactKind.MODEL, registry),
        ArtifactType.RESOURCE: artifact_secrets_path(account, ArtifactKind.RESOURCE, registry),
    }


def with_credential(credentials: list[RegistryCredential], credential: RegistryCredential) -> list[RegistryCredential]:
    """Return the list with `credential` added, or replacing the entry that has the same id.

    Raise `Conflict` if its name is taken for that registry, and `Invalid` if the registry's credentials would not fit
    in one secret.
    """
    if any(
        other.id != credential.id and (other.registry, other.name) == (credential.registry, credential.name)
        for other in credentials
    ):
        raise Conflict(f"secret.name: {credential.host} already has a credential named {credential.name}.")
    result = list(({other.id: other for other in credentials} | {credential.id: credential}).values())
    groups = (credentials_for(result, credential.registry, kind) for kind in credential.artifact_types)
    if any(sum(other.value_size + _JSON_BYTES_PER_ENTRY for other in group) > MAX_SECRET_BYTES for group in groups):
        raise Invalid(f"secret.value: the credentials of one registry can hold {MAX_SECRET_BYTES} bytes together.")
    return result


def value_path(account: str, value_id: UUID) -> str:
    """Return the `ess` path of one credential's secret value."""
    return f"accounts/{account}/registry-credentials/{value_id}"
