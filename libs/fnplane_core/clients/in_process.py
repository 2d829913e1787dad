"""The transport between services that share a process."""

import httpx
from starlette.types import ASGIApp


class InProcess(httpx.AsyncBaseTransport):
    def __init__(self) -> None:
        self.apps: dict[str, ASGIApp] = {}

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        app = self.apps.get(request.url.host)
        if app is None:
            raise httpx.ConnectError("it is not running")
        return await httpx.ASGITransport(app).handle_async_request(request)
