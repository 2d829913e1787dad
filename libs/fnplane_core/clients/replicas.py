"""The transport between services in separate processes."""

from collections import deque
from collections.abc import Iterable

import httpx


class Replicas(httpx.AsyncBaseTransport):
    """Sends to each replica of one service in turn, and to the next if one cannot be reached or hangs up.

    What services ask of each other is safe to repeat.
    """

    def __init__(self, urls: Iterable[str], network: httpx.AsyncBaseTransport) -> None:
        self._urls = deque(map(httpx.URL, urls))
        self._network = network

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        self._urls.rotate()
        # The first again at the end: its failure may have been an old connection, or one of several behind one name.
        *first_tries, last_try = [*self._urls, self._urls[0]]
        for url in first_tries:
            try:
                return await self._send(request, url)
            except (httpx.NetworkError, httpx.RemoteProtocolError, httpx.ConnectTimeout):
                continue
        return await self._send(request, last_try)

    async def _send(self, request: httpx.Request, url: httpx.URL) -> httpx.Response:
        request.url = url.copy_with(raw_path=request.url.raw_path)
        request.headers["host"] = url.netloc.decode()
        return await self._network.handle_async_request(request)
