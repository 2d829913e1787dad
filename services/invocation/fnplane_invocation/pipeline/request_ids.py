"""Generates request ids. `str(uuid4())` would take a twentieth of a call's time."""

import os
from collections.abc import Iterator

_BATCH = 256
_STRIDE = 38  # The 36 characters of a UUID, and two spaces.
_VARIANTS = bytes.maketrans(b"0123456789abcdef", b"89ab" * 4)


def request_ids() -> Iterator[str]:
    """Yield random (version 4) UUIDs without end. They are formatted in batches, one column at a time."""
    while True:
        text = bytearray(os.urandom(_BATCH * _STRIDE // 2).hex().encode())
        for column, character in {8: b"-", 13: b"-", 14: b"4", 18: b"-", 23: b"-", 36: b" ", 37: b" "}.items():
            text[column::_STRIDE] = character * _BATCH
        text[19::_STRIDE] = text[19::_STRIDE].translate(_VARIANTS)
        yield from text.decode().split()
