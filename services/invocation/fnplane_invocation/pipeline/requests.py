"""Reads the headers and path of a request that calls a function.

This module finds which function the request calls, and parses NVCF's request options, such as how long to wait for a
result. It also decides which headers the function receives.
"""

from collections.abc import Iterable
from functools import lru_cache
from urllib.parse import quote, unquote
from uuid import UUID

from starlette.types import Scope

from fnplane_contracts.errors import HeadersTooLarge, Invalid
from fnplane_contracts.services import NAMED_CALL_PREFIX
from fnplane_core.identity import Principal
from fnplane_core.server.proxies import ADDRESS_HEADERS, FORWARDED_PREFIX
from fnplane_invocation.pipeline.cookies import without_platform_cookies
from fnplane_invocation.pipeline.names import NamedTarget
from fnplane_invocation.pipeline.route_table import CallTarget
from fnplane_relay.protocol.frames import MAX_HEADER_BYTES, Headers
from fnplane_relay.protocol.headers import HOP_BY_HOP, without_connection_options

DEFAULT_POLL_SECONDS = 60
MAX_POLL_SECONDS = 3600
PASS_THROUGH_HEADER = (b"nvcf-feature-disable-worker-compatibility", b"true")

_SET_BY_PLATFORM = b"""
    nvcf-reqid nvcf-sub nvcf-ncaid nvcf-function-id nvcf-function-version-id nvcf-function-name nvcf-large-output-dir
    nvcf-asset-dir nvcf-function-asset-ids nvcf-max-response-size-bytes nvcf-backend nvcf-instancetype nvcf-region
    nvcf-env nvcf-nspectid nvcf-invocation-region nvcf-poll-seconds nvcf-feature-disable-worker-compatibility
    nvcf-client-id
""".split()
_DROPPED_HEADERS = HOP_BY_HOP | {b"authorization", b"host", b"expect", *_SET_BY_PLATFORM, *ADDRESS_HEADERS}
_FILTERED_HEADERS = _DROPPED_HEADERS | {b"cookie"}
_UNDERSCORE = ord("_")
_FORWARDED_LENGTH = len(FORWARDED_PREFIX)
_MAX_ASSETS = 100
_LLM_ROUTER_HEADERS = frozenset(
    b"x-routing-key x-model x-input-tokens x-routing-method x-cache-affinity-key x-priority".split()
)
_NAMED_PREFIX = NAMED_CALL_PREFIX.encode()
_PRINTABLE_ASCII = "".join(map(chr, range(0x20, 0x7F)))


@lru_cache(4096)
def parse_uuid(text: bytes) -> UUID | None:
    try:
        return UUID(text.decode()) if len(text) == 36 else None
    except ValueError:
        return None


def direct_target(headers: dict[bytes, bytes]) -> CallTarget | None:
    """Return the function, and any version, that a request names in its headers, or None if it names none.

    The ids come from the `function-id` and `function-version-id` headers. Without `function-id`, they come from a host
    name of the form `[<version>.]<function>.<anything>`, but `function-version-id` still takes precedence. A header
    that is not a UUID is treated as absent.
    """
    get = headers.get
    return _direct_target(get(b"function-id", b"")[:37], get(b"function-version-id", b"")[:37], get(b"host", b"")[:73])


@lru_cache(4096)
def _direct_target(function: bytes, version: bytes, host: bytes) -> CallTarget | None:
    function_id, version_id = parse_uuid(function), parse_uuid(version)
    if function_id:
        return CallTarget(function_id, version_id)
    first, second = parse_uuid(host[:36]), parse_uuid(host[37:73])
    if first is None:
        return None
    return CallTarget(second, version_id or first) if second else CallTarget(first, version_id)


def direct_call(scope: Scope, headers: dict[bytes, bytes]) -> tuple[CallTarget | NamedTarget, Scope] | None:
    """Return the function that a direct call addresses, and the request as it should reach that function.

    Return None if the request is not a direct call. An id in the headers or the host name comes first, and the whole
    path is then the function's own. Otherwise, `/f/NAME` is taken off the path, and the rest stays as it was sent.
    """
    if target := direct_target(headers):
        return target, scope
    if not scope["raw_path"].startswith(_NAMED_PREFIX):
        return None
    name, _, path = scope["raw_path"].removeprefix(_NAMED_PREFIX).partition(b"/")
    return named_target(unquote(name), headers), {**scope, "raw_path": b"/" + path}


