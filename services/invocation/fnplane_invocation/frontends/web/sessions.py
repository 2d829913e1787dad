"""Finds the session that a request belongs to, and marks the session ids that instances give out.

fnplane puts a tag that names the instance in front of each id in a response, and takes it off again in requests. The
client carries that state, so any replica can route the session, even one that has just started.
"""

import re
from typing import NamedTuple
from uuid import UUID

from fnplane_contracts.web import SessionAffinity
from fnplane_invocation.frontends.web import mcp
from fnplane_invocation.pipeline import cookies
from fnplane_relay.protocol.frames import Headers
from fnplane_relay.protocol.subjects import WorkerAddress

_TAGGED = re.compile(rb'("?)([0-9a-f]{32}\.[\w-]{1,80})~(.*)', re.DOTALL)
_VERSION_DIGITS = 32


class Session(NamedTuple):
    """The session that a request names."""

    id: bytes
    """The id as the function knows it."""
    tag: bytes = b""
    """The tag of the instance that gave the id. It is empty if the client chose the id."""

    @property
    def version_id(self) -> UUID:
        return UUID(self.tag[:_VERSION_DIGITS].decode())

    @property
    def instance_id(self) -> str:
        return self.tag[_VERSION_DIGITS + 1 :].decode()


def tag_of(worker: WorkerAddress) -> bytes:
    """Return the tag of a worker's instance: its version's id and its own. It outlasts the worker."""
    return f"{worker.version.replace('-', '')}.{worker.instance}".encode()


def take_session(headers: Headers, affinity: SessionAffinity | None) -> tuple[Session | None, Headers]:
    """Return the session that a request names, if any, and the request's headers without tags."""
    found: list[Session] = []

    def untagged(value: bytes) -> bytes:
        match = _TAGGED.fullmatch(value)
        found.append(Session(match[1] + match[3], match[2]) if match else Session(value))
        return found[-1].id

    def untagged_cookie(name: bytes, value: bytes) -> bytes | None:
        return (untagged(value) or None) if name == cookie else value

    names, cookie = _header_names(affinity), _cookie_name(affinity)
    headers = [(name, untagged(value) if name in names else value) for name, value in headers]
    if cookie:
        headers = cookies.edit_cookies(headers, untagged_cookie)
    return max((it for it in found if any(it)), key=lambda it: bool(it.tag), default=None), headers


def with_tags(headers: Headers, affinity: SessionAffinity | None, session: Session | None, tag: bytes) -> Headers:
    """Return a response's headers, with `tag` in front of each session id.

    If the function's affinity is by a cookie that neither side has, the cookie is set to the tag alone.
    """
    names, cookie = _header_names(affinity), _cookie_name(affinity)
    needs_cookie = cookie and (session is None or not (session.id or session.tag == tag))
    tagged = []
    for name, value in headers:
        new = value
        if name in names and value and session != Session(value):  # A client's own id is echoed unchanged.
            new = _tagged(value, tag)
        elif cookie and name == b"set-cookie" and value.partition(b"=")[0].strip() == cookie:
            new, needs_cookie = cookie + b"=" + _tagged(value.partition(b"=")[2].lstrip(), tag), False
        tagged.append((name, new))
    if needs_cookie:
        tagged.append((b"set-cookie", b"%b=%b~; Path=/; HttpOnly; SameSite=Lax" % (cookie, tag)))
    return tagged


def _tagged(value: bytes, tag: bytes) -> bytes:
    return b'"%b~%b' % (tag, value[1:]) if value.startswith(b'"') else b"%b~%b" % (tag, value)


def _header_names(affinity: SessionAffinity | None) -> tuple[bytes, ...]:
    return (
        (mcp.SESSION_HEADER, affinity.header.lower().encode())
        if affinity and affinity.header
        else (mcp.SESSION_HEADER,)
    )


def _cookie_name(affinity: SessionAffinity | None) -> bytes:
    return affinity.cookie.encode() if affinity and affinity.cookie else b""
