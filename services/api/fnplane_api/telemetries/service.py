"""Adds, changes and deletes telemetries, and protects those that are in use from deletion."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from uuid import UUID, uuid4

from fnplane_api.accounts.store import AccountStore
from fnplane_api.telemetries import model
from fnplane_api.telemetries.credentials import TelemetryCredentials
from fnplane_api.telemetries.model import Telemetry
from fnplane_api.telemetries.schemas import NewTelemetry
from fnplane_api.telemetries.store import AccountTelemetries, TelemetryHold
from fnplane_api.versions.store import FunctionVersion, VersionStore
from fnplane_api.write_intents import STALE_AFTER
from fnplane_contracts.definitions import NamedSecret
from fnplane_contracts.errors import Invalid, NotFound, Unavailable
from fnplane_contracts.telemetries import Telemetries
from fnplane_core.clock import Clock
from fnplane_core.net.egress import EgressGuard
from fnplane_core.store import Table
from fnplane_core.store.quota import quota_reached_error

_MAX_ATTEMPTS = 20


@dataclass(frozen=True)
class TelemetryService:
    """The operations on an account's telemetries (saved destinations for logs, metrics and traces).

    They include placing and releasing holds. A hold keeps a telemetry from being deleted while it is in use.
    """

    rows: Table[AccountTelemetries]
    credentials: TelemetryCredentials
    versions: VersionStore
    accounts: AccountStore
    egress_guard: EgressGuard
    on_change: Callable[[FunctionVersion], None]
    clock: Clock

    async def all(self, account: str) -> list[Telemetry]:
        return (await self._row(account)).telemetries

    async def get(self, account: str, id: UUID) -> Telemetry:
        return _find(await self._row(account), id)

    async def add(self, account: str, request: NewTelemetry) -> Telemetry:
        telemetry = Telemetry(
            telemetry_id=uuid4(),
            name=request.secret.name,
            endpoint=request.endpoint,
            protocol=request.protocol,
            provider=request.provider,
            types=list(dict.fromkeys(request.types)),
            created_at=self.clock(),
        )
        model.validate(telemetry, self.egress_guard)
        destination = telemetry.destination(request.secret)
        limit = (await self.accounts.limits(account)).max_telemetries_allowed

        def add(row: AccountTelemetries) -> AccountTelemetries:
            if len(row.telemetries) >= limit:
                raise quota_reached_error(account, "telemetries", limit)
            return row.changed(telemetries=model.with_telemetry(row.telemetries, telemetry))

        async with self.credentials.syncing(account, telemetry.telemetry_id):
            await self.credentials.write(account, telemetry.telemetry_id, destination)
            await self._change(account, add)
        return telemetry

    async def replace_secret(self, account: str, id: UUID, secret: NamedSecret) -> None:
        """Replace a telemetry's secret, and notify the instances of the functions that use it.

        All instances also poll for the secret, so a crash before the notification only delays the change.
        """
        destination = (await self.get(account, id)).destination(secret)

        def rename(row: AccountTelemetries) -> AccountTelemetries:
            return row.changed(
                telemetries=model.with_telemetry(row.telemetries, _find(row, id).changed(name=secret.name))
            )

        async with self.credentials.syncing(account, id):
            await self._change(account, rename)
            await self.credentials.write(account, id, destination)
        for version in await self._versions_using(account, id):
            with suppress(NotFound):
                self.on_change(await self.versions.change(version, _with_new_secrets))

    async def delete(self, account: str, id: UUID) -> None:
        await self.get(account, id)
        async with self.credentials.syncing(account, id):
            for _ in range(_MAX_ATTEMPTS):
                # Read the row before the versions. A function that is stored after we list the versions has added a
                # hold to the row, so our conditional write then fails.
                row = self._without_expired_holds(await self._row(account))
                telemetry = _find(row, id)
                for version in await self._versions_using(account, id):
                    raise Invalid(f"Function {version.function_id} uses telemetry {telemetry.name}.")
                for holder, hold in row.holds.items():
                    if id in hold.ids:
                        user = "A function that is being registered" if hold.until else f"Task {holder}"
                        raise Invalid(f"{user} uses telemetry {telemetry.name}.")
                if await self.rows.replace(
                    row.changed(telemetries=[other for other in row.telemetries if other != telemetry])
                ):
                    return
            raise Unavailable("Too many writers are changing this account's telemetries.")

    async def any_held(self, account: str) -> bool:
        """Return whether a task, or a function that is still being registered, uses any of the account's telemetries.

        Functions that are already stored are not checked.
        """
        return any(hold.ids for hold in self._without_expired_holds(await self._row(account)).holds.values())

    async def hold(self, account: str, holder: UUID, wanted: Telemetries, until: datetime | None = None) -> None:
        """Protect the telemetry endpoints in `wanted` from deletion, because a task or a new function uses them.

        `holder` is an id for that use. The protection lasts until it is released under the same id, or until the time
        `until` if one is given.

        Raise an error if an endpoint does not exist, or does not accept the kind of data (logs, metrics or traces) that
        is to be sent to it.
        """

        def hold(row: AccountTelemetries) -> AccountTelemetries:
            for signal, id in wanted.ids.items():
                if signal not in (telemetry := _find(row, id, "telemetries: this")).types:
                    raise Invalid(f"telemetries: {telemetry.name} does not have the type {signal}.")
            return row.changed(
                holds=row.holds | {str(holder): TelemetryHold(ids=list(wanted.ids.values()), until=until)}
            )

        await self._change(account, hold)

    async def release(self, account: str, holder: UUID) -> None:
        if str(holder) in (await self._row(account)).holds:
            await self._change(
                account,
                lambda row: row.changed(
                    holds={holder_id: hold for holder_id, hold in row.holds.items() if holder_id != str(holder)}
                ),
            )

    @asynccontextmanager
    async def holding(self, account: str, wanted: Telemetries | None) -> AsyncIterator[None]:
        """Protect telemetries from deletion while the `with` block stores a function that uses them."""
        if wanted is None:
            yield
            return
        holder = uuid4()
        await self.hold(account, holder, wanted, until=self.clock() + STALE_AFTER)
        try:
            yield
        finally:
            with suppress(Unavailable):
                await self.release(account, holder)

    async def _versions_using(self, account: str, id: UUID) -> list[FunctionVersion]:
        versions = await self.versions.versions.list(account)
        return [
            version
            for version in versions
            if version.definition.telemetries and id in version.definition.telemetries.ids.values()
        ]

    async def _row(self, account: str) -> AccountTelemetries:
        return await self.rows.get(account) or AccountTelemetries(account=account)

    async def _change(self, account: str, change: Callable[[AccountTelemetries], AccountTelemetries]) -> None:
        await self.rows.update(
            (account,), lambda row: change(self._without_expired_holds(row or AccountTelemetries(account=account)))
        )

    def _without_expired_holds(self, row: AccountTelemetries) -> AccountTelemetries:
        now = self.clock()
        return row.changed(
            holds={holder_id: hold for holder_id, hold in row.holds.items() if hold.until is None or hold.until > now}
        )


def _find(row: AccountTelemetries, id: UUID, subject: str = "This") -> Telemetry:
    for telemetry in row.telemetries:
        if telemetry.telemetry_id == id:
            return telemetry
    raise NotFound(f"{subject} account has no telemetry {id}.")


def _with_new_secrets(version: FunctionVersion) -> FunctionVersion:
    """Return a copy of the version that, once stored, makes its running instances fetch their secrets again.

    Two counters are increased by one. The deployment's `generation` causes the version to be sent to its clusters
    again. `secrets_revision` then shows the agents that the secrets have changed.
    """
    deployment = version.deployment
    return version.changed(
        secrets_revision=version.secrets_revision + 1,
        deployment=deployment and deployment.changed(generation=deployment.generation + 1),
    )
