"""The client's methods for calling a function. A call is never retried, so it is never sent twice."""

import json
import math
import re
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from contextlib import aclosing, asynccontextmanager
from os import fsencode
from typing import Any, TypedDict, Unpack

import httpx2 as httpx

from fnplane.client.errors import CallFailed, Error, Forbidden, Invalid, NotFound, TimedOut
from fnplane.client.functions import FunctionMethods
from fnplane.client.models import Answer, Function, Version
from fnplane.client.session import CONNECT_TIMEOUT_SECONDS, error_from_response, path_segment, split_lines

_DEFAULT_TIMEOUT_SECONDS = 300
_MAX_POLL_SECONDS = 3600
_POLL_PAUSE_SECONDS = 0.1
_LARGE_RESULT_PATH = re.compile(r"/v2/nvcf/pexec/results/[\w-][\w.-]*/[\w-]+\.zip$")
_PLATFORM_PROBLEM_TYPE = b'"urn:nv-boot:problem-details:'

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


class CallMethods(FunctionMethods):
    """The client's methods that call a function.

    In each method, a `body` of bytes is sent unchanged, and None sends no body. Any other value is sent as JSON.
    """

    _function_ids: dict[str, str]
    """A cache of function ids by name, so that calling a function by name needs no look-up request each time."""

    async def invoke(self, function: CallTarget, body: Any = None, **options: Unpack[CallOptions]) -> Answer:
        """Call a function and return its whole response. Raises `CallFailed` if the function returns 4xx or 5xx.

        If the call is slow, this method polls for the result. If the response is too large to be returned directly, the
        returned content is a zip file that holds it. Neither applies if the `path` option is given: the first response
        is then returned as it is, even if it is a 202 or a redirect.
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

    @asynccontextmanager
    async def _open_call(
        self, function: CallTarget, body: Any, extra_headers: dict[str, str], options: CallOptions
    ) -> AsyncIterator[tuple[httpx.Response, str | None]]:
        """Send a call, and yield the final response and the call's request id. The response's body is unread.

        After a 202 (still running) response, this method polls for the result. If the control plane redirects to the
        download of a large result, this method follows the redirect.

        The `path` option sends the call to a given URL path of the function. With that option, this method neither
        polls nor follows a redirect.
        """
        seconds = options.get("timeout", _DEFAULT_TIMEOUT_SECONDS)
        deadline, timeout = time.monotonic() + seconds, httpx.Timeout(seconds + 10, connect=CONNECT_TIMEOUT_SECONDS)
        method, path, headers = _build_request(*await self._resolve_target(function), options)
        if not (body is None or isinstance(body, bytes)):
            body, headers["content-type"] = json.dumps(body).encode(), "application/json"
        headers.update(extra_headers | _poll_header(deadline))
        headers.update({fsencode(name): fsencode(value) for name, value in options.get("headers", {}).items()})
        request: dict[str, Any] = {"content": body, "headers": headers}
        request_id = None
        while True:
            async with self._session.open_stream(method, path, timeout=timeout, **request) as response:
                request_id = response.headers.get("nvcf-reqid", request_id)
                if response.is_error:
                    error = await _call_error(response)
                    if isinstance(error, NotFound) and isinstance(function, str):
                        self._function_ids.pop(function, None)
                    raise error
                if (result_path := _large_result_path(response)) and not options.get("path"):
                    method, path, request = "GET", result_path, {"anonymous": True}
                    continue
                if response.status_code != 202 or not request_id or options.get("path"):
                    yield response, request_id
                    return
                options.get("on_progress", lambda _: None)(await _read_response(response, request_id))
            if time.monotonic() >= deadline:
                raise TimedOut(f"The call was still running after {seconds:g} s.", request_id=request_id)
            await self._session.sleep(_POLL_PAUSE_SECONDS)
            method, path = "GET", f"/v2/nvcf/pexec/status/{path_segment(request_id)}"
            request = {"headers": extra_headers | _poll_header(deadline)}

    async def _resolve_target(self, function: CallTarget) -> tuple[str, str | None]:
        """Return the function id and version id to call, given a `Version`, a `Function`, or a name or id.

        The version id is None unless a `Version` is given.
        """
        if isinstance(function, Version):
            return function.function_id, function.id
        if isinstance(function, Function):
            return function.id, None
        if function not in self._function_ids:
            try:
                self._function_ids[function] = await self._function_id(function)
            except Forbidden as error:
                raise Forbidden(f"Give the function's id, as its name cannot be looked up. {error}") from error
        return self._function_ids[function], None


def _build_request(function_id: str, version_id: str | None, options: CallOptions) -> tuple[str, str, httpx.Headers]:
    """Return the HTTP method and path for a call, and any headers that name the function and version."""
    method = options.get("method", "POST").upper()
    if path := options.get("path"):
        headers = {"function-id": function_id} | ({"function-version-id": version_id} if version_id else {})
        # One leading slash, so that the path cannot name another host.
        return method, "/" + path.lstrip("/"), httpx.Headers(headers)
    if method != "POST":
        raise Invalid(f"A {method} needs a path.")
    version = f"/versions/{version_id}" if version_id else ""
    return method, f"/v2/nvcf/pexec/functions/{function_id}{version}", httpx.Headers()


def _large_result_path(response: httpx.Response) -> str | None:
    """Return the download path if a response redirects to a large result that the control plane stored.

    Otherwise return None. Any other redirect comes from the function itself, so the client passes it on to its caller
    unchanged.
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


async def _call_error(response: httpx.Response) -> Error:
    """Return the exception for a call's error response.

    It is `CallFailed` if the error came from the function itself. If the error came from the control plane, the
    exception's class depends on the HTTP status.
    """
    content = await response.aread()
    if "nvcf-reqid" not in response.headers or _PLATFORM_PROBLEM_TYPE in content:
        return error_from_response(response)
    is_problem = response.headers.get("content-type") == "application/problem+json"
    detail = (
        str(error_from_response(response)) if is_problem else response.text[:1000].strip() or response.reason_phrase
    )
    status, request_id = response.status_code, response.headers["nvcf-reqid"]
    failed = CallFailed(f"The call failed with {status}: {detail}", status=status, request_id=request_id)
    failed.content = content
    return failed
