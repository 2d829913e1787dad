"""HTTP routes that manage an account's telemetries (saved destinations for logs, metrics and traces).

The `tasks` service uses the internal routes to keep a telemetry from being deleted while a task uses it.
"""

from typing import Annotated
from uuid import UUID

from fastapi import Path

from fnplane_api.telemetries.schemas import NewTelemetry, NewTelemetrySecret, TelemetryList, TelemetryResponse
from fnplane_api.telemetries.service import TelemetryService
from fnplane_contracts.accounts import AccountId
from fnplane_contracts.errors import Forbidden
from fnplane_contracts.scopes import Scope
from fnplane_contracts.telemetries import Telemetries
from fnplane_core.identity import Principal
from fnplane_core.service import provided, requires, router

routes = router("/v2/nvcf")
internal = router("/internal/v1/accounts/{account}/telemetry-holds/{task_id}")

TELEMETRIES_PATH = "/telemetries"
TELEMETRY_PATH = TELEMETRIES_PATH + "/{telemetryId}"
TelemetryId = Annotated[UUID, Path(alias="telemetryId")]
CanManage = Annotated[Principal, requires(Scope.MANAGE_TELEMETRIES)]
TelemetryServiceDep = Annotated[TelemetryService, provided(TelemetryService)]
CAN_HOLD = [requires(Scope.HOLD_TELEMETRIES)]


def _require_account_wide(caller: Principal) -> str:
    """Return the caller's account, or raise `Forbidden` if the caller may access only some of its functions."""
    if not caller.covers():
        raise Forbidden(
            "Any of an account's functions may use a telemetry, so this takes a key with account-functions."
        )
    return caller.account


@routes.post(TELEMETRIES_PATH)
async def add_telemetry(body: NewTelemetry, caller: CanManage, telemetries: TelemetryServiceDep) -> TelemetryResponse:
    """Add a telemetry: an OTLP endpoint that functions and tasks can send logs, metrics or traces to.

    For a provider that does not accept OTLP, run an OpenTelemetry Collector and add that instead.
    """
    return TelemetryResponse(telemetry=await telemetries.add(_require_account_wide(caller), body))


@routes.get(TELEMETRIES_PATH)
async def list_telemetries(caller: CanManage, telemetries: TelemetryServiceDep) -> TelemetryList:
    """List the account's telemetries."""
    return TelemetryList(telemetries=await telemetries.all(caller.account))


@routes.get(TELEMETRY_PATH)
async def get_telemetry(id: TelemetryId, caller: CanManage, telemetries: TelemetryServiceDep) -> TelemetryResponse:
    """Get a telemetry. Its secret value is never returned."""
    return TelemetryResponse(telemetry=await telemetries.get(caller.account, id))


@routes.delete(TELEMETRY_PATH, status_code=204)
async def delete_telemetry(id: TelemetryId, caller: CanManage, telemetries: TelemetryServiceDep) -> None:
    """Delete a telemetry. The request is refused while a function or an unfinished task uses it."""
    await telemetries.delete(_require_account_wide(caller), id)


@routes.put("/secrets" + TELEMETRY_PATH, status_code=204)
async def update_telemetry_secret(
    id: TelemetryId,
    body: NewTelemetrySecret,
    caller: Annotated[Principal, requires(Scope.UPDATE_SECRETS)],
    telemetries: TelemetryServiceDep,
) -> None:
    """Replace a telemetry's secret, both its name and its value.

    Running instances pick up the new secret without a restart.
    """
    await telemetries.replace_secret(_require_account_wide(caller), id, body.secret)


@internal.put("", dependencies=CAN_HOLD, status_code=204)
async def hold_telemetries(
    account: AccountId, task_id: UUID, body: Telemetries, telemetries: TelemetryServiceDep
) -> None:
    """Validate the telemetry endpoints that a task uses, and block their deletion until `tasks` releases them."""
    await telemetries.hold(account, task_id, body)


@internal.delete("", dependencies=CAN_HOLD, status_code=204)
async def release_telemetries(account: AccountId, task_id: UUID, telemetries: TelemetryServiceDep) -> None:
    """Record that a task no longer uses its telemetry endpoints, so that they can be deleted."""
    await telemetries.release(account, task_id)
