"""The client's methods for calling a function. A call is never retried, so it is never sent twice."""

import json
import math
import re
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from contextlib import aclosing, asynccontextmanager
from os import fsencode
from typing import Any, NamedTuple, TypedDict, Unpack
from urllib.parse import urlencode

import httpx2 as httpx

from fnplane.client import redirects
from fnplane.client.call_errors import call_error
from fnplane.client.errors import Error, Forbidden, Invalid, NotFound, TimedOut
from fnplane.client.functions import FunctionMethods
from fnplane.client.lookup import is_uuid
from fnplane.client.models import Answer, Function, Version
from fnplane.client.session import CONNECT_TIMEOUT_SECONDS, path_segment, split_lines
from fnplane_contracts.services import FUNCTION_ORIGIN_PATH, SIGN_IN_PATH

_DEFAULT_TIMEOUT_SECONDS = 300
_BROWSER_SECONDS = 12 * 3600
_MAX_POLL_SECONDS = 3600
_POLL_PAUSE_SECONDS = 0.1
_LARGE_RESULT_PATH = re.compile(r"/v2/nvcf/pexec/results/[\w-][\w.-]*/[\w-]+\.zip$")

CallTarget = Function | Version | str


class CallOptions(TypedDict, total=False):
    """The keyword arguments of `invoke`, `stream` and `stream_events`."""

    path: str | None
    """A path on the function's server, with any query string, to call instead of its default path.

    The default path is the `inferenceUrl` in the function's definition.
    """
    method: str
    """The HTTP method. For any method other than POST, the `path` option must be given too."""
    headers: Mapping[str, str]
    """Extra request headers."""
    timeout: float
    """The timeout in seconds. The default is 300.

    It limits the wait for the response to start, including any queueing and cold start. After that, each wait for the
    next chunk of the response is limited to the timeout plus 10 seconds. The total time to read the response is not
    limited.
    """
    on_progress: Callable[[Answer], None]
    """A callback for slow calls. It receives each 202 (still running) response while the client polls."""
    follow_redirects: bool
    """Whether to follow the function's redirects to its other paths. The default is True, unless `path` is given.

    Any other redirect then raises `CallFailed`. If this is False, every redirect is returned as the response.
    """


class _CallRequest(NamedTuple):
    method: str
    path: str
    body: bytes | None
    headers: httpx.Headers
    poll_headers: dict[str, str]
    is_direct: bool


