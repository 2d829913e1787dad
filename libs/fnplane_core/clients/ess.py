"""The client of `ess`, the service that stores secrets."""

from contextlib import suppress
from uuid import UUID

from fnplane_contracts.errors import Conflict, NotFound, Unavailable
from fnplane_contracts.secrets import (
    ASSERTION_HEADER,
    NAMESPACE,
    NAMESPACE_HEADER,
    NO_VERSION,
    ListResponse,
    SecretData,
    SecretReadResponse,
    SecretWriteOptions,
    SecretWriteRequest,
    VersionedSecret,
)
from fnplane_core.clients.base import ServiceClient

_MERGE_ATTEMPTS = 20


class EssClient(ServiceClient):
    """Reads and writes versioned secrets in `ess`."""

    service = "ess"

    async def read(self, path: str, assertion: str | None = None) -> VersionedSecret:
        """Return the secret at `path`, or raise `NotFound`.

        `assertion` is an optional signed token that grants access to this secret. Pass it if the client's own
        credential may not read the secret.
        """
        headers = {NAMESPACE_HEADER: NAMESPACE} | ({ASSERTION_HEADER: assertion} if assertion else {})
        return (await self._request_model(SecretReadResponse, "GET", f"/v1/{path}", headers=headers)).data

    async def history(self, path: str) -> list[VersionedSecret]:
        """Return the versions of the secret at `path` that are still kept, oldest first."""
        url, headers, found = f"/v1/{path}", {NAMESPACE_HEADER: NAMESPACE}, []
        with suppress(NotFound):  # A write may drop the oldest version meanwhile.
            query = {"query_type": "LIST_VERSIONS"}
            for id in (await self._request_model(ListResponse, "GET", url, headers=headers, params=query)).data.keys:
                read = await self._request_model(
                    SecretReadResponse, "GET", url, headers=headers, params={"version": id}
                )
                found.append(read.data)
        return found[::-1]

    async def read_values(self, path: str) -> list[str]:
        """Return the values of the secret at `path`, such as a registry's credentials, or none if it does not exist."""
        try:
            return [str(value) for value in (await self.read(path)).data.values()]
        except NotFound:
            return []

    async def write(self, path: str, data: SecretData, *, if_version: UUID | None = None) -> None:
        """Create a secret, or replace all of its keys and values with `data`.

        With `if_version`, raise `Conflict` unless the secret is still at that version.
        """
        body = SecretWriteRequest(data=data, options=SecretWriteOptions(cas=if_version))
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
