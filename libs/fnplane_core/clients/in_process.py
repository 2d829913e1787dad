"""The httpx transports between services, both within one process and across replicas on the network."""

import httpx
from starlette.types import ASGIApp


class InProcess(httpx.AsyncBaseTransport):
    """An httpx transport that calls a service's ASGI app directly. The URL's host selects the app from `apps`."""

    def __init__(self) -> None:
        self.apps: dict[str, ASGIApp] = {}

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        app = self.apps.get(request.url.host)
        if app is None:
            raise httpx.ConnectError("it is not running")
        return await httpx.ASGITransport(app).handle_async_request(request)
