"""Parses a request on the gRPC port: the function to call, its sticky session, its deadline and its metadata."""

import math
import re
import time
from dataclasses import dataclass

from starlette.requests import cookie_parser
from starlette.types import Scope

from fnplane_contracts.errors import Invalid
from fnplane_core.identity import Principal
from fnplane_core.server.proxies import caller_headers
from fnplane_invocation.pipeline import requests
from fnplane_invocation.pipeline.context import RequestContext
from fnplane_invocation.pipeline.names import NamedTarget
from fnplane_invocation.pipeline.route_table import CallTarget
from fnplane_relay.protocol.frames import Headers
from fnplane_relay.protocol.headers import request_target

SESSION_COOKIE = "nvcf-request-id"

_GRPC_CONTENT_TYPE = re.compile(rb"application/grpc($|[+;])")
_TIMEOUT = re.compile(rb"(\d{1,8})([HMSmun])")
_TIMEOUT_UNITS = {b"H": 3600, b"M": 60, b"S": 1, b"m": 1e-3, b"u": 1e-6, b"n": 1e-9}
_MAX_TIMEOUT_VALUE = 10**8 - 1


@dataclass(frozen=True, slots=True)
class GrpcRequest:
    """A parsed request on the gRPC port: who is calling, which function, and in which sticky session."""

    caller: Principal
    target: CallTarget
    session_id: str | None
    """The id of the sticky session to rejoin, if the request names one."""
    by_cookie: bool
    """Whether the request has no `nvcf-reqid` header that names a sticky session.

    The request then either names its session in a cookie, or names no session at all.
    """

    @classmethod
    def parse(cls, caller: Principal, target: CallTarget, headers: dict[bytes, bytes]) -> "GrpcRequest":
        if headers.get(b"function-version-id") and not target.version_id:
            raise Invalid("function-version-id must be a UUID.")
        header_id = headers.get(b"nvcf-reqid", b"").decode("latin-1")
        session_id = header_id or cookie_parser(headers.get(b"cookie", b"").decode("latin-1")).get(SESSION_COOKIE, "")
        return cls(caller, target, session_id.lower() or None, by_cookie=not header_id)

    @property
    def owner(self) -> bytes:
        """The id of the function that the request calls and the caller's account, joined into one key.

        Each sticky session records the key of the request that opened it. A later request may use the session only if
        it has the same key.
        """
        return f"{self.target.function_id} {self.caller.account}".encode()

    @property
    def may_move(self) -> bool:
        """Whether any version of the function may serve the request.

        That is the case if the request names no version, and does not ask for a sticky session in the `nvcf-reqid`
        header.
        """
        return self.target.version_id is None and self.by_cookie

    def allows_version(self, version: str) -> bool:
        return self.target.version_id is None or str(self.target.version_id) == version


def addressed_function(context: RequestContext) -> tuple[CallTarget | NamedTarget, Scope]:
    """Return the function that a request addresses, and the request as it should reach that function.

    Most gRPC clients cannot put `/f/NAME` in front of a method's path, so this port also reads `function-name`.
    """
    if call := requests.direct_call(context.scope, context.headers):
        return call
    if (name := context.headers.get(b"function-name")) and not context.headers.get(b"function-id"):
        return requests.named_target(name.decode("latin-1"), context.headers), context.scope
    raise Invalid("Name the function in function-id, as a UUID, or in function-name.")


def is_grpc(context: RequestContext) -> bool:
    return bool(_GRPC_CONTENT_TYPE.match(context.headers.get(b"content-type", b"")))


def seconds_left(context: RequestContext) -> float | None:
    """Return the seconds left until the request's `grpc-timeout` deadline, or None if it has none."""
    match = _TIMEOUT.fullmatch(context.headers.get(b"grpc-timeout", b""))
    return int(match[1]) * _TIMEOUT_UNITS[match[2]] - (time.monotonic() - context.arrived) if match else None


def forwarded_metadata(context: RequestContext, session_id: str) -> Headers:
    """Return the gRPC metadata (request headers) to send to the function.

    This is the caller's metadata, without the caller's credential and without headers that only the platform may set.
    The sticky session's id is added as `nvcf-reqid`. Unlike on the main HTTP port, no header names the account.
    `grpc-timeout` is reduced by the time that the call has already waited.
    """
    headers = requests.forwarded_headers(context.scope["headers"], request_target(context.scope))
    if context.route and context.route.llm:
        headers = requests.llm_headers(headers, context.route.priority_of(context.account))
    if (remaining := seconds_left(context)) and (
        milliseconds := max(1, math.ceil(remaining * 1000))
    ) <= _MAX_TIMEOUT_VALUE:
        headers = [(b"grpc-timeout", b"%dm" % milliseconds), *(it for it in headers if it[0] != b"grpc-timeout")]
    return [*headers, *caller_headers(context.scope), (b"nvcf-reqid", session_id.encode())]
