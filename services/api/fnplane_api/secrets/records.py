"""Reads and writes functions' records of their secrets in `ess`."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from uuid import UUID

from fnplane_api.secrets.copies import VersionCopies
from fnplane_api.secrets.history import VersionHistory, derive_record
from fnplane_api.secrets.model import SecretsRecord
from fnplane_api.secrets.store import RecordMarker
from fnplane_api.versions.rollout_state import RolloutStage
from fnplane_api.versions.store import FunctionVersion, VersionStore
from fnplane_contracts.errors import Conflict, NotFound, Unavailable
from fnplane_contracts.secrets import NO_VERSION, function_record_path
from fnplane_core.clients.ess import EssClient
from fnplane_core.store import Table

_WRITE_ATTEMPTS = 20


@dataclass(frozen=True)
class Roles:
    """Which of a function's versions serve its calls."""

    ranked: list[FunctionVersion]
    """First the version that serves most calls or, if none serves, the one that was meant to. A canary comes last."""
    serving: set[UUID]

    @property
    def main(self) -> FunctionVersion:
        return self.ranked[0]

    @property
    def is_settled(self) -> bool:
        """Whether the main version takes all calls, and has no part in an unfinished rollout.

        A version that is leaving may be one that never started, and is being rolled back.
        """
        return self.serving == {self.main.id} and self.main.rollout_state.stage is None


@dataclass(frozen=True)
class SecretsRecords:
    """The records of functions' secrets. A function that has never had secrets needs no request to `ess`."""

    markers: Table[RecordMarker]
    store: VersionStore
    copies: VersionCopies
    ess: EssClient

    async def roles(self, versions: list[FunctionVersion]) -> Roles:
        weights = (await self.store.split_of(versions[0].function_id, versions)).weights
        serving = {it.id for it in versions if it.status.takes_calls and (not weights or weights.get(it.id))}

        def rank(it: FunctionVersion) -> tuple[bool, bool, int, bool, datetime]:
            is_deployed = it.deployment is not None
            return not _is_incoming(it), it.id in serving, weights.get(it.id, 0), is_deployed, it.created_at

        return Roles(sorted(versions, key=rank, reverse=True), serving)

    async def read(self, versions: list[FunctionVersion]) -> SecretsRecord:
        """Return the record of the function that has these versions."""
        return (await self._read(versions))[0] if versions else SecretsRecord()

    async def is_behind(self, versions: list[FunctionVersion]) -> bool:
        """Return whether the stored record lacks the values of a version that has taken over without a rollout."""
        record, stored, _ = await self._read(versions)
        return stored is not None and record != stored

    async def change(
        self, versions: list[FunctionVersion], change: Callable[[SecretsRecord], SecretsRecord], *, binds: bool
    ) -> SecretsRecord:
        """Change and store a function's record. With `binds`, it applies to NVCF's routes too from now on."""
        function_id = versions[0].function_id

        def mark(marker: RecordMarker | None) -> RecordMarker:
            marker = marker or RecordMarker(function_id=function_id, account=versions[0].account)
            return marker.changed(binds_versions=binds or marker.binds_versions)

        for _ in range(_WRITE_ATTEMPTS):
            record, stored, ess_version = await self._read(versions)
            record = change(record)
            if stored is None and record == SecretsRecord():
                return record
            await self.markers.update((function_id,), mark)
            with suppress(Conflict):
                if record != stored:
                    data = record.model_dump(mode="json")
                    await self.ess.write(function_record_path(function_id), data, if_version=ess_version)
                return record
        raise Unavailable("Too many writers are changing these secrets.")

    async def delete(self, function_id: UUID) -> None:
        if await self.markers.get(function_id):
            await self.ess.delete(function_record_path(function_id))
            await self.markers.discard(function_id)

    async def _read(self, versions: list[FunctionVersion]) -> tuple[SecretsRecord, SecretsRecord | None, UUID]:
        """Return the record that is in effect, the stored one, and the id of the stored one's version in `ess`.

        The two differ if a version has taken over all calls without a rollout, as through NVCF's routes.
        """
        function_id, roles, secret = versions[0].function_id, await self.roles(versions), None
        if await self.markers.get(function_id):
            with suppress(NotFound):
                secret = await self.ess.read(function_record_path(function_id))
        if secret is None:
            histories = [
                VersionHistory(version, states, version.id in roles.serving)
                for version in sorted(versions, key=lambda it: it.created_at)
                if (states := await self.copies.history(version))
            ]
            proven = next((it for it in roles.ranked if not _is_on_trial(it, roles)), None)
            return derive_record(histories, proven or roles.main, is_proven=proven is not None), None, NO_VERSION
        stored = SecretsRecord.model_validate(secret.data)
        record = stored.committing(await self.copies.read(roles.main)) if roles.is_settled else stored
        return record, stored, secret.metadata.version


def _is_incoming(version: FunctionVersion) -> bool:
    return version.rollout_state.stage in (RolloutStage.ARRIVING, RolloutStage.RETURNING)


def _is_on_trial(version: FunctionVersion, roles: Roles) -> bool:
    """Return whether a rollout has brought a version's secrets, and has not finished, given that there is no record.

    A rollout that finishes stores a record, unless release 0.1 ran it, which left a fingerprint instead.
    """
    state = version.rollout_state
    is_idle = version.id not in roles.serving
    return _is_incoming(version) or bool(is_idle and state.specs and version.secret_names and not state.secrets)
