from typing import Annotated
from uuid import UUID

from fastapi import Path

from fnplane_api.telemetries.schemas import NewSecret, NewTelemetry, OneTelemetry, TelemetryList
from fnplane_api.telemetries.service import Destinations
from fnplane_core.errors import Forbidden
from fnplane_core.identity import AccountId, Principal, Scope
from fnplane_core.service import provided, requires, router
from fnplane_core.telemetries import Telemetries

routes = router("/v2/nvcf")
internal = router("/internal/v1/accounts/{account}/telemetry-holds/{task_id}")

ALL = "/telemetries"
ONE = ALL + "/{telemetryId}"
TelemetryId = Annotated[UUID, Path(alias="telemetryId")]
CanManage = Annotated[Principal, requires(Scope.MANAGE_TELEMETRIES)]
TheDestinations = Annotated[Destinations, provided(Destinations)]
CAN_HOLD = [requires(Scope.HOLD_TELEMETRIES)]


def _whole_account(caller: Principal) -> str:
    if not caller.covers():
        raise Forbidden(
            "Any of an account's functions may use a telemetry, so this takes a key with account-functions."
        )
    return caller.account


@routes.post(ALL)
async def add_telemetry(body: NewTelemetry, caller: CanManage, destinations: TheDestinations) -> OneTelemetry:
    """An endpoint that takes OTLP. Other providers are reached through a collector."""
    return OneTelemetry(telemetry=await destinations.add(_whole_account(caller), body))


@routes.get(ALL)
async def list_telemetries(caller: CanManage, destinations: TheDestinations) -> TelemetryList:
    return TelemetryList(telemetries=await destinations.all(caller.account))


@routes.get(ONE)
async def get_telemetry(id: TelemetryId, caller: CanManage, destinations: TheDestinations) -> OneTelemetry:
    return OneTelemetry(telemetry=await destinations.get(caller.account, id))


@routes.delete(ONE, status_code=204)
async def delete_telemetry(id: TelemetryId, caller: CanManage, destinations: TheDestinations) -> None:
    """Refused while a function or an unfinished task uses it."""
    await destinations.delete(_whole_account(caller), id)


@routes.put("/secrets" + ONE, status_code=204)
async def update_telemetry_secret(
    id: TelemetryId,
    body: NewSecret,
    caller: Annotated[Principal, requires(Scope.UPDATE_SECRETS)],
    destinations: TheDestinations,
) -> None:
    """Replaces the name and the value. Running instances follow, with no restart."""
    await destinations.replace_secret(_whole_account(caller), id, body.secret)


@internal.put("", dependencies=CAN_HOLD, status_code=204)
async def hold_telemetries(account: AccountId, task_id: UUID, body: Telemetries, destinations: TheDestinations) -> None:
    await destinations.hold(account, task_id, body)


@internal.delete("", dependencies=CAN_HOLD, status_code=204)
async def release_telemetries(account: AccountId, task_id: UUID, destinations: TheDestinations) -> None:
    await destinations.release(account, task_id)
