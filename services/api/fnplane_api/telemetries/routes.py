"""HTTP routes that manage an account's telemetries, and internal routes with which `tasks` holds them."""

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
    """Return the caller's account, or raise `Forbidden` if its key is restricted to some functions."""
    if not caller.covers():
        raise Forbidden(
            "Any of an account's functions may use a telemetry, so this takes a key with account-functions."
        )
    return caller.account


@routes.post(ALL)
async def add_telemetry(body: NewTelemetry, caller: CanManage, destinations: TheDestinations) -> OneTelemetry:
    """Add a telemetry: an OTLP endpoint that functions and tasks can send logs, metrics or traces to.

    For a provider that does not accept OTLP, run an OpenTelemetry Collector and add that instead.
    """
    return OneTelemetry(telemetry=await destinations.add(_whole_account(caller), body))


@routes.get(ALL)
async def list_telemetries(caller: CanManage, destinations: TheDestinations) -> TelemetryList:
    """List the account's telemetries."""
    return TelemetryList(telemetries=await destinations.all(caller.account))


@routes.get(ONE)
async def get_telemetry(id: TelemetryId, caller: CanManage, destinations: TheDestinations) -> OneTelemetry:
    """Get a telemetry. Its secret value is never returned."""
    return OneTelemetry(telemetry=await destinations.get(caller.account, id))


@routes.delete(ONE, status_code=204)
async def delete_telemetry(id: TelemetryId, caller: CanManage, destinations: TheDestinations) -> None:
    """Delete a telemetry. The request is refused while a function or an unfinished task uses it."""
    await destinations.delete(_whole_account(caller), id)


@routes.put("/secrets" + ONE, status_code=204)
async def update_telemetry_secret(
    id: TelemetryId,
    body: NewSecret,
    caller: Annotated[Principal, requires(Scope.UPDATE_SECRETS)],
    destinations: TheDestinations,
) -> None:
    """Replace a telemetry's secret, both its name and its value.

    Running instances pick up the new secret without a restart.
    """
    await destinations.replace_secret(_whole_account(caller), id, body.secret)


@internal.put("", dependencies=CAN_HOLD, status_code=204)
async def hold_telemetries(account: AccountId, task_id: UUID, body: Telemetries, destinations: TheDestinations) -> None:
    """Validate the telemetries that a task uses, and protect them from deletion until they are released."""
    await destinations.hold(account, task_id, body)


@internal.delete("", dependencies=CAN_HOLD, status_code=204)
async def release_telemetries(account: AccountId, task_id: UUID, destinations: TheDestinations) -> None:
    """Release the telemetries that a task holds, so that they can be deleted."""
    await destinations.release(account, task_id)
