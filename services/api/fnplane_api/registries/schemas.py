"""Request and response models of the registry credential routes."""

import base64
import re
from datetime import datetime
from typing import Annotated, Self
from uuid import UUID

from pydantic import AfterValidator, Field, model_validator

from fnplane_api.registries.model import ArtifactType, RegistryCredential
from fnplane_contracts.api.functions import Name
from fnplane_contracts.base import ApiModel, Text
from fnplane_contracts.definitions import Tags
from fnplane_contracts.enums import CaseInsensitiveEnum

_HOST = re.compile(r"([a-z0-9]([a-z0-9.-]*[a-z0-9])?|\[[0-9a-f:.]+\])(:(?P<port>[1-9][0-9]{0,4}))?")
_IMAGES_AND_CHARTS = {"docker.io": "Docker Hub", "public.ecr.aws": "Amazon ECR Public", "nvcr.io": "NGC"}
WELL_KNOWN_REGISTRIES = {
    ArtifactType.CONTAINER: _IMAGES_AND_CHARTS,
    ArtifactType.HELM: _IMAGES_AND_CHARTS | {"helm.ngc.nvidia.com": "NGC"},
    ArtifactType.MODEL: {"api.ngc.nvidia.com": "NGC"},
    ArtifactType.RESOURCE: {"api.ngc.nvidia.com": "NGC"},
}
"""Display names of registries, by artifact type and host. They are only suggestions, as any host is accepted."""


def _validate_host(value: str) -> str:
    match = _HOST.fullmatch(value.lower())
    if match is None or int(match["port"] or 0) > 65535:
        raise ValueError("must be a host with an optional port, and no scheme or path")
    return match[0]


def _validate_credentials(value: str) -> str:
    encoded = "".join(value.split())  # The base64 command wraps long lines.
    try:
        user, _, password = base64.b64decode(encoded, validate=True).decode().partition(":")
    except ValueError:
        user = password = ""
    if not (user and password):
        raise ValueError("must be base64 of user:password")
    return encoded


class Provisioner(CaseInsensitiveEnum):
    SYSTEM = "SYSTEM"
    USER = "USER"


class RegistrySecret(ApiModel):
    name: Name
    """The credential's name, which must be unique for its registry."""
    value: Annotated[str, Field(max_length=16 * 1024, repr=False), AfterValidator(_validate_credentials)]
    """The base64 encoding of `user:password`."""


class NewCredential(ApiModel):
    registry_hostname: Annotated[str, Field(max_length=260), AfterValidator(_validate_host)]
    """The registry's host, with an optional port and no scheme or path."""
    secret: RegistrySecret
    """The credential's name and secret value."""
    artifact_types: Annotated[list[ArtifactType], Field(min_length=1)]
    """The types of artifact that the credential is used to pull."""
    tags: Tags | None = None
    """Free-form labels for the credential."""
    description: Annotated[Text, Field(max_length=256)] | None = None
    """A description of the credential."""


class CredentialPatch(ApiModel):
    secret: RegistrySecret | None = None
    """The registry credential's new name and secret value."""
    artifact_type_enums: list[ArtifactType] = Field(default_factory=list)
    """Artifact types to add to those that the credential already has."""

    @model_validator(mode="after")
    def _changes_something(self) -> Self:
        if not (self.secret or self.artifact_type_enums):
            raise ValueError("give secret, artifactTypeEnums or both")
        return self


class CredentialView(ApiModel):
    registry_credential_id: UUID
    """The credential's id."""
    registry_credential_name: str
    """The credential's name."""
    registry_name: str
    """The display name of a well-known registry, or else the registry's host."""
    registry_hostname: str
    """The registry's host."""
    nca_id: str
    """The id of the account that owns the credential."""
    artifact_types: list[ArtifactType]
    """The types of artifact that the credential is used to pull."""
    provisioned_by: Provisioner
    """`SYSTEM` if the credential was created with the account, and `USER` otherwise."""
    tags: list[str] | None = None
    """The credential's tags."""
    description: str | None = None
    """A description of the credential."""
    created_at: datetime
    """When the credential was added."""
    last_updated_at: datetime
    """When the credential was last changed."""

    @classmethod
    def of(cls, account: str, credential: RegistryCredential) -> Self:
        return cls(
            registry_credential_id=credential.id,
            registry_credential_name=credential.name,
            registry_name=WELL_KNOWN_REGISTRIES[credential.artifact_types[0]].get(credential.registry, credential.host),
            registry_hostname=credential.host,
            nca_id=account,
            artifact_types=credential.artifact_types,
            provisioned_by=Provisioner.SYSTEM if credential.system else Provisioner.USER,
            tags=credential.tags,
            description=credential.description,
            created_at=credential.created_at,
            last_updated_at=credential.updated_at,
        )


class CredentialResponse(ApiModel):
    registry_credential: CredentialView
    """The credential, without its secret value."""


class CredentialList(ApiModel):
    registry_credentials: list[CredentialView]
    """The credentials, without their secret values."""


class RecognizedRegistry(ApiModel):
    name: str
    """The registry's display name."""
    hostname: str
    """The registry's host."""


class RecognizedRegistries(ApiModel):
    recognized_registries: dict[ArtifactType, list[RecognizedRegistry]]
    """Well-known registries, by artifact type."""
