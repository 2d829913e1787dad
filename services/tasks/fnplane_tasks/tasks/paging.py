"""Cursor pagination for lists.

A cursor holds the last item's position in the sort order, so it still works if that item is deleted.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

from fastapi import Depends, Query

T = TypeVar("T")


@dataclass(frozen=True)
class _PagingQuery:
    limit: Annotated[int, Query(ge=1, le=1000, description="The maximum number of items on the page.")] = 10
    cursor: Annotated[str, Query(pattern="^[0-9a-f]{0,64}$", description="The `cursor` of the previous page.")] = ""

    def page(self, items: Iterable[T], position: Callable[[T], int]) -> tuple[list[T], dict[str, Any]]:
        """Return one page of `items`, and a dictionary of paging fields to add to the response.

        The dictionary holds `limit` and `cursor` if more items follow, and is otherwise empty. `position` gives each
        item's sort key, which must not be negative.
        """
        after = int(self.cursor, 16) if self.cursor else -1
        remaining = sorted((item for item in items if position(item) > after), key=position)
        page = remaining[: self.limit]
        return page, {"limit": self.limit, "cursor": f"{position(page[-1]):x}"} if len(remaining) > self.limit else {}


Paging = Annotated[_PagingQuery, Depends()]
