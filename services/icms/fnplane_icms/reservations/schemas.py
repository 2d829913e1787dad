"""Request and response models of the reservation routes. The fields are those of NVCF's reservation record."""

from datetime import datetime
from typing import Annotated
from uuid import UUID

from pydantic import AwareDatetime, Field, StrictBool

from fnplane_contracts.accounts import AccountId
from fnplane_contracts.base import ApiModel, Integer, Text
from fnplane_contracts.workloads import GpuName


class NewReservation(ApiModel):
    nca_id: AccountId | None = None
    """The account to reserve the GPUs for. By default, the cluster's owner."""
    name: Annotated[Text, Field(max_length=128)] = ""
    """A name for the reservation."""
    gpu_type: GpuName
    """The name of the GPU to reserve."""
    reserved_gpu_count: Annotated[Integer, Field(ge=1)]
    """The number of GPUs to reserve."""
    start_time: AwareDatetime | None = None
    """When the reservation starts. By default, now."""
    end_time: AwareDatetime | None = None
    """When the reservation ends. By default, never."""
    reservation_back_up_disabled: StrictBool = False
    """If true, the account gets no substitute GPUs elsewhere while the reservation's cluster is unhealthy.

    Instances that would use the reserved GPUs then wait for that cluster to recover.
    """


class ReservationView(ApiModel):
    reservation_id: UUID
    """The reservation's id."""
    cluster_id: UUID
    """The id of the cluster that has the GPUs."""
    nca_id: str
    """The account that the GPUs are reserved for."""
    name: str
    """The reservation's name."""
    gpu_type: str
    """The type of the reserved GPUs, such as `H100`."""
    reserved_gpu_count: int
    """The number of GPUs that are reserved."""
    available_gpu_count: int
    """The number of reserved GPUs that the account is not using."""
    start_time: datetime
    """When the reservation starts."""
    end_time: datetime | None = None
    """When the reservation ends. It is absent if the reservation has no end."""
    reservation_back_up_disabled: bool
    """If true, the account gets no substitute GPUs elsewhere while the reservation's cluster is unhealthy.

    Instances that would use the reserved GPUs then wait for that cluster to recover.
    """
    active: bool
    """Whether the reservation has started."""


class ReservationList(ApiModel):
    reservations: list[ReservationView]
    """The reservations that have not ended."""
