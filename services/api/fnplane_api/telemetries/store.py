"""Stored records of telemetries, and of unfinished changes to them."""

from datetime import datetime
from uuid import UUID

from sqlmodel import Field

from fnplane_api.telemetries.model import Telemetry
from fnplane_api.write_intents import WriteIntent
from fnplane_contracts.base import ExtensibleModel
from fnplane_core.store import Record


class TelemetryHold(ExtensibleModel):
    """A mark (a hold) that protects telemetry endpoints from deletion while a task or a function uses them.

    A task's hold lasts until the task ends. A function's hold lasts only while the function is being registered. After
    that no hold is needed, because an endpoint that a stored function refers to cannot be deleted anyway.
    """

    ids: list[UUID]
    until: datetime | None = None


class AccountTelemetries(Record):
    """All of an account's telemetry endpoints, and the marks (holds) that prevent deleting those in use.

    All of this is stored in one row, so that concurrent writers cannot exceed the account's endpoint quota, reuse a
    name, or delete an endpoint that is in use.
    """

    table_name = "account_telemetries"
    partition_key = ("account",)

    account: str
    telemetries: list[Telemetry] = Field(default_factory=list)
    holds: dict[str, TelemetryHold] = Field(default_factory=dict)
    """The marks (holds) that protect telemetry endpoints from deletion while they are in use.

    Each hold belongs either to a task, or to a function that is being registered. The key is the task's id, or a random
    id for a function.
    """


class TelemetryIntent(WriteIntent):
    """Marks the creation, change or deletion of a telemetry endpoint as in progress.

    The record is written before the operation and deleted after it. If a crash or an outage leaves the record behind, a
    periodic job checks whether the endpoint exists, and deletes its credential if it does not.
    """

    table_name = "telemetry_in_doubt"

    account: str
    telemetry_id: UUID
