"""Finds a resource by its name or id prefix, as a user would type it."""

import re
from collections.abc import Sequence
from difflib import get_close_matches
from typing import Protocol, TypeVar

from fnplane.client.errors import Conflict, NotFound

_SHORTEST_PREFIX = 4
_ID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)


class Named(Protocol):
    @property
    def id(self) -> str: ...
    @property
    def name(self) -> str: ...


N = TypeVar("N", bound=Named)


def is_id(text: str) -> bool:
    return _ID.fullmatch(text) is not None


def one_of(things: Sequence[N], given: str, kind: str) -> N:
    """Return the item with this name or, if none has it, the item whose id starts with it.

    Raise `NotFound` if nothing matches, and `Conflict` if several items do.
    """
    found = [thing for thing in things if thing.name == given]
    if not found and len(given) >= _SHORTEST_PREFIX:
        found = [thing for thing in things if thing.id.startswith(given.lower())]
    if len(found) > 1:
        raise Conflict(f"More than one {kind} fits {given!r}. Give its id: {', '.join(it.id for it in found[:10])}.")
    if not found:
        close = get_close_matches(given, {thing.name for thing in things}, 1)
        raise NotFound(f"No {kind} has the name or id {given!r}." + "".join(f" Did you mean {it}?" for it in close))
    return found[0]
