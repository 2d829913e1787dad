"""Registers, finds, updates and deletes function versions."""

from collections.abc import Callable
from contextlib import suppress
from uuid import UUID, uuid4

from fnplane_api.bundles.holds import BundleHolds
from fnplane_api.functions.quota import FunctionQuota
from fnplane_api.secrets.service import FunctionSecrets
from fnplane_api.versions.store import FunctionVersion, VersionStore
from fnplane_contracts.api import llm
from fnplane_contracts.api.functions import FunctionDefinition, FunctionType, Visibility
from fnplane_contracts.errors import Invalid, NotFound
from fnplane_contracts.routing import EVERYONE
from fnplane_contracts.scopes import Scope
from fnplane_contracts.secrets import SecretData
from fnplane_core.clock import Clock
from fnplane_core.identity import Principal


class FunctionService:
    """The operations on function versions.

    A credential can be restricted to some functions or versions. The operations that take a `caller` enforce that
    restriction.
    """

    def __init__(
        self,
        store: VersionStore,
        secrets: FunctionSecrets,
        quota: FunctionQuota,
        bundles: BundleHolds,
        on_change: Callable[[FunctionVersion], None],
        on_delete: Callable[[FunctionVersion], None],
        collect_bundles: Callable[[str], None],
        clock: Clock,
    ) -> None:
        self._store = store
        self._secrets = secrets
        self._quota = quota
        self._bundles = bundles
        self._on_change = on_change
        self._on_delete = on_delete
        self._collect_bundles = collect_bundles
        self._clock = clock

    async def register(
        self, caller: Principal, definition: FunctionDefinition, secrets: SecretData, function_id: UUID | None
    ) -> FunctionVersion:
        """Register a new function, or a new version of an existing function if `function_id` is given."""
        caller.require_covers(function_id)
        earlier = await self.own_versions(caller, function_id) if function_id else []
        return await self.add(caller, definition, secrets, earlier, function_id or uuid4(), uuid4())

    async def add(
        self,
        caller: Principal,
        definition: FunctionDefinition,
        secrets: SecretData,
        earlier: list[FunctionVersion],
        function_id: UUID,
        version_id: UUID,
    ) -> FunctionVersion:
        """Store a version under the given ids, after the function's `earlier` versions.

        All versions of an LLM function share their LLM settings, so those that it gives are also written to them.
        """
        version = FunctionVersion(
            account=caller.account,
            function_id=function_id,
            id=version_id,
            created_at=self._clock(),
            definition=admit_version(caller, definition, earlier),
            secret_names=list(secrets),
            isolates_packages=_must_isolate_packages(caller, definition, earlier),
        )
        async with (
            self._bundles.holding(version.account, version.id, definition.bundle, secrets),
            self._quota.admitting(version),
            self._secrets.creating(version, secrets),
        ):
            await self._store.versions.insert(version)
        self._on_change(version)
        await self.apply_llm_settings(llm.SharedLlmSettings.from_definition(definition), earlier)
        return version

    async def visible_to(self, caller: Principal, visibilities: set[Visibility]) -> list[FunctionVersion]:
        versions = await self._store.versions.list(caller.account) if Visibility.PRIVATE in visibilities else []
        for visibility, party in ((Visibility.AUTHORIZED, caller.account), (Visibility.PUBLIC, EVERYONE)):
            versions += await self._store.shared_with(party) if visibility in visibilities else []
        return _covered_versions(caller, list({version.id: version for version in versions}.values()))

    async def usable_versions(
        self, caller: Principal, function_id: UUID, version_id: UUID | None = None
    ) -> list[FunctionVersion]:
        """Return the versions of a function that the caller may list and call, or only the version `version_id`.

        Raise an error instead of returning an empty list. The function may belong to another account that has shared
        it. For an operation that only the owner may perform, use `own_versions` or `get`.
        """
        candidates = [
            version
            for version in await self._store.open_to(caller.account, function_id)
            if version_id in (None, version.id)
        ]
        if versions := _covered_versions(caller, candidates):
            return versions
        caller.refuse_uncovered(function_id, version_id, candidates[0].account if candidates else None)
        if version_id:
            raise NotFound(f"Function {function_id} has no version {version_id}.")
        raise NotFound(f"There is no function {function_id}.")

    async def own_versions(self, caller: Principal, function_id: UUID) -> list[FunctionVersion]:
        """Return the versions of a function that the caller's account owns, oldest first.

        If the caller's credential is restricted to some versions, only those are returned. Raise `NotFound` or
        `Forbidden` instead of returning an empty list.
        """
        versions = _covered_versions(caller, await self._store.versions.list(caller.account, function_id))
        if not versions:
            caller.require_covers(function_id)
            raise NotFound(f"There is no function {function_id}.")
        return versions

    async def get(self, caller: Principal, function_id: UUID, version_id: UUID) -> FunctionVersion:
        """Return a version that the caller's account owns, if the caller's credential gives access to that version."""
        caller.require_covers(function_id, version_id)
        return await self._store.get(caller.account, function_id, version_id)

    async def update_definition(self, version: FunctionVersion, **fields: object) -> FunctionVersion:
        changed = await self._store.change(
            version, lambda current: current.changed(definition=current.definition.changed(**fields))
        )
        self._on_change(changed)
        return changed

    async def update_llm_settings(
        self, caller: Principal, version: FunctionVersion, llm_settings: llm.SharedLlmSettings
    ) -> None:
        """Apply LLM settings to every version of the function.

        The change is not atomic. A failure may leave some versions unchanged, and repeating the request fixes that.
        """
        caller.require_covers(version.function_id)
        if version.definition.function_type is not FunctionType.LLM:
            raise Invalid("modelUpdates and llmInvocationConfig are only for LLM functions.")
        if unknown := llm_settings.models.keys() - llm.llm_configs_of(version.definition).keys():
            raise Invalid(f"modelUpdates: this version has no model {min(unknown)}.")
        await self.apply_llm_settings(llm_settings, await self.own_versions(caller, version.function_id))

    async def apply_llm_settings(self, llm_settings: llm.SharedLlmSettings, versions: list[FunctionVersion]) -> None:
        for version in versions if llm_settings else ():
            with suppress(NotFound):
                self._on_change(
                    await self._store.change(
                        version, lambda current: current.changed(definition=llm_settings.applied_to(current.definition))
                    )
                )

    async def delete(self, version: FunctionVersion) -> None:
        while not await self._try_delete(version):
            version = await self._store.get(version.account, version.function_id, version.id)
        if version.definition.bundle:
            self._collect_bundles(version.account)
        if not await self._store.versions.list(version.account, version.function_id):
            await self._store.owners.discard(version.function_id)
            await self._store.splits.discard(version.function_id)

    async def _try_delete(self, version: FunctionVersion) -> bool:
        """Delete the version and its secrets. Return False if the version has changed since it was read."""
        async with self._secrets.deleting(version):
            deleted = await self._store.versions.delete(version)
            self._on_delete(version)
        return deleted


