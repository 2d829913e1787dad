"""The client of `ess`."""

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
"""As `options.cas`, it lets a write through only if there is no secret yet."""

_MERGE_ATTEMPTS = 20

SecretData = dict[str, Any]


class SecretsAssertion(Wire):
    """What the notary signs to let its bearer fetch exactly these paths."""

    namespace: str = NAMESPACE
    secret_paths: list[str]


class Options(BaseModel):
    cas: UUID | None = None


class Write(BaseModel):
    data: SecretData = Field(repr=False)
    options: Options | None = None


class Meta(BaseModel):
    created_time: datetime
    version: UUID


class Written(BaseModel):
    data: Meta


class Secret(BaseModel):
    data: SecretData = Field(repr=False)
    metadata: Meta


class Fetched(BaseModel, hide_input_in_errors=True):
    data: Secret


class EssClient(Client):
    service = "ess"

    async def read(self, path: str, assertion: str | None = None) -> Secret:
        headers = {NAMESPACE_HEADER: NAMESPACE} | ({ASSERTION_HEADER: assertion} if assertion else {})
        return (await self._ask(Fetched, "GET", f"/v1/{path}", headers=headers)).data

    async def write(self, path: str, data: SecretData, *, if_version: UUID | None = None) -> None:
        body = Write(data=data, options=Options(cas=if_version))
        await self._send("PUT", f"/v1/{path}", body, headers={NAMESPACE_HEADER: NAMESPACE})

    async def merge(self, path: str, data: SecretData, *, create: bool = True) -> None:
        """Add or replace by name, losing nothing that a racing writer adds."""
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