def named_target(name: str, headers: dict[bytes, bytes]) -> NamedTarget:
    """Return the target of a call to the function `name`, with any version in the `function-version-id` header."""
    return NamedTarget(name, parse_uuid(headers.get(b"function-version-id", b"")[:37]))


def poll_seconds(headers: dict[bytes, bytes], default: int = DEFAULT_POLL_SECONDS) -> int:
    """Return the seconds that a request may wait for its response, from its NVCF-POLL-SECONDS header.

    Return `default` if the header is absent. A value of 0 is treated as 1. Raises `Invalid` if the value is malformed
    or too large.
    """
    value = headers.get(b"nvcf-poll-seconds")
    if value is None:
        return default
    if not value.isdigit() or len(value) > 9 or int(value) > MAX_POLL_SECONDS:
        raise Invalid(f"NVCF-POLL-SECONDS must be a whole number from 0 to {MAX_POLL_SECONDS}.")
    return max(1, int(value))


def asset_ids(references: Iterable[bytes]) -> list[UUID]:
    """Parse the ids of the input assets (files uploaded beforehand) that a call lists, and drop duplicates.

    Raises `Invalid` if an id is not a UUID, or if there are too many.
    """
    ids = dict.fromkeys(parse_uuid(reference.strip()[:37]) for reference in references if reference.strip())
    if None in ids:
        raise Invalid("The input asset references must be UUIDs.")
    if len(ids) > _MAX_ASSETS:
        raise Invalid(f"A call can have at most {_MAX_ASSETS} input asset references.")
    return [id for id in ids if id]


def forwarded_headers(client_headers: Headers, path: bytes) -> Headers:
    """Return the client's headers that a function may get: not its credentials, nor those that only fnplane sets.

    Raises `HeadersTooLarge` if they and `path` (with the query) together exceed `MAX_HEADER_BYTES`.
    """
    headers, size, connection_options = [], len(path), b""
    for header in client_headers:
        name, value = header
        # Many servers treat an underscore as a hyphen, which would let a caller spoof the identity headers.
        spelling = name.replace(b"_", b"-") if _UNDERSCORE in name else name
        if spelling not in _FILTERED_HEADERS and spelling[:_FORWARDED_LENGTH] != FORWARDED_PREFIX:
            headers.append(header)
            size += len(name) + len(value) + 4
        elif name == b"cookie":
            headers += without_platform_cookies([header]) if b"fnplane" in value else [header]
            size += len(name) + len(value) + 4
        elif name == b"connection" and value != b"keep-alive":
            connection_options += b"," + value
    if size + len(connection_options) > MAX_HEADER_BYTES:
        raise HeadersTooLarge(f"The request's target and headers are larger than {MAX_HEADER_BYTES} bytes.")
    return without_connection_options(headers, connection_options) if connection_options else headers


def identity_headers(caller: Principal) -> Headers:
    """Return the headers that tell a function who its caller is."""
    values = {b"nvcf-sub": caller.subject, b"nvcf-ncaid": caller.account}
    if caller.client_id:
        values[b"nvcf-client-id"] = caller.client_id
    return [(name, quote(value, safe=_PRINTABLE_ASCII).encode()) for name, value in values.items()]


def llm_headers(headers: Headers, priority: int | None) -> Headers:
    """Return the headers for a call to an LLM function, without any routing headers that the client sent.

    A model server may trust headers such as `x-priority` and `x-routing-key`, so clients must not be able to set them.
    `priority` is the priority that is configured for the client's account. If it is not None, it is sent as
    `x-priority`.
    """
    permitted = [header for header in headers if header[0].replace(b"_", b"-") not in _LLM_ROUTER_HEADERS]
    return permitted if priority is None else [*permitted, (b"x-priority", b"%d" % priority)]
