from datetime import datetime
from uuid import UUID

from sqlmodel import Field

from fnplane_api.doubts import Doubt
from fnplane_api.telemetries.model import Telemetry
from fnplane_core.store import Record
from fnplane_core.wire import Document


class Hold(Document):
    """Keeps telemetries from being deleted, for a task until it ends or for a function until it is stored."""

    ids: list[UUID]
    until: datetime | None = None


class AccountTelemetries(Record):
    """All of an account's in one row, so that racing writers cannot pass its quota, share a name or delete one held."""

    partition_key = ("account",)

    account: str
    telemetries: list[Telemetry] = Field(default_factory=list)
    holds: dict[str, Hold] = Field(default_factory=dict)
    """By the task's id, or by one made for the registration."""


class TelemetryInDoubt(Doubt):
    """Written before a telemetry is made, changed or deleted, and removed after.

    If a crash or an outage leaves one, a sweep deletes the credential unless the telemetry exists.
    """

    account: str
    telemetry_id: UUID
