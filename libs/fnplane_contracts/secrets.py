"""The requests, responses and headers of `ess`, the service that stores secrets."""

import json
from datetime import datetime
from typing import Any
from uuid import UUID

from pydantic import BaseModel, Field

NAMESPACE = "nvcf"
NAMESPACE_HEADER = "X-ESS-NAMESPACE"
ASSERTION_HEADER = "X-ESS-TOKEN"
MAX_SECRET_BYTES = 32 * 1024
FUNCTION_RECORD = "record"
"""The path, among a function's secrets, of the record that `api` keeps of its current and replaced values."""
MAX_FUNCTION_RECORD_BYTES = 8 * MAX_SECRET_BYTES
NO_VERSION = UUID(int=0)
"""The all-zero UUID, which stands for a secret that does not exist yet.

A write can require that a secret's latest version has a given id (`options.cas`). With this value as that id, the write
succeeds only if it creates the secret.
"""

SecretData = dict[str, Any]


def function_record_path(function_id: UUID) -> str:
    return f"functions/{function_id}/{FUNCTION_RECORD}"


def encoded_size(data: SecretData) -> int:
    """Return the size of a set of secrets as JSON, which is what the limits apply to."""
    return len(json.dumps(data, separators=(",", ":"), ensure_ascii=False).encode())


def as_variable(value: Any) -> str:
    """Return a secret's value as an environment variable holds it: a string as it is, and anything else as JSON."""
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"), ensure_ascii=False)


class SecretWriteOptions(BaseModel):
    """A condition for writing a secret: the version that must still be its latest (check-and-set)."""

    cas: UUID | None = None
    """Check-and-set: write only if this is the id of the secret's latest version.

    The all-zero UUID means that the secret must not exist yet.
    """


class SecretWriteRequest(BaseModel):
    """A request to create or replace a secret."""

    data: SecretData = Field(repr=False)
    """The secret's content, as a JSON object."""
    options: SecretWriteOptions | None = None
    """Makes the write conditional on which version of the secret is the latest (check-and-set)."""


class SecretMetadata(BaseModel):
    """The metadata of one version of a secret."""

    created_time: datetime
    """When this version was written."""
    version: UUID
    """The id of this version of the secret.

    A later request to write the secret can give this id in its `options.cas` (compare-and-set) field. That write
    succeeds only if this is still the secret's latest version.
    """


class SecretWriteResponse(BaseModel):
    """The response to writing a secret."""

    data: SecretMetadata
    """The metadata of the secret's newly written version."""


class VersionedSecret(BaseModel):
    """One version of a secret: its content, and metadata that identifies the version."""

    data: SecretData = Field(repr=False)
    """The secret's content, as a JSON object."""
    metadata: SecretMetadata
    """The metadata of this version."""


class SecretReadResponse(BaseModel, hide_input_in_errors=True):
    """The response to reading a secret."""

    data: VersionedSecret
    """The secret and its metadata."""


class ListedKeys(BaseModel):
    """The contents of a folder, or the versions of a secret."""

    keys: list[str]
    """The paths in the folder, or the ids of the secret's versions."""


class ListResponse(BaseModel):
    """A response that lists either the secret paths under a path prefix, or the versions of one secret."""

    data: ListedKeys
    """The paths in the listed folder, or the version ids of the listed secret."""
