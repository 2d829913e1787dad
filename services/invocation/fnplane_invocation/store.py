from uuid import UUID

from pydantic import BaseModel

from fnplane_core.store import Record
from fnplane_core.usage import Line
from fnplane_relay.subjects import Address


class StoredResult(BaseModel, frozen=True):
    """The head of a finished call's result, and where its body is if not in its ticket."""

    status: int
    headers: list[tuple[str, str]] = []
    blob: str | None = None
    """The body's token."""
    is_archive: bool = False
    parts: int = 0
    """How many `ResultPart` rows hold the body."""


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
    generation: int = 0
    """How many deleted accounts had the caller's id before."""
    owner: str = ""
    """The function's account."""
    waited_seconds: float = 0
    """From the call's arrival to its first 202."""
    counted: bool = False
    """The call's end has been counted in the statistics."""
    result: StoredResult | None = None
    body: bytes = b""

    @property
    def worker(self) -> Address:
        return Address(str(self.version_id), self.instance_id, self.worker_boot)


class ResultPart(Record):
    """Part of a result that is too large for its ticket, where there are no blobs to hold it."""

    partition_key = ("request_id",)
    clustering_key = ("number",)

    request_id: UUID
    number: int
    body: bytes


class UsageSheet(Record):
    """Some of an account's calls in one hour. One process writes it, always whole, so a repeated write adds nothing."""

    partition_key = ("account", "day")
    clustering_key = ("id",)

    account: str
    day: int
    id: UUID
    hour: int
    lines: list[Line]
    generation: int = 0
    """How many deleted accounts had this account's id before."""
