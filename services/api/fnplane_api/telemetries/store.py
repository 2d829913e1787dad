"""Stored records of telemetries, and of unfinished changes to them."""

from datetime import datetime
from uuid import UUID

from sqlmodel import Field

from fnplane_api.telemetries.model import Telemetry
from fnplane_api.write_intents import WriteIntent
from fnplane_contracts.base import ExtensibleModel
from fnplane_core.store import Record


class TelemetryHold(ExtensibleModel):
    """Protects telemetries from deletion until a task ends, or until a function that uses them is stored."""

    ids: list[UUID]
    until: datetime | None = None


class AccountTelemetries(Record):
    """All of an account's telemetries, and the holds on them.

    They share one row, so that concurrent writers cannot exceed the quota, reuse a name, or delete a held telemetry.
    """

    table_name = "account_telemetries"
    partition_key = ("account",)

    account: str
    telemetries: list[Telemetry] = Field(default_factory=list)
    holds: dict[str, TelemetryHold] = Field(default_factory=dict)
    """The holds, by task id or by a random id for a function that is being registered."""


class TelemetryIntent(WriteIntent):
    """The write intent for creating, changing or deleting a telemetry.

    If a crash or an outage leaves one behind, a sweep deletes the credential unless the telemetry exists.
    """

    table_name = "telemetry_in_doubt"

    account: str
    telemetry_id: UUID
