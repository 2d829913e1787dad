"""Parses a request on the gRPC port: its target, its sticky session, its deadline and its metadata."""

import math
import re
import time
from dataclasses import dataclass

from starlette.requests import cookie_parser

from fnplane_core.errors import Invalid
from fnplane_core.identity import Principal
from fnplane_invocation import requests
from fnplane_invocation.directory import Target
from fnplane_invocation.relay import Relay
from fnplane_invocation.sessions.errors import COOKIE
from fnplane_relay.frames import Headers
from fnplane_relay.headers import target_of

_GRPC = re.compile(rb"application/grpc($|[+;])")
_TIMEOUT = re.compile(rb"(\d{1,8})([HMSmun])")
_UNITS = {b"H": 3600, b"M": 60, b"S": 1, b"m": 1e-3, b"u": 1e-6, b"n": 1e-9}
_MOST_IN_A_TIMEOUT = 10**8 - 1


@dataclass(frozen=True, slots=True)
class Asked:
    """The caller, the target and the sticky session of a request on the gRPC port."""

    caller: Principal
    target: Target
    binding_id: str | None
    """The id of the sticky session to rejoin, if the request names one."""
    by_cookie: bool
    """Whether the request has no `nvcf-reqid` header, so that any session id came from the cookie."""

    @classmethod
    def of(cls, caller: Principal, headers: dict[bytes, bytes]) -> "Asked":
        target = requests.direct_target(headers)
        if target is None:
            raise Invalid("Name the function in function-id, as a UUID.")
        if headers.get(b"function-version-id") and not target.version_id:
            raise Invalid("function-version-id must be a UUID.")
        named = headers.get(b"nvcf-reqid", b"").decode("latin-1")
        id = named or cookie_parser(headers.get(b"cookie", b"").decode("latin-1")).get(COOKIE, "")
        return cls(caller, target, id.lower() or None, by_cookie=not named)

    @property
    def owner(self) -> bytes:
        """The function id and the account that a sticky session must belong to for this request to use it."""
        return f"{self.target.function_id} {self.caller.account}".encode()

    @property
    def may_move(self) -> bool:
        """Whether any version may serve the request, as it names no version and has no `nvcf-reqid`."""
        return self.target.version_id is None and self.by_cookie

    def allows(self, version: str) -> bool:
        return self.target.version_id is None or str(self.target.version_id) == version


def is_grpc(relay: Relay) -> bool:
    return bool(_GRPC.match(relay.headers.get(b"content-type", b"")))


def seconds_left(relay: Relay) -> float | None:
    """Return the seconds left until the request's `grpc-timeout` deadline, or None if it has none."""
    given = _TIMEOUT.fullmatch(relay.headers.get(b"grpc-timeout", b""))
    return int(given[1]) * _UNITS[given[2]] - (time.monotonic() - relay.arrived) if given else None


def metadata(relay: Relay, caller: Principal, binding_id: str) -> Headers:
    """Return the metadata to send to the function.

    This is the caller's metadata without its credential and without headers that it could spoof. `grpc-timeout` is
    reduced by the time that the call has already waited.
    """
    forwarded = requests.forwarded_headers(relay.scope["headers"], target_of(relay.scope), caller, binding_id.encode())
    if relay.route and relay.route.llm:
        forwarded = requests.for_llm(forwarded, relay.route.priority_of(caller.account))
    dropped = {
        b"nvcf-sub",
        b"nvcf-ncaid",
        b"nvcf-client-id",
        *([] if b"content-type" in relay.headers else [b"content-type"]),
    }
    deadline = []
    if (left := seconds_left(relay)) and (milliseconds := max(1, math.ceil(left * 1000))) <= _MOST_IN_A_TIMEOUT:
        dropped.add(b"grpc-timeout")
        deadline.append((b"grpc-timeout", b"%dm" % milliseconds))
    return deadline + [header for header in forwarded if header[0] not in dropped]
