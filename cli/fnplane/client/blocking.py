"""The blocking client, for code that has no event loop.

It reuses the asyncio client's coroutines, but gives them an HTTP transport that blocks instead of awaiting. The
coroutines therefore never suspend. So a single `next()` call runs a coroutine to completion, with no event loop and no
thread.
"""

import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Generator
from functools import wraps
from os import PathLike
from typing import Any, Concatenate, ParamSpec, Self, TypeVar, Unpack, overload

import httpx2 as httpx

from fnplane.client.asynchronous import ApiMethods, ClientOptions
from fnplane.client.config import resolve_context
from fnplane.client.contexts import Context
from fnplane.client.http import http_options
from fnplane.client.models import Deployment, Json, Version
from fnplane.client.rollouts import DeployOptions, Rollout
from fnplane.client.session import ApiSession

P = ParamSpec("P")
T = TypeVar("T")


class _BlockingStream(httpx.AsyncByteStream):
    def __init__(self, response: httpx.Response) -> None:
        self._response = response

    async def __aiter__(self) -> AsyncIterator[bytes]:
        for chunk in self._response.iter_raw():
            yield chunk

    async def aclose(self) -> None:
        self._response.close()


class _BlockingTransport(httpx.AsyncBaseTransport):
    """An httpx transport with an async interface that sends each request with a blocking HTTP client.

    Awaiting it never suspends, so it works without an event loop.
    """

    def __init__(self, context: Context) -> None:
        self._http = httpx.Client(**http_options(context.server, context.ca_file))

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        response = self._http.send(request, stream=True)
        return httpx.Response(response.status_code, headers=response.headers, stream=_BlockingStream(response))

    async def aclose(self) -> None:
        self._http.close()


async def _sleep(seconds: float) -> None:
    time.sleep(seconds)  # noqa: ASYNC251  # (There is no event loop to block.)


async def _run_inline(work: Callable[[], T]) -> T:
    return work()


def _run_sync(awaitable: Awaitable[T]) -> T:
    """Run an awaitable without an event loop, and return its result. Raise `RuntimeError` if it suspends."""
    try:
        next(awaitable.__await__())
    except StopIteration as stop:
        result: T = stop.value
        return result
    raise RuntimeError("A method of the blocking client waited for an event loop.")


