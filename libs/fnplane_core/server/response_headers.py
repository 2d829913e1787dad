"""Checks the headers of an app's response, so that no header can split the response or change its framing."""

import re
from collections.abc import Iterable

TOKEN = re.compile(rb"[-!#$%&'*+.^_`|~0-9a-z]+")
"""Matches a header's name, in lower case."""
CONTROL_BYTES = bytes([*range(0x09), *range(0x0A, 0x20), 0x7F])
"""The bytes that a header's value must not contain."""
BAD_VALUE_MESSAGE = "The response has a control character in a header's value."

ordinary_names: set[bytes] = set()
"""Lower-case header names that were found valid, and that mean nothing to the server. They need no further check."""

_MAX_ORDINARY_NAMES, _MAX_ORDINARY_NAME_BYTES = 1024, 64
_SET_BY_SERVER = frozenset({b"connection", b"content-length", b"date", b"transfer-encoding"})


def checked_headers(headers: Iterable[tuple[bytes, bytes]]) -> tuple[list[tuple[bytes, bytes]], int | None, bool]:
    """Check a response's headers, and separate the ordinary ones from those that the server writes itself.

    Return the ordinary headers with lower-case names, the `Content-Length` if there is one, and whether the app asks to
    close the connection. Raise `ValueError` for an invalid header.
    """
    ordinary, length, closes = [], None, False
    for name, value in headers:
        name = name.lower()
        if name in ordinary_names:
            ordinary.append((name, value))
        elif name == b"content-length":
            if not value.strip().isdigit() or length not in (None, int(value)):
                raise ValueError("The response has an invalid Content-Length.")
            length = int(value)
        elif name == b"connection":
            closes = closes or b"close" in [option.strip() for option in value.lower().split(b",")]
        elif name not in _SET_BY_SERVER:
            _check_name(name)
            ordinary.append((name, value))
    values = b"".join([value for _, value in ordinary])
    if len(values.translate(None, CONTROL_BYTES)) != len(values):
        raise ValueError(BAD_VALUE_MESSAGE)
    return ordinary, length, closes


def _check_name(name: bytes) -> None:
    if not TOKEN.fullmatch(name):
        raise ValueError("The response has an invalid header name.")
    if len(ordinary_names) >= _MAX_ORDINARY_NAMES:  # Functions choose these names.
        ordinary_names.clear()
    if len(name) <= _MAX_ORDINARY_NAME_BYTES:
        ordinary_names.add(name)
