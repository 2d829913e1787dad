"""The blocking client, for code that has no event loop.

It runs the asyncio client's coroutines over a transport that blocks. The coroutines then never suspend, so a single
`next()` runs each to completion, with no event loop and no thread.
"""

import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Generator
from functools import wraps
from typing import Concatenate, ParamSpec, Self, TypeVar, Unpack

import httpx

from fnplane.client.asynchronous import Methods, Options
from fnplane.client.contexts import Context
from fnplane.client.finding import find
from fnplane.client.link import Link, http_options

P = ParamSpec("P")
T = TypeVar("T")


class _Body(httpx.AsyncByteStream):
    def __init__(self, response: httpx.Response) -> None:
        self._response = response

    async def __aiter__(self) -> AsyncIterator[bytes]:
        for chunk in self._response.iter_raw():
            yield chunk

    async def aclose(self) -> None:
        self._response.close()


class _Transport(httpx.AsyncBaseTransport):
    """An async httpx transport that sends with a blocking client, and so never suspends."""

    def __init__(self, context: Context) -> None:
        self._http = httpx.Client(**http_options(context.server, context.ca_file))

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        response = self._http.send(request, stream=True)
        return httpx.Response(response.status_code, headers=response.headers, stream=_Body(response))

    async def aclose(self) -> None:
        self._http.close()


async def _sleep(seconds: float) -> None:
    time.sleep(seconds)  # noqa: ASYNC251  # (There is no event loop to block.)


async def _in_this_thread(work: Callable[[], T]) -> T:
    return work()


def _finish(step: Awaitable[T]) -> T:
    """Run an awaitable that never suspends, and return its result."""
    try:
        next(step.__await__())
    except StopIteration as end:
        result: T = end.value
        return result
    raise RuntimeError("A method of the blocking client waited for an event loop.")


def _blocking(method: Callable[Concatenate[Methods, P], Awaitable[T]]) -> Callable[Concatenate["Client", P], T]:
    """Wrap an async method as a blocking method of `Client`."""

    @wraps(method)
    def call(self: "Client", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return _finish(method(self._methods, *args, **kwargs))

    return call


def _iterating(
    method: Callable[Concatenate[Methods, P], AsyncGenerator[T]],
) -> Callable[Concatenate["Client", P], Generator[T]]:
    """Wrap an async generator method as a blocking generator method of `Client`."""

    @wraps(method)
    def call(self: "Client", /, *args: P.args, **kwargs: P.kwargs) -> Generator[T]:
        items = method(self._methods, *args, **kwargs)
        try:
            while True:
                yield _finish(anext(items))
        except StopAsyncIteration:
            return
        finally:
            _finish(items.aclose())

    return call


class Client:
    """The blocking client for fnplane's API. Threads may share one.

    With no arguments, it finds its control plane and credential in the same way as the `fnplane` command.
    """

    def __init__(self, server: str | None = None, token: str | None = None, **options: Unpack[Options]) -> None:
        self._connect(*find(server, token, **options))

    def _connect(self, name: str | None, context: Context) -> None:
        self._methods = Methods(Link(name, context, _Transport(context), _sleep, _in_this_thread))
        self.server = context.server

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    close = _blocking(Methods.close)
    request = _blocking(Methods.request)
    token = _blocking(Methods.token)
    health = _blocking(Methods.health)

    functions = _blocking(Methods.functions)
    function = _blocking(Methods.function)
    register = _blocking(Methods.register)
    describe = _blocking(Methods.describe)
    update = _blocking(Methods.update)
    delete = _blocking(Methods.delete)
    deploy = _blocking(Methods.deploy)
    deployment = _blocking(Methods.deployment)
    deployments = _blocking(Methods.deployments)
    scale = _blocking(Methods.scale)
    undeploy = _blocking(Methods.undeploy)
    traffic = _blocking(Methods.traffic)
    split_traffic = _blocking(Methods.split_traffic)
    roll_back_traffic = _blocking(Methods.roll_back_traffic)
    stats = _blocking(Methods.stats)

    invoke = _blocking(Methods.invoke)
    stream = _iterating(Methods.stream)
    stream_events = _iterating(Methods.stream_events)

    launch = _blocking(Methods.launch)
    tasks = _blocking(Methods.tasks)
    task = _blocking(Methods.task)
    cancel_task = _blocking(Methods.cancel_task)
    delete_task = _blocking(Methods.delete_task)
    results = _blocking(Methods.results)
    download = _iterating(Methods.download)
    events = _blocking(Methods.events)
    logs = _iterating(Methods.logs)
    set_secrets = _blocking(Methods.set_secrets)

    caller = _blocking(Methods.caller)
    usage = _blocking(Methods.usage)
    instance_types = _blocking(Methods.instance_types)
    create_key = _blocking(Methods.create_key)
    keys = _blocking(Methods.keys)
    revoke_key = _blocking(Methods.revoke_key)
    clusters = _blocking(Methods.clusters)
    open_cluster = _blocking(Methods.open_cluster)
    delete_cluster = _blocking(Methods.delete_cluster)
    cluster_offers = _blocking(Methods.cluster_offers)
    accept_cluster = _blocking(Methods.accept_cluster)
    withdraw_from_cluster = _blocking(Methods.withdraw_from_cluster)
    accounts = _blocking(Methods.accounts)
    create_account = _blocking(Methods.create_account)
    update_account = _blocking(Methods.update_account)
    delete_account = _blocking(Methods.delete_account)


def client_of(name: str | None, context: Context) -> Client:
    """Return a client for exactly this context, ignoring the `FNPLANE_` environment variables."""
    client = Client.__new__(Client)
    client._connect(name, context)
    return client
