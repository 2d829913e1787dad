"""Sets, plans and updates a function's secrets, and keeps them in `ess` for exactly as long as their owner exists."""

from collections.abc import AsyncIterator, Callable, Collection
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext, suppress
from dataclasses import replace
from typing import Any
from uuid import uuid4

from fnplane_api.secrets.copies import VersionCopies, require_usable, require_valid
from fnplane_api.secrets.history import has_fingerprint
from fnplane_api.secrets.model import SecretsPlan, SecretsRecord, differing_names
from fnplane_api.secrets.records import SecretsRecords
from fnplane_api.secrets.store import RecordMarker, SecretsIntent
from fnplane_api.versions.rollout_state import RolloutStage
from fnplane_api.versions.store import FunctionVersion, VersionStore, secrets_path
from fnplane_api.write_intents import STALE_AFTER, WriteIntentLog
from fnplane_contracts.api.secrets import SecretView
from fnplane_contracts.errors import Invalid, NotFound
from fnplane_contracts.secrets import SecretData
from fnplane_core.clients.ess import EssClient
from fnplane_core.clock import Clock, age
from fnplane_core.store import Keyspace, bucket_of


class FunctionSecrets:
    """The operations on the secrets of functions and of their versions.

    A change is written to the function's record first, and then to its deployed versions. If a crash comes between the
    two, a periodic job finishes the change. Any other version catches up before it is next deployed.
    """

    def __init__(
        self,
        keyspace: Keyspace,
        store: VersionStore,
        ess: EssClient,
        on_change: Callable[[FunctionVersion], None],
        clock: Clock,
    ) -> None:
        self._intents = WriteIntentLog(keyspace.table(SecretsIntent), self._repair, clock)
        self._copies = VersionCopies(store, ess, on_change)
        self._records = SecretsRecords(keyspace.table(RecordMarker), store, self._copies, ess)
        self._store = store
        self._ess = ess
        self._clock = clock

    async def plan(
        self,
        versions: list[FunctionVersion],
        offered: SecretData,
        listed: Collection[str],
        same_code: Collection[FunctionVersion],
    ) -> SecretsPlan:
        """Return the secrets that a deploy results in, without changing anything.

        `versions` are all of the function's versions, `offered` the values that the deploy carries, and `listed` the
        names that its definition needs. `same_code` are the versions that have that definition. If one of them is a
        canary, the deploy continues its rollout, so its values count in place of the function's.
        """
        record = await self._records.read(versions)
        results = {version.id: record.up_to_date(await self._copies.read(version)) for version in same_code}
        if record.new_names(offered) and await has_fingerprint(offered, record.fingerprints):
            record = record.replacing(offered.items())
        for version in same_code:
            if version.deployment and version.rollout_state.stage is RolloutStage.ARRIVING:
                record = record.changed(values=record.values | results[version.id])
        plan = record.plan(offered, listed)
        if removed := [name for name in plan.ignored if name in plan.missing]:
            raise Invalid(
                f"secrets: the given value of {removed[0]} was removed or replaced earlier, and the function has no "
                "other. Give a new value, or bring this one back with `fnplane secret set`."
            )
        identical = [id for id, values in results.items() if not differing_names(values, plan.values)]
        return replace(plan, identical=identical)

    async def values_of(self, version: FunctionVersion) -> SecretData:
        """Return the secrets that a version would have after `bring_up_to_date`, without changing anything."""
        versions = await self._versions_beside(version)
        held = await self._copies.read(next((it for it in versions if it.id == version.id), version))
        return (await self._records.read(versions)).up_to_date(held)

    async def require_needed_secrets(self, version: FunctionVersion, versions: list[FunctionVersion]) -> None:
        """Raise `Invalid` if `version`, one of a function's `versions`, needs a secret that has been removed."""
        if version.definition.needed_secrets:
            held = await self._copies.read(version)
            values = (await self._records.read(versions)).up_to_date(held)
            if differing_names(held, values):
                require_usable(version, values)

    async def bring_up_to_date(self, version: FunctionVersion) -> None:
        """Give a version the current values in place of replaced ones, and the names that were added to the function.

        The version is not written if nothing differs. Raise `Invalid` if it needs a secret that has been removed.
        """
        version = await self._store.get(version.account, version.function_id, version.id)
        versions, held = await self._versions_beside(version), await self._copies.read(version)
        differs = differing_names(held, (await self._records.read(versions)).up_to_date(held))
        if differs or version.changing_secrets or await self._records.is_behind(versions):
            async with self._syncing(version):
                # The record is stored first, because the versions that it is derived from are about to change.
                await self._records.change(versions, lambda record: record, binds=False)
                await self._update(version)

    async def prepare_to_serve(self, version: FunctionVersion) -> None:
        """Bring a version up to date that is deployed or given traffic without a rollout.

        If only NVCF's routes have been used on the function, each version keeps its own values, as in NVCF.
        """
        marker = await self._records.markers.get(version.function_id)
        if (marker and marker.binds_versions) or version.rollout_state.specs:
            await self.bring_up_to_date(version)

    async def commit(self, version: FunctionVersion) -> None:
        """Make the values of a version that has taken over all calls the function's, except for replaced ones.

        A new value also replaces those of earlier versions that never took over, such as an abandoned canary.
        """
        if held := await self._copies.read(version):
            async with self._syncing(version):
                if versions := await self._versions_beside(version):
                    earlier = [it for it in versions if it.created_at < version.created_at]
                    old = await self._held_values(earlier, (await self._records.read(versions)).new_names(held))
                    await self._records.change(versions, lambda it: it.committing(held).replacing(old), binds=True)

    async def describe(self, versions: list[FunctionVersion]) -> list[SecretView]:
        """List the secrets of the function that has these versions, without their values."""
        in_use = await self._versions_in_use(versions)
        names = {*(await self._records.read(versions)).values, *(name for it in in_use for name in it.secret_names)}
        return [
            SecretView(
                name=name,
                version_ids=[it.id for it in in_use if name in it.secret_names],
                is_variable=any(name in (it.definition.secret_environment or ()) for it in in_use),
            )
            for name in sorted(names)
        ]

    async def set(self, versions: list[FunctionVersion], data: SecretData) -> None:
        """Add or replace a function's secrets by name. Every other value that a version has for them is replaced."""
        in_use = await self._versions_in_use(versions)
        added = [name for name in data if any(name not in version.secret_names for version in in_use)]
        old = await self._held_values(versions, data)
        held = [(version, await self._copies.read(version)) for version in in_use]

        def change(record: SecretsRecord) -> SecretsRecord:
            record = record.setting(data, added).replacing(old)
            for version, values in held:
                require_usable(version, record.up_to_date(values))
            return record

        await self._change_function(versions, change)

    async def unset(self, versions: list[FunctionVersion], name: str) -> None:
        """Remove a secret from a function. Raise `Invalid` if a deployed version needs it."""
        for version in versions:
            if version.deployment and name in version.definition.needed_secrets:
                raise Invalid(
                    f"Version {version.id} is deployed, and needs the secret {name}. "
                    "Deploy the function without it, or undeploy that version, first."
                )
        old = await self._held_values(versions, [name])
        if not old and name not in (await self._records.read(versions)).values:
            raise NotFound(f"Function {versions[0].function_id} has no secret {name}.")
        await self._change_function(versions, lambda record: record.removing(name).replacing(old))

    async def merge(self, version: FunctionVersion, data: SecretData, *, covers_function: bool = True) -> None:
        """Add or replace one version's secrets by name. If it is the main version, they become the function's too.

        For any other version, only a caller who `covers_function` changes which values count as replaced.
        """
        versions, held = await self._versions_beside(version), await self._copies.read(version)
        require_usable(version, held | data)
        is_main = (await self._records.roles(versions or [version])).main.id == version.id

        def change(record: SecretsRecord) -> SecretsRecord:
            if not (is_main or covers_function):
                return record
            record = record.setting(data, (it for it in data if it not in held)) if is_main else record.allowing(data)
            return record.replacing((it, held[it]) for it in differing_names(held, held | data) if it in held)

        async def merged(current: SecretData) -> SecretData:
            return current | data

        async with self._syncing(version):
            await self._records.change(versions or [version], change, binds=False)
            await self._copies.change(version, merged)

    @asynccontextmanager
    async def creating(self, version: FunctionVersion, data: SecretData) -> AsyncIterator[None]:
        """Write a new function version's secrets to `ess`, the secret store, before the `with` block runs.

        The caller must store the version's record inside the block. If it does not, the secrets are deleted again.
        """
        require_valid(version, data)
        if not data:
            yield
            return
        async with self._syncing(version):
            await self._ess.write(secrets_path(version.function_id, version.id), data)
            yield

    @asynccontextmanager
    async def deleting(self, version: FunctionVersion) -> AsyncIterator[None]:
        """Delete a version's secrets if the `with` block deletes it, and the function's if it was the last version."""
        has_secrets = version.has_secrets_file or await self._records.markers.get(version.function_id)
        async with self._syncing(version) if has_secrets else nullcontext():
            yield

    async def sweep(self) -> None:
        await self._intents.sweep()

    async def _change_function(
        self, versions: list[FunctionVersion], change: Callable[[SecretsRecord], SecretsRecord]
    ) -> None:
        async with self._syncing(versions[0]):
            await self._records.change(versions, change, binds=True)
            # The versions are listed again, to find one that was deployed just before the record was written.
            if current := await self._versions_beside(versions[0]):
                for version in await self._versions_in_use(current):
                    # A version that is not deployed may need a removed secret. It is refused when it is next deployed.
                    with suppress(NotFound) if version.deployment else suppress(NotFound, Invalid):
                        await self._update(version)

    async def _update(self, version: FunctionVersion) -> None:
        async def up_to_date(held: SecretData) -> SecretData:
            # The record is read after the copy, so a writer with an older record fails the copy's conditional write.
            return (await self._records.read(await self._versions_beside(version))).up_to_date(held)

        await self._copies.change(version, up_to_date)

    async def _held_values(self, versions: list[FunctionVersion], names: Collection[str]) -> list[tuple[str, Any]]:
        """Return each value that any of the versions has for one of `names`, with its name."""
        copies = [await self._copies.read(it) for it in versions if any(name in names for name in it.secret_names)]
        return [(name, value) for copy in copies for name, value in copy.items() if name in names]

    async def _versions_in_use(self, versions: list[FunctionVersion]) -> list[FunctionVersion]:
        """Return the versions that a change of the function's secrets is written to at once."""
        return [it for it in versions if it.deployment] or [(await self._records.roles(versions)).main]

    async def _versions_beside(self, version: FunctionVersion) -> list[FunctionVersion]:
        """Return all versions of this version's function, as they are now."""
        return await self._store.versions.list(version.account, version.function_id)

    def _syncing(self, version: FunctionVersion) -> AbstractAsyncContextManager[None]:
        """Return a context manager that keeps secrets from outliving their version or function.

        When the `with` block ends, it checks whether they exist, and deletes their secrets if not. After an outage or
        an unexpected error, a periodic job makes that check later instead.
        """
        intent = SecretsIntent(
            bucket=bucket_of(version.id),
            id=uuid4(),
            version_id=version.id,
            account=version.account,
            function_id=version.function_id,
            since=self._clock(),
        )
        return self._intents.recording(intent)

    async def _repair(self, intent: SecretsIntent) -> None:
        versions = await self._store.versions.list(intent.account, intent.function_id)
        if all(version.id != intent.version_id for version in versions):
            await self._ess.delete(secrets_path(intent.function_id, intent.version_id))
        if not versions:
            await self._records.delete(intent.function_id)
        elif age(intent.since, self._clock()) > STALE_AFTER:  # The change was interrupted.
            for version in versions:
                with suppress(NotFound, Invalid):
                    if version.changing_secrets:
                        await self._copies.change(version, _unchanged)
                    if version.deployment:
                        await self.prepare_to_serve(version)


async def _unchanged(values: SecretData) -> SecretData:
    return values