def _blocking(method: Callable[Concatenate[ApiMethods, P], Awaitable[T]]) -> Callable[Concatenate["Client", P], T]:
    """Wrap an async method as a blocking method of `Client`."""

    @wraps(method)
    def call(self: "Client", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return _run_sync(method(self._methods, *args, **kwargs))

    return call


def _blocking_generator(
    method: Callable[Concatenate[ApiMethods, P], AsyncGenerator[T]],
) -> Callable[Concatenate["Client", P], Generator[T]]:
    """Wrap an async generator method as a blocking generator method of `Client`."""

    @wraps(method)
    def call(self: "Client", /, *args: P.args, **kwargs: P.kwargs) -> Generator[T]:
        items = method(self._methods, *args, **kwargs)
        try:
            while True:
                yield _run_sync(anext(items))
        except StopAsyncIteration:
            return
        finally:
            _run_sync(items.aclose())

    return call


class Client:
    """The blocking client for fnplane's API. Threads may share one.

    With no arguments, it finds its control plane and credential in the same way as the `fnplane` command.
    """

    def __init__(self, server: str | None = None, token: str | None = None, **options: Unpack[ClientOptions]) -> None:
        self._connect(*resolve_context(server, token, **options))

    def _connect(self, name: str | None, context: Context) -> None:
        self._methods = ApiMethods(ApiSession(name, context, _BlockingTransport(context), _sleep, _run_inline))
        self.server = context.server

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    close = _blocking(ApiMethods.close)
    request = _blocking(ApiMethods.request)
    token = _blocking(ApiMethods.token)
    health = _blocking(ApiMethods.health)

    functions = _blocking(ApiMethods.functions)
    function = _blocking(ApiMethods.function)
    summary = _blocking(ApiMethods.summary)
    summaries = _blocking(ApiMethods.summaries)
    register = _blocking(ApiMethods.register)
    describe = _blocking(ApiMethods.describe)
    update = _blocking(ApiMethods.update)
    delete = _blocking(ApiMethods.delete)
    deployment = _blocking(ApiMethods.deployment)
    deployments = _blocking(ApiMethods.deployments)
    scale = _blocking(ApiMethods.scale)
    undeploy = _blocking(ApiMethods.undeploy)
    traffic = _blocking(ApiMethods.traffic)
    split_traffic = _blocking(ApiMethods.split_traffic)
    roll_back_traffic = _blocking(ApiMethods.roll_back_traffic)
    stats = _blocking(ApiMethods.stats)

    @overload
    def deploy(self, version: Version, *specifications: Json, keep_image: bool = False) -> Deployment: ...
    @overload
    def deploy(self, folder: str | PathLike[str], /, **options: Unpack[DeployOptions]) -> Rollout: ...
    @wraps(ApiMethods.deploy)
    def deploy(self, *args: Any, **options: Any) -> Any:
        return _run_sync(self._methods.deploy(*args, **options))

    rollback = _blocking(ApiMethods.rollback)
    plan_rollout = _blocking(ApiMethods.plan_rollout)
    start_rollout = _blocking(ApiMethods.start_rollout)
    wait_for_rollout = _blocking(ApiMethods.wait_for_rollout)
    rollout = _blocking(ApiMethods.rollout)
    rollouts = _blocking(ApiMethods.rollouts)
    promote_rollout = _blocking(ApiMethods.promote_rollout)
    abandon_rollout = _blocking(ApiMethods.abandon_rollout)
    needed_versions = _blocking(ApiMethods.needed_versions)

    invoke = _blocking(ApiMethods.invoke)
    browser_link = _blocking(ApiMethods.browser_link)
    stream = _blocking_generator(ApiMethods.stream)
    stream_events = _blocking_generator(ApiMethods.stream_events)

    sharing = _blocking(ApiMethods.sharing)
    share = _blocking(ApiMethods.share)
    unshare = _blocking(ApiMethods.unshare)

    launch = _blocking(ApiMethods.launch)
    tasks = _blocking(ApiMethods.tasks)
    task = _blocking(ApiMethods.task)
    cancel_task = _blocking(ApiMethods.cancel_task)
    delete_task = _blocking(ApiMethods.delete_task)
    results = _blocking(ApiMethods.results)
    download = _blocking_generator(ApiMethods.download)
    events = _blocking(ApiMethods.events)
    logs = _blocking_generator(ApiMethods.logs)

    secrets = _blocking(ApiMethods.secrets)
    secret_names = _blocking(ApiMethods.secret_names)
    set_secrets = _blocking(ApiMethods.set_secrets)
    unset_secret = _blocking(ApiMethods.unset_secret)

    begin_upload = _blocking(ApiMethods.begin_upload)
    upload_chunk = _blocking(ApiMethods.upload_chunk)
    finish_upload = _blocking(ApiMethods.finish_upload)
    download_chunk = _blocking(ApiMethods.download_chunk)
    storage = _blocking(ApiMethods.storage)
    prune = _blocking(ApiMethods.prune)

    registry_credentials = _blocking(ApiMethods.registry_credentials)
    save_registry_credential = _blocking(ApiMethods.save_registry_credential)
    delete_registry_credential = _blocking(ApiMethods.delete_registry_credential)

    caller = _blocking(ApiMethods.caller)
    usage = _blocking(ApiMethods.usage)
    instance_types = _blocking(ApiMethods.instance_types)
    create_key = _blocking(ApiMethods.create_key)
    keys = _blocking(ApiMethods.keys)
    revoke_key = _blocking(ApiMethods.revoke_key)
    clusters = _blocking(ApiMethods.clusters)
    open_cluster = _blocking(ApiMethods.open_cluster)
    delete_cluster = _blocking(ApiMethods.delete_cluster)
    cluster_offers = _blocking(ApiMethods.cluster_offers)
    accept_cluster = _blocking(ApiMethods.accept_cluster)
    withdraw_from_cluster = _blocking(ApiMethods.withdraw_from_cluster)
    accounts = _blocking(ApiMethods.accounts)
    create_account = _blocking(ApiMethods.create_account)
    update_account = _blocking(ApiMethods.update_account)
    delete_account = _blocking(ApiMethods.delete_account)


def client_for_context(name: str | None, context: Context) -> Client:
    """Return a client that uses exactly the server and credential in `context`, a saved login.

    The `FNPLANE_` environment variables, which normally override a saved login, are ignored.
    """
    client = Client.__new__(Client)
    client._connect(name, context)
    return client
