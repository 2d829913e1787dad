"""The client of `ess`, the service that stores secrets."""

from contextlib import suppress
from datetime import datetime
from typing import Any
from uuid import UUID

from pydantic import BaseModel, Field

from fnplane_core.clients.base import Client
from fnplane_core.errors import Conflict, NotFound, Unavailable
from fnplane_core.wire import Wire

NAMESPACE = "nvcf"
NAMESPACE_HEADER = "X-ESS-NAMESPACE"
ASSERTION_HEADER = "X-ESS-TOKEN"
AUDIENCE = "ess-api"
MAX_SECRET_BYTES = 32 * 1024
NO_VERSION = UUID(int=0)
"""The value of `options.cas` that allows a write only if the secret does not exist yet."""

_MERGE_ATTEMPTS = 20

SecretData = dict[str, Any]


class SecretsAssertion(Wire):
    """The content of an assertion that lets its bearer read exactly the listed secrets."""

    namespace: str = NAMESPACE
    """The `ess` namespace of the secrets."""
    secret_paths: list[str]
    """The paths of the secrets that the bearer may read."""


class Options(BaseModel):
    """The options of a write to a secret."""

    cas: UUID | None = None
    """Write only if the secret is at this version. The all-zero UUID means that it must not exist yet."""


class Write(BaseModel):
    """A request to create or replace a secret."""

    data: SecretData = Field(repr=False)
    """The secret's content, as a JSON object."""
    options: Options | None = None
    """The conditions of the write."""


class Meta(BaseModel):
    """The metadata of one version of a secret."""

    created_time: datetime
    """When this version was written."""
    version: UUID
    """The version's id, to use as `options.cas` in a conditional write."""


class Written(BaseModel):
    """The response to writing a secret."""

    data: Meta
    """The metadata of the new version."""


class Secret(BaseModel):
    """A secret's content, with its version."""

    data: SecretData = Field(repr=False)
    """The secret's content, as a JSON object."""
    metadata: Meta
    """The metadata of this version."""


class Fetched(BaseModel, hide_input_in_errors=True):
    """The response to reading a secret."""

    data: Secret
    """The secret and its metadata."""


class EssClient(Client):
    service = "ess"

    async def read(self, path: str, assertion: str | None = None) -> Secret:
        headers = {NAMESPACE_HEADER: NAMESPACE} | ({ASSERTION_HEADER: assertion} if assertion else {})
        return (await self._ask(Fetched, "GET", f"/v1/{path}", headers=headers)).data

    async def write(self, path: str, data: SecretData, *, if_version: UUID | None = None) -> None:
        body = Write(data=data, options=Options(cas=if_version))
        await self._send("PUT", f"/v1/{path}", body, headers={NAMESPACE_HEADER: NAMESPACE})

    async def merge(self, path: str, data: SecretData, *, create: bool = True) -> None:
        """Add or replace keys in a secret, retrying so that the changes of concurrent writers are not lost.

        If the secret does not exist and `create` is false, raise `NotFound`.
        """
        for _ in range(_MERGE_ATTEMPTS):
            try:
                stored = await self.read(path)
            except NotFound:
                if not create:
                    raise
                stored = None
            with suppress(Conflict):
                merged = stored.data | data if stored else data
                await self.write(path, merged, if_version=stored.metadata.version if stored else NO_VERSION)
                return
        raise Unavailable("Too many writers are changing these secrets.")

    async def delete(self, path: str) -> None:
        await self._send("DELETE", f"/v1/{path}", headers={NAMESPACE_HEADER: NAMESPACE})
