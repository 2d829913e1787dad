"""Turns the bytes of an HTTP/1.1 connection into requests, and refuses those that are malformed or ambiguous."""

import re
from collections import deque
from collections.abc import Callable
from typing import Any
from urllib.parse import unquote

import httptools

from fnplane_core.server.http1_exchange import Exchange
from fnplane_core.server.state import MAX_HEADERS
from fnplane_core.server.upgrades import Headers, is_handshake

MAX_HEAD_BYTES = 1024 * 1024

_MAX_TARGET_BYTES = 64 * 1024
_NOTABLE_HEADERS = frozenset({b"host", b"expect", b"transfer-encoding", b"upgrade"})
_ABSOLUTE_TARGET = re.compile(rb"(?i:https?)://([^/?@]+)(?:/|(?=\?)|$)(.*)")
_SLASH, _HASH = b"/#"


class Refusal(Exception):
    """A request that the server answers by itself. Nothing after it on the connection can be trusted."""

    def __init__(self, status: int, detail: str) -> None:
        self.status, self.detail = status, detail


class RequestParser:
    """Parses one connection's requests with `httptools`, whose callbacks are the methods named `on_...`."""

    def __init__(self, base_scope: dict[str, Any], new_exchange: Callable[[dict[str, Any], bool], Exchange]) -> None:
        self.requests: deque[Exchange] = deque()
        """The requests whose heads have been parsed, and which the connection has not taken yet."""
        self.incoming: Exchange | None = None
        """The request whose body has not ended yet."""
        self.handshake: Exchange | None = None
        """The last request, if it is a WebSocket handshake and no bytes followed it."""
        self.refusal: Refusal | None = None
        self.head_bytes = 0
        """How many bytes have arrived since the last head or body data. They are an unfinished head, or trailers."""
        self.body_bytes = 0
        self._base_scope = base_scope
        self._new_exchange = new_exchange
        self._target = b""
        self._headers: Headers = []
        self._hosts = 0
        self._is_plain = True
        self._body: list[bytes] = []
        self.on_body = self._body.append  # A chunk then costs no Python call.
        self._parser = self._new_parser()

    def close(self) -> None:
        """Break the reference cycles, so that a closed connection is freed without the garbage collector."""
        del self._parser, self._new_exchange
        self.requests.clear()
        self.incoming = self.handshake = None

    def feed(self, data: bytes | memoryview) -> None:
        """Parse more bytes. Call `deliver_body` afterwards if there is an `incoming` request."""
        self.head_bytes += len(data)
        rest = None
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            rest = data[upgrade.args[0] :]
        except httptools.HttpParserError as error:
            cause = error.__context__
            self._refuse(cause if isinstance(cause, Refusal) else Refusal(400, f"This is not valid HTTP: {error}."))
        if rest is not None:
            self._parse_without_upgrade(rest)
        elif self.head_bytes:
            if self._body:
                self.head_bytes = 0
            if self.head_bytes > MAX_HEAD_BYTES or len(self._headers) > MAX_HEADERS:
                self._refuse(_too_many_headers())

    def deliver_body(self) -> None:
        """Hand the body bytes parsed so far to their request, in one piece."""
        if self._body and self.incoming:
            body = b"".join(self._body)
            self._body.clear()
            self.body_bytes += len(body)
            self.incoming.add_body(body)

    def on_url(self, part: bytes) -> None:
        self._target += part

    def on_header(self, name: bytes, value: bytes) -> None:
        name = name.lower()
        self._headers.append((name, value.rstrip()))
        if name in _NOTABLE_HEADERS:
            if name == b"host":
                self._hosts += 1
            else:
                self._is_plain = False

    def on_headers_complete(self) -> None:
        parser, target, headers = self._parser, self._target, self._headers
        scope = self._base_scope.copy()
        scope["method"] = parser.get_method().decode()
        keep_alive, expects_continue = parser.should_keep_alive(), False
        if not (
            self._is_plain
            and self._hosts == 1
            and target[0] == _SLASH
            and _HASH not in target
            and len(target) <= _MAX_TARGET_BYTES
            and len(headers) <= MAX_HEADERS
            and parser.get_http_version() == "1.1"
            and scope["method"] != "CONNECT"
        ):
            version = scope["http_version"] = parser.get_http_version()
            self._check_head(scope["method"], version)
            if parser.should_upgrade():
                return
            target, headers = _to_origin_form(scope["method"], target, headers)
            keep_alive = keep_alive and version == "1.1"
            expects_continue = version == "1.1" and dict(headers).get(b"expect", b"").lower() == b"100-continue"
        raw_path, _, scope["query_string"] = target.partition(b"?")
        path = raw_path.decode()
        scope["path"] = unquote(path) if "%" in path else path
        scope["raw_path"] = raw_path
        scope["headers"] = headers
        self._target, self._headers, self.head_bytes = b"", [], 0
        exchange = self.incoming = self._new_exchange(scope, keep_alive)
        exchange.expects_continue = expects_continue
        self.requests.append(exchange)

    def on_message_complete(self) -> None:
        self._hosts, self._is_plain, self.head_bytes = 0, True, 0
        if exchange := self.incoming:
            self.incoming = None
            body = b"".join(self._body)
            self._body.clear()
            self.body_bytes += len(body)
            exchange.has_whole_body = True
            exchange.add_body(body)
            if self._headers:
                self._headers = []  # Trailers must not pass for headers, of this request or the next.

    def _new_parser(self) -> httptools.HttpRequestParser:
        parser = httptools.HttpRequestParser(self)
        parser.set_dangerous_leniencies(lenient_data_after_close=True)  # Ignore what follows `Connection: close`.
        return parser

    def _check_head(self, method: str, version: str) -> None:
        """Raise `Refusal` for a head that `httptools` accepts, but that a server must not or this one cannot."""
        if version not in ("1.0", "1.1"):
            raise Refusal(505, f"A request line cannot name HTTP/{version}.")
        if method == "CONNECT":
            raise Refusal(400, "CONNECT is not supported.")
        if len(self._target) > _MAX_TARGET_BYTES:
            raise Refusal(414, f"The URL is longer than {_MAX_TARGET_BYTES} bytes.")
        if len(self._headers) > MAX_HEADERS:
            raise _too_many_headers()
        if self._hosts > 1 or (version == "1.1" and not self._hosts):
            raise Refusal(400, "A request needs exactly one Host header.")
        codings = [value.lower() for name, value in self._headers if name == b"transfer-encoding"]
        if codings and (codings != [b"chunked"] or version == "1.0"):
            raise Refusal(400, "The only supported Transfer-Encoding is chunked, in HTTP/1.1.")

    def _parse_without_upgrade(self, rest: bytes | memoryview) -> None:
        """Parse a request that has an `Upgrade` header again, without that header, and then the bytes after its head.

        `httptools` skips the body of such a request. An upgrade to anything but WebSocket is ignored and not refused,
        because `curl --http2` and Java's HttpClient ask for one with every request.
        """
        method, version = self._parser.get_method(), self._parser.get_http_version()
        may_upgrade = version == "1.1" and not rest and is_handshake(method.decode(), self._headers)
        lines = [b"%b: %b\r\n" % header for header in self._headers if header[0] != b"upgrade"]
        head = b"%b %b HTTP/%b\r\n%b\r\n" % (method, self._target, version.encode(), b"".join(lines))
        self._parser, self._target, self._headers = self._new_parser(), b"", []
        self.feed(head + rest)
        if may_upgrade and not self.refusal:
            self.handshake = self.requests[-1]

    def _refuse(self, refusal: Refusal) -> None:
        self.refusal = Refusal(refusal.status, refusal.detail)  # A raised one has a traceback, which refers to `self`.
        self._target, self._headers = b"", []
        self._body.clear()
        if self.requests and self.requests[-1] is self.incoming:
            self.requests.pop()


def _too_many_headers() -> Refusal:
    return Refusal(431, f"A request may have {MAX_HEADERS} headers, of {MAX_HEAD_BYTES} bytes in all.")


def _to_origin_form(method: str, target: bytes, headers: Headers) -> tuple[bytes, Headers]:
    """Return a request's path and query, and its headers. The host in an absolute URL replaces the `Host` header."""
    target = target.partition(b"#")[0]
    if target.startswith(b"/") or (method, target) == ("OPTIONS", b"*"):
        return target, headers
    if not (url := _ABSOLUTE_TARGET.fullmatch(target)):
        raise Refusal(400, "The request's target is neither a path nor an HTTP URL.")
    return b"/" + url[2], [(b"host", url[1]), *(header for header in headers if header[0] != b"host")]
