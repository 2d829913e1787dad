"""Decides where a buffered body is parsed: at once, in a turn on the event loop, or in a child process."""

from collections.abc import Callable
from typing import TypeVar

from fnplane_core import offload
from fnplane_core.pacing import take_turn

T = TypeVar("T")

SMALL_BYTES = 8 * 1024
"""The size up to which any body is parsed at once."""
_MAX_BYTES_ON_LOOP = 4 * 1024 * 1024
_MAX_STRUCTURE_ON_LOOP = 16_000
_MAX_COMMAS_ON_LOOP = 100_000
_ALL_BUT_PUNCTUATION = bytes(set(range(256)) - set(b'"[{\n,'))


async def parse(parser: Callable[..., T], body: bytes | bytearray, *arguments: object) -> T:
    """Return `parser(body, *arguments)`, without holding the event loop for more than a few milliseconds.

    The parser may run in another process. So it must change nothing that it does not return, and its result must be
    simple: large `bytes` are cheap to pass, but many objects are not. Its module should be quick to import.
    """
    if len(body) <= SMALL_BYTES:
        return parser(body, *arguments)
    if len(body) <= _MAX_BYTES_ON_LOOP:
        await take_turn()
        # The cost depends far more on the number of values and lines than on the size.
        punctuation = body.translate(None, _ALL_BUT_PUNCTUATION)
        commas = punctuation.count(b",")
        if commas <= _MAX_COMMAS_ON_LOOP and len(punctuation) - commas <= _MAX_STRUCTURE_ON_LOOP:
            return parser(body, *arguments)
    return await offload.run(parser, body, *arguments)
