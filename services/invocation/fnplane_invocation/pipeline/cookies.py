"""Edits `Cookie` and `Set-Cookie` headers, and leaves every other byte of them as it was."""

import re
from collections.abc import Callable

from fnplane_contracts.web import PLATFORM_COOKIE
from fnplane_relay.protocol.frames import Headers

_PLATFORM_NAME = re.compile(PLATFORM_COOKIE.encode())


def is_platform_cookie(name: bytes) -> bool:
    """Return whether a cookie's name is reserved for fnplane: for a browser's sign-in, or for the console."""
    return _PLATFORM_NAME.match(name) is not None


def split_cookie(pair: bytes) -> tuple[bytes, bytes]:
    name, _, value = pair.partition(b"=")
    return name.strip(), value.strip()


def find_cookie(headers: Headers, name: bytes) -> bytes | None:
    """Return the first value of a cookie in a request's headers."""
    pairs = (split_cookie(pair) for header, line in headers if header == b"cookie" for pair in line.split(b";"))
    return next((value for found, value in pairs if found == name), None)


def edit_cookies(headers: Headers, edit: Callable[[bytes, bytes], bytes | None]) -> Headers:
    """Return a request's headers with each cookie's value replaced by `edit(name, value)`. None removes the cookie."""

    def edited(pair: bytes) -> bytes | None:
        name, value = split_cookie(pair)
        new = edit(name, value)
        return None if new is None else pair if new == value else b" %b=%b" % (name, new)

    def edited_line(line: bytes) -> bytes:
        return b";".join(filter(None, map(edited, line.split(b";")))).lstrip()

    lines = [(name, edited_line(value) if name == b"cookie" else value) for name, value in headers]
    return [(name, value) for name, value in lines if value or name != b"cookie"]


def without_platform_cookies(headers: Headers) -> Headers:
    return edit_cookies(headers, lambda name, value: None if is_platform_cookie(name) else value)


def confine_cookies(headers: Headers, prefix: bytes, *, is_root: bool = False) -> Headers:
    """Return a response's headers, with the function's cookies limited to the host that was called, and to `prefix`.

    A cookie that has one of fnplane's own names is dropped. `is_root` says whether the call was to `prefix` itself,
    where a cookie's default path would be `/f`, which covers every function.
    """
    confined = []
    for name, value in headers:
        if name != b"set-cookie":
            confined.append((name, value))
        elif not is_platform_cookie(value.lstrip(b"= \t")):
            pair, *attributes = value.split(b";")
            paths = [path for key, path in map(split_cookie, attributes) if key.lower() == b"path"]
            if prefix and is_root and not (paths and all(path.startswith(b"/") for path in paths)):
                attributes = [b" Path=/", *(it for it in attributes if split_cookie(it)[0].lower() != b"path")]
            confined.append((name, b";".join(filter(None, [pair, *(_confined(it, prefix) for it in attributes)]))))
    return confined


def _confined(attribute: bytes, prefix: bytes) -> bytes:
    name, value = split_cookie(attribute)
    if name.lower() == b"domain":
        return b""
    if name.lower() == b"path" and value.startswith(b"/") and not (value + b"/").startswith(prefix + b"/"):
        return b" Path=" + prefix + (b"" if value == b"/" else value)
    return attribute
