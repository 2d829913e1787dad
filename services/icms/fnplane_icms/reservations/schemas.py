"""Requests and replies of the reservation routes. The fields are those of NVCF's record."""

from datetime import datetime
from typing import Annotated
from uuid import UUID

from pydantic import AwareDatetime, Field, StrictBool

from fnplane_core.identity import AccountId
from fnplane_core.wire import Integer, Text, Wire
from fnplane_core.workloads import GpuName


class NewReservation(Wire):
    nca_id: AccountId | None = None
    """The holder. By default, the cluster's owner."""
    name: Annotated[Text, Field(max_length=128)] = ""
    gpu_type: GpuName
    reserved_gpu_count: Annotated[Integer, Field(ge=1)]
    start_time: AwareDatetime | None = None
    end_time: AwareDatetime | None = None
    reservation_back_up_disabled: StrictBool = False


class ReservationView(Wire):
    reservation_id: UUID
    cluster_id: UUID
    nca_id: str
    name: str
    gpu_type: str
    reserved_gpu_count: int
    available_gpu_count: int
    """Of those reserved, the ones that the holder does not use."""
    start_time: datetime
    end_time: datetime | None = None
    reservation_back_up_disabled: bool
    active: bool


class ReservationList(Wire):
    reservations: list[ReservationView]
