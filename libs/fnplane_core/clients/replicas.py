"""The transport between services in separate processes."""

import time
from collections import deque
from collections.abc import Callable, Iterable

import httpx

_SHUNNED_SECONDS = 10


class Replicas(httpx.AsyncBaseTransport):
    """Sends to each replica of one service in turn, and to the next if one cannot be reached or hangs up.

    What services ask of each other is safe to repeat. A replica that has timed out may be frozen or cut off, so until
    it answers it is the first choice of only one request now and then.
    """

    def __init__(
        self, urls: Iterable[str], network: httpx.AsyncBaseTransport, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._urls = deque(map(httpx.URL, urls))
        self._network = network
        self._clock = clock
        self._shunned_until: dict[httpx.URL, float] = {}

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        self._urls.rotate()
        now = self._clock()
        urls = sorted(self._urls, key=lambda url: self._shunned_until.get(url, now) > now)
        # The first again at the end: its failure may have been an old connection, or one of several behind one name.
        *first_tries, last_try = [*urls, urls[0]]
        for url in first_tries:
            try:
                return await self._send(request, url)
            except (httpx.NetworkError, httpx.RemoteProtocolError, httpx.ConnectTimeout):
                continue
        return await self._send(request, last_try)

    async def _send(self, request: httpx.Request, url: httpx.URL) -> httpx.Response:
        request.url = url.copy_with(raw_path=request.url.raw_path)
        request.headers["host"] = url.netloc.decode()
        if url in self._shunned_until:
            self._shun(url)
        try:
            response = await self._network.handle_async_request(request)
        except httpx.TimeoutException:
            self._shun(url)
            raise
        self._shunned_until.pop(url, None)
        return response

    def _shun(self, url: httpx.URL) -> None:
        self._shunned_until[url] = self._clock() + _SHUNNED_SECONDS
