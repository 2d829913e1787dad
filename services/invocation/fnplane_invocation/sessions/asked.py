"""What a request on the gRPC port asks for."""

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
    caller: Principal
    target: Target
    binding_id: str | None
    """The binding to rejoin."""
    by_cookie: bool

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
        return f"{self.target.function_id} {self.caller.account}".encode()

    @property
    def may_move(self) -> bool:
        """It names neither a version nor, in nvcf-reqid, a binding."""
        return self.target.version_id is None and self.by_cookie

    def allows(self, version: str) -> bool:
        return self.target.version_id is None or str(self.target.version_id) == version


def is_grpc(relay: Relay) -> bool:
    return bool(_GRPC.match(relay.headers.get(b"content-type", b"")))


def seconds_left(relay: Relay) -> float | None:
    """Of a gRPC call's deadline."""
    given = _TIMEOUT.fullmatch(relay.headers.get(b"grpc-timeout", b""))
    return int(given[1]) * _UNITS[given[2]] - (time.monotonic() - relay.arrived) if given else None


def metadata(relay: Relay, caller: Principal, binding_id: str) -> Headers:
    """The caller's own, less its credential and what it could forge, with the time that it has waited taken off."""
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
