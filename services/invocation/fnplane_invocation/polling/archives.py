"""Stores large results as zip archives in the blob store, and gives callers links to download them."""

from starlette.responses import StreamingResponse

from fnplane_contracts.errors import NotFound, TooLarge, Unavailable
from fnplane_core.blobs.storage import ExpiringBlobStore
from fnplane_core.server.proxies import request_origin
from fnplane_invocation.pipeline.context import RequestContext
from fnplane_relay.protocol.frames import Abort, ResponseStart
from fnplane_relay.protocol.link import CallAborted

PATH = "/v2/nvcf/pexec/results"
NO_BLOB_STORE = "The result is too large to return inline, and FNPLANE_BLOBS is not set."
_RETENTION_SECONDS = 3600


class ArchiveStore:
    """Stores large call results as zip archives, builds their download links and serves the downloads."""

    def __init__(self, blobs: ExpiringBlobStore | None, public_url: str | None) -> None:
        self._blobs = blobs
        self._public_url = public_url

    async def store(self, context: RequestContext, response: ResponseStart) -> str:
        """Store a large result, which the instance sends as a zip archive, for an hour. Return its download link.

        Raises `CallAborted` with status 502 if no blob store is configured, or if it is unavailable.
        """
        if self._blobs is None:
            raise CallAborted(Abort(response.call, NO_BLOB_STORE, 502))
        try:
            return self.link(context, await self._blobs.write(context.body(response), seconds=_RETENTION_SECONDS))
        except (Unavailable, TooLarge) as error:  # Avoid 503, which would invite the caller to run the call again.
            raise CallAborted(
                Abort(response.call, f"The call ran, but its result cannot be stored. {error}", 502)
            ) from error

    def link(self, context: RequestContext, token: str) -> str:
        return f"{self._public_url or request_origin(context.scope)}{PATH}/{token}/{context.request_id.decode()}.zip"

    async def size(self, token: str) -> int:
        if self._blobs is None:
            raise NotFound("This server stores no results, because FNPLANE_BLOBS is not set.")
        return await self._blobs.size(token)

    def download(self, token: str, size: int) -> StreamingResponse:
        assert self._blobs
        return StreamingResponse(
            self._blobs.read(token), media_type="application/zip", headers={"content-length": str(size)}
        )
