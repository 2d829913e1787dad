"""The database records of calls that returned 202, of their results, and of accounts' usage."""

from uuid import UUID

from pydantic import BaseModel

from fnplane_contracts.usage import UsageLine
from fnplane_core.store import Record
from fnplane_relay.protocol.subjects import WorkerAddress


class StoredResult(BaseModel, frozen=True):
    """The status and headers of a finished call's response, and where its body is stored.

    A small body is in the call's `PendingCall` record. A larger one is in the blob store, or in `ResultPart` rows.
    """

    status: int
    headers: list[tuple[str, str]] = []
    blob: str | None = None
    """The key of the response body in the blob store, or None if the body is in the database instead."""
    is_archive: bool = False
    parts: int = 0
    """The number of `ResultPart` rows across which the response body is split.

    It is 0 if the body is stored elsewhere.
    """


class PendingCall(Record):
    """A call that returned 202. The record is stored before the 202 is sent, so that any replica can serve a poll."""

    table_name = "ticket"
    partition_key = ("request_id",)

    request_id: UUID
    account: str
    """The caller's account."""
    function_id: UUID
    version_id: UUID
    instance_id: str
    worker_boot: str
    function_polls_at: str | None = None
    """The path at which to poll the function, if the function itself returned the 202. Otherwise None.

    Each poll from the caller is forwarded to the function as a GET of this path.
    """
    shared: bool = False
    """Whether the function belongs to an account other than the caller's."""
    generation: int = 0
    """The number of earlier, deleted accounts that had the same id as the caller's account. It is usually 0.

    It distinguishes the caller's account from those accounts.
    """
    owner: str = ""
    """The account that owns the function."""
    waited_seconds: float = 0
    """The seconds from the call's arrival to its first 202."""
    counted: bool = False
    """Whether the call's outcome has been counted in the metrics."""
    result: StoredResult | None = None
    body: bytes = b""

    @property
    def worker(self) -> WorkerAddress:
        return WorkerAddress(str(self.version_id), self.instance_id, self.worker_boot)


class ResultPart(Record):
    """One piece of a call's result that is too large to store in the call's own row (`PendingCall`).

    A result is split into these pieces only when no blob store is available.
    """

    table_name = "result_part"
    partition_key = ("request_id",)
    clustering_key = ("number",)

    request_id: UUID
    number: int
    body: bytes


class UsageBatch(Record):
    """The calls and LLM tokens of one account that one process of this service counted in one hour.

    The account's usage in that hour is the sum of all its records for the hour. Only one process writes each record. It
    always writes its full counts instead of an increment, so repeating a write never counts usage twice.
    """

    table_name = "usage_sheet"
    partition_key = ("account", "day")
    clustering_key = ("id",)

    account: str
    day: int
    id: UUID
    hour: int
    lines: list[UsageLine]
    generation: int = 0
    """The number of earlier, deleted accounts that had the same id as this account. It is usually 0.

    It keeps this account's usage separate from theirs.
    """
