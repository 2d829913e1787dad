"""Rejects JSON bodies that have too many strings, arrays and objects.

The cost of decoding a body depends far more on its number of values than on its size in bytes.
"""

from fnplane_contracts.errors import Invalid

MAX_VALUES = 100_000
_SLICE_BYTES = 256 * 1024
_ALL_BUT_OPENERS = bytes(set(range(256)) - set(b'"[{'))


def check_value_count(body: bytes) -> None:
    """Raise `Invalid` if a JSON body has too many strings, arrays and objects to decode cheaply.

    They are counted without decoding the body. Numbers are not counted, so a body with a huge array of numbers passes
    this check. The code that decodes the body must therefore leave such arrays undecoded, as `msgspec.Raw` values.
    """
    if len(body) <= 2 * MAX_VALUES:
        return
    quotes = brackets = 0
    open_escape = b""
    for start in range(0, len(body), _SLICE_BYTES):
        text = open_escape + body[start : start + _SLICE_BYTES]
        if b"\\" in text:
            text = text.replace(b"\\\\", b"  ").replace(b'\\"', b"  ")
        open_escape = b"\\" if text.endswith(b"\\") else b""
        between_quotes = text.translate(None, _ALL_BUT_OPENERS).split(b'"')
        brackets += sum(map(len, between_quotes[quotes % 2 :: 2]))
        quotes += len(between_quotes) - 1
        if quotes // 2 + brackets > MAX_VALUES:
            raise Invalid(f"The body holds more than {MAX_VALUES} strings, arrays and objects.")
