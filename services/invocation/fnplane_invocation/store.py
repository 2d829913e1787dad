from uuid import UUID

from fnplane_core.store import Record
from fnplane_core.usage import Line


class Ticket(Record):
    """A call that has answered 202. It is stored before the 202 is sent, so that any replica can answer a poll."""

    partition_key = ("request_id",)

    request_id: UUID
    account: str
    """The caller's."""
    function_id: UUID
    version_id: UUID
    instance_id: str
    worker_boot: str
    function_polls_at: str | None = None
    """Set if the 202 was the function's own: each poll then goes to the function, as a GET of this path."""
    shared: bool = False
    """The function is another account's."""


class UsageSheet(Record):
    """Some of an account's calls in one hour. One process writes it, always whole, so a repeated write adds nothing."""

    partition_key = ("account", "day")
    clustering_key = ("id",)

    account: str
    day: int
    id: UUID
    hour: int
    lines: list[Line]
