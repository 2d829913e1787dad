"""Stores large results as zip archives in the blob store, and gives callers links to download them."""

from starlette.responses import StreamingResponse

from fnplane_core.blobs import Blobs
from fnplane_core.errors import NotFound, Unavailable
from fnplane_core.service.links import origin_of
from fnplane_invocation.relay import Relay
from fnplane_relay.frames import Abort, Head
from fnplane_relay.link import Broken

PATH = "/v2/nvcf/pexec/results"
NO_BLOBS = "The result is too large to return inline, and FNPLANE_BLOBS is not set."
_KEPT_SECONDS = 3600


class Archives:
    """Stores result archives, builds their download links and serves the downloads."""

    def __init__(self, blobs: Blobs | None, public_url: str | None) -> None:
        self._blobs = blobs
        self._public_url = public_url

    async def keep(self, relay: Relay, head: Head) -> str:
        """Store the body of a worker's response for an hour, and return its download link."""
        if self._blobs is None:
            raise Broken(Abort(head.call, NO_BLOBS, 502))
        try:
            return self.link(relay, await self._blobs.write(relay.body(head), seconds=_KEPT_SECONDS))
        except Unavailable as error:  # Avoid 503, which would invite the caller to run the call again.
            raise Broken(Abort(head.call, f"The call ran, but its result cannot be stored. {error}", 502)) from error

    def link(self, relay: Relay, token: str) -> str:
        return f"{self._public_url or origin_of(relay.scope)}{PATH}/{token}/{relay.request_id.decode()}.zip"

    async def size(self, token: str) -> int:
        if self._blobs is None:
            raise NotFound("This server stores no results, because FNPLANE_BLOBS is not set.")
        return await self._blobs.size(token)

    def download(self, token: str, size: int) -> StreamingResponse:
        assert self._blobs
        return StreamingResponse(
            self._blobs.read(token), media_type="application/zip", headers={"content-length": str(size)}
        )