def admit_version(
    caller: Principal, definition: FunctionDefinition, earlier: list[FunctionVersion]
) -> FunctionDefinition:
    """Check that the caller may add a version, and return its definition with the LLM settings that it inherits."""
    if definition.is_process:
        caller.require(Scope.RUN_PROCESS)
    own_settings = llm.SharedLlmSettings.from_definition(definition)
    for other in earlier:
        llm.require_compatible(definition, other.definition)
        definition = llm.SharedLlmSettings.from_definition(other.definition).applied_to(definition)
    return own_settings.applied_to(definition)


def _must_isolate_packages(caller: Principal, definition: FunctionDefinition, earlier: list[FunctionVersion]) -> bool:
    """Return whether a credential that is restricted to some functions may have chosen a new version's packages.

    A package's build can change every environment that is installed beside it, and so take over other functions. The
    earlier versions count because `fnplane deploy` reuses their pins, whoever runs it.
    """
    lock = _lock_of(definition)
    reuses_pins = lock is not None and any(it.isolates_packages and _lock_of(it.definition) == lock for it in earlier)
    return reuses_pins or not caller.covers()


def _lock_of(definition: FunctionDefinition) -> str | None:
    return definition.bundle.environment.lock if definition.bundle and definition.bundle.environment else None


def _covered_versions(caller: Principal, versions: list[FunctionVersion]) -> list[FunctionVersion]:
    """Return the versions that the caller's credential gives access to, oldest first."""
    covered = (
        version
        for version in versions
        if caller.covers(version.function_id, version.id, shared=version.account != caller.account)
    )
    return sorted(covered, key=lambda version: version.created_at)
