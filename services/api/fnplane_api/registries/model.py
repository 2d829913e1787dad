"""The model of a registry credential, and the rules for using one.

The rules say which registries a function downloads from, and where credentials are kept in `ess`, the secret store.
"""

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
    """The id under which the credential's password or token is kept in `ess`, the secret store.

    To change the password, the new one is first stored under a new id. One write of this record then switches to that
    id and changes any other fields, so that the whole update is atomic.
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
    """Return those of `credentials` that are for `registry` and cover the artifact type `kind`."""
    return [
        credential
        for credential in credentials
        if credential.registry == registry and kind in credential.artifact_types
    ]


def published_paths(account: str, registry: str) -> dict[ArtifactType, str]:
    """Return the paths in `ess` (the secret store) from which agents and instances read a registry's credentials.

    There is one path for each artifact type, such as container images or Helm charts.
    """
    return {
        ArtifactType.CONTAINER: pull_secrets_path(account, registry),
        ArtifactType.HELM: chart_secrets_path(account, registry),
        ArtifactType.MODEL: artifact_secrets_path(account, ArtifactKind.MODEL, registry),
        ArtifactType.RESOURCE: artifact_secrets_path(account, ArtifactKind.RESOURCE, registry),
    }


def with_credential(credentials: list[RegistryCredential], credential: RegistryCredential) -> list[RegistryCredential]:
    """Return a copy of `credentials` with `credential` added, replacing any entry with the same id.

    Raise `Conflict` if another credential for the same registry has the same name. Agents receive a registry's
    credentials together in one secret, so also raise `Invalid` if that secret would be too large.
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
    """Return the path of one credential's secret value in `ess`, the secret store."""
    return f"accounts/{account}/registry-credentials/{value_id}"