class CallMethods(FunctionMethods):
    """The client's methods that call a function.

    In each method, a `body` of bytes is sent unchanged, and None sends no body. Any other value is sent as JSON.
    """

    _function_ids: dict[str, str]
    """A cache of function ids by name, so that calling a function by name needs no look-up request each time."""

    async def invoke(self, function: CallTarget, body: Any = None, **options: Unpack[CallOptions]) -> Answer:
        """Call a function and return its whole response. Raises `CallFailed` if the function returns 4xx or 5xx.

        If the call is slow, this method polls for the result. If the response is too large to be returned directly, the
        returned content is a zip file that holds it. Neither applies if the `path` option is given: a 202 is then
        returned as it is.
        """
        async with self._open_call(function, body, {}, options) as (response, request_id):
            return await _read_response(response, request_id)

    async def stream(
        self, function: CallTarget, body: Any = None, **options: Unpack[CallOptions]
    ) -> AsyncGenerator[bytes]:
        """Call a function and yield the response's bytes as they arrive. Closing the generator cancels the call."""
        async with self._open_call(function, body, {"accept": "text/event-stream"}, options) as (response, _):
            async for chunk in response.aiter_bytes():
                yield chunk

    async def stream_events(
        self, function: CallTarget, body: Any = None, **options: Unpack[CallOptions]
    ) -> AsyncGenerator[str]:
        """Call a function and yield the data of each server-sent event."""
        data: list[bytes] = []
        async with aclosing(self.stream(function, body, **options)) as chunks:
            async for line in split_lines(chunks):
                name, _, value = line.partition(b":")
                if name == b"data":
                    data.append(value.removeprefix(b" "))
                elif data and not line:
                    yield b"\n".join(data).decode(errors="replace")
                    data = []

    async def browser_link(self, function: CallTarget, path: str = "/") -> str:
        """Return a link that signs a browser in to a function, and then opens `path` on the function's own host.

        Whoever has the link can call that function as you, for 12 hours or until your credential stops working.
        """
        function_id, version_id = await self._resolve_target(function)
        template = (await self._session.request_json("GET", FUNCTION_ORIGIN_PATH))["template"]
        functions = [{"functionId": function_id, "functionVersionId": version_id}]
        request = {"clientId": "browser", "expiresIn": _BROWSER_SECONDS, "functions": functions}
        token = (await self._session.request_json("POST", "/v2/nvcf/tokens/functions", json=request))["access_token"]
        fragment = urlencode({"next": path, "token": token})
        return f"{template.replace('{functionId}', function_id)}{SIGN_IN_PATH}#{fragment}"

    @asynccontextmanager
    async def _open_call(
        self, function: CallTarget, body: Any, extra_headers: dict[str, str], options: CallOptions
    ) -> AsyncIterator[tuple[httpx.Response, str | None]]:
        """Send a call, and yield the final response and the call's request id. The response's body is unread.

        A redirect within the function is followed with a direct call to the new path.
        """
        deadline = time.monotonic() + options.get("timeout", _DEFAULT_TIMEOUT_SECONDS)
        method, path = options.get("method", "POST").upper(), options.get("path")
        follows_redirects = options.get("follow_redirects", not path)
        if method != "POST" and not path:
            raise Invalid(f"A {method} needs a path.")
        ids, headers, sent = await self._resolve_target(function), httpx.Headers(extra_headers), []
        if not (body is None or isinstance(body, bytes)):
            body, headers["content-type"] = json.dumps(body).encode(), "application/json"
        headers.update({fsencode(name): fsencode(value) for name, value in options.get("headers", {}).items()})
        try:
            while True:
                sent.append((method, path or ""))
                url, routing_headers = _address(*ids, path)
                request_headers = httpx.Headers(routing_headers | _poll_header(deadline))
                request_headers.update(headers)
                request = _CallRequest(method, url, body, request_headers, extra_headers, is_direct=bool(path))
                async with self._send_and_poll(request, deadline, options) as (response, request_id):
                    if not (redirects.is_redirect(response) and follows_redirects):
                        yield response, request_id
                        return
                    await response.aread()
                    method, path = redirects.next_request(response, method, sent)
                if method != sent[-1][0]:
                    body = None
                    headers = httpx.Headers([it for it in headers.raw if not it[0].lower().startswith(b"content-")])
        except NotFound:
            if isinstance(function, str):
                self._function_ids.pop(function, None)
            raise

    @asynccontextmanager
    async def _send_and_poll(
        self, call: _CallRequest, deadline: float, options: CallOptions
    ) -> AsyncIterator[tuple[httpx.Response, str | None]]:
        """Send one request to a function, and yield the final response and the request id.

        Unless it is a direct call, this method polls for the result after a 202 (still running) response, and follows
        the control plane's redirect to a large result.
        """
        seconds = options.get("timeout", _DEFAULT_TIMEOUT_SECONDS)
        timeout = httpx.Timeout(seconds + 10, connect=CONNECT_TIMEOUT_SECONDS)
        method, path, request_id = call.method, call.path, None
        request: dict[str, Any] = {"content": call.body, "headers": call.headers}
        try:
            while True:
                async with self._session.open_stream(
                    method, path, timeout=timeout, retry_429=False, **request
                ) as response:
                    request_id = response.headers.get("nvcf-reqid", request_id)
                    if response.is_error:
                        await response.aread()
                        raise call_error(response)
                    if (result_path := _large_result_path(response)) and not call.is_direct:
                        method, path, request = "GET", result_path, {"anonymous": True}
                        continue
                    if response.status_code != 202 or not request_id or call.is_direct:
                        yield response, request_id
                        return
                    options.get("on_progress", lambda _: None)(await _read_response(response, request_id))
                if time.monotonic() >= deadline:
                    raise TimedOut(f"The call was still running after {seconds:g} s.")
                await self._session.sleep(_POLL_PAUSE_SECONDS)
                method, path = "GET", f"/v2/nvcf/pexec/status/{path_segment(request_id)}"
                request = {"headers": call.poll_headers | _poll_header(deadline)}
        except Error as error:
            error.request_id = error.request_id or request_id
            raise

    async def _resolve_target(self, function: CallTarget) -> tuple[str, str | None]:
        """Return the function id and version id to call, given a `Version`, a `Function`, or a name or id.

        The version id is None unless a `Version` is given.
        """
        if isinstance(function, Version):
            return function.function_id, function.id
        if isinstance(function, Function):
            return function.id, None
        if not (function_id := function if is_uuid(function) else self._function_ids.get(function)):
            function_id = self._function_ids[function] = await self._id_to_call(function)
        return function_id, None

    async def _id_to_call(self, name: str) -> str:
        """Return the id of the function that `/f/NAME` would call, or else of the one whose id starts with `name`.

        The first needs only the scope `invoke_function`.
        """
        account = self._session.context.account
        qualified = f"{name}@{account}" if account and "@" not in name else name
        try:
            resolved = await self._session.request_json("GET", f"/v2/nvcf/pexec/names/{path_segment(qualified)}")
            return str(resolved["functionId"])
        except (NotFound, Forbidden) as error:
            try:
                return (await self.function(name)).id
            except Forbidden:
                raise error from None


def _address(function_id: str, version_id: str | None, path: str | None) -> tuple[str, dict[str, str]]:
    """Return the URL path for a call, and any headers that name the function and version."""
    if path:
        headers = {"function-id": function_id} | ({"function-version-id": version_id} if version_id else {})
        return "/" + path.lstrip("/"), headers  # One leading slash, so that the path cannot name another host.
    version = f"/versions/{version_id}" if version_id else ""
    return f"/v2/nvcf/pexec/functions/{function_id}{version}", {}


def _large_result_path(response: httpx.Response) -> str | None:
    """Return the download path if a response redirects to a large result that the control plane stored.

    Otherwise return None. Any other redirect comes from the function itself.
    """
    match = _LARGE_RESULT_PATH.search(response.headers.get("location", "")) if response.status_code == 302 else None
    return match[0] if match else None


def _poll_header(deadline: float) -> dict[str, str]:
    """Return the header that tells the server how long to wait for a call's result before it responds with 202.

    The wait is the time left until `deadline`, from 1 second up to `_MAX_POLL_SECONDS`.
    """
    return {"nvcf-poll-seconds": str(max(1, math.ceil(min(deadline - time.monotonic(), _MAX_POLL_SECONDS))))}


async def _read_response(response: httpx.Response, request_id: str | None) -> Answer:
    return Answer(response.status_code, response.headers, await response.aread(), request_id)
