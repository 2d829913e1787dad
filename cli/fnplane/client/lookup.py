"""Finds a resource by its name or id prefix, as a user would type it."""

import re
from collections.abc import Sequence
from difflib import get_close_matches
from typing import Protocol, TypeVar

from fnplane.client.errors import Conflict, NotFound

_MIN_PREFIX_LENGTH = 4
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)


class Named(Protocol):
    """A resource that has an id and a name."""

    @property
    def id(self) -> str: ...
    @property
    def name(self) -> str: ...


N = TypeVar("N", bound=Named)


def is_uuid(text: str) -> bool:
    return _UUID.fullmatch(text) is not None


def named_path(name: str, owner: str | None = None) -> str:
    """Return the URL path under which a function is called by name. Other accounts must give its `owner`."""
    return f"/f/{name}@{owner}" if owner else f"/f/{name}"


def find_one(items: Sequence[N], name_or_id: str, kind: str) -> N:
    """Return the item that has the given name or, if there is none, the item whose id starts with that text.

    An id prefix must have at least `_MIN_PREFIX_LENGTH` characters. Raise `NotFound` if nothing matches, and `Conflict`
    if several items match.
    """
    matches = [item for item in items if item.name == name_or_id]
    if not matches and len(name_or_id) >= _MIN_PREFIX_LENGTH:
        matches = [item for item in items if item.id.startswith(name_or_id.lower())]
    if len(matches) > 1:
        raise Conflict(
            f"More than one {kind} fits {name_or_id!r}. "
            f"Give its id: {', '.join(candidate.id for candidate in matches[:10])}."
        )
    if not matches:
        suggestions = get_close_matches(name_or_id, {item.name for item in items}, 1)
        raise NotFound(
            f"No {kind} has the name or id {name_or_id!r}."
            + "".join(f" Did you mean {candidate}?" for candidate in suggestions)
        )
    return matches[0]
