"""Registers, finds, updates and deletes function versions."""

from collections.abc import Callable
from contextlib import nullcontext, suppress
from uuid import UUID, uuid4

from fnplane_api.accounts.quotas import FunctionQuota
from fnplane_api.functions import llm
from fnplane_api.functions.model import Definition, FunctionType, Visibility
from fnplane_api.secrets.service import FunctionSecrets
from fnplane_api.store import Version, VersionStore
from fnplane_core.clients.api import EVERYONE
from fnplane_core.clients.ess import SecretData
from fnplane_core.clock import Clock
from fnplane_core.errors import Invalid, NotFound
from fnplane_core.identity import Principal, Scope


class Functions:
    def __init__(
        self,
        store: VersionStore,
        secrets: FunctionSecrets,
        quota: FunctionQuota,
        on_change: Callable[[Version], None],
        clock: Clock,
    ) -> None:
        self._store = store
        self._secrets = secrets
        self._quota = quota
        self._on_change = on_change
        self._clock = clock

    async def register(
        self, caller: Principal, definition: Definition, secrets: SecretData, function_id: UUID | None
    ) -> Version:
        """Register a new function, or a new version of an existing function if `function_id` is given."""
        caller.require_cover(function_id)
        if definition.is_process:
            caller.require(Scope.RUN_PROCESS)
        earlier = await self.versions(caller, function_id) if function_id else []
        shared = llm.Shared.given_in(definition)
        for other in earlier:
            llm.require_compatible(definition, other.definition)
            definition = llm.Shared.given_in(other.definition).applied_to(definition)
        definition = shared.applied_to(definition)
        version = Version(
            account=caller.account,
            function_id=function_id or uuid4(),
            id=uuid4(),
            created_at=self._clock(),
            definition=definition,
            secret_names=list(secrets),
        )
        async with self._quota.admitting(version), self._secrets.creating(version, secrets):
            await self._store.versions.insert(version)
        await self._apply(shared, earlier)
        return version

    async def visible_to(self, caller: Principal, kinds: set[Visibility]) -> list[Version]:
        found = await self._store.versions.list(caller.account) if Visibility.PRIVATE in kinds else []
        for kind, party in ((Visibility.AUTHORIZED, caller.account), (Visibility.PUBLIC, EVERYONE)):
            found += await self._store.shared_with(party) if kind in kinds else []
        return _covered(caller, list({version.id: version for version in found}.values()))

    async def usable(self, caller: Principal, function_id: UUID, version_id: UUID | None = None) -> list[Version]:
        """Return the versions of a function that the caller may list and call, including other accounts' versions.

        For an operation that needs ownership, use `own_versions` or `get`.
        """
        named = [it for it in await self._store.open_to(caller.account, function_id) if version_id in (None, it.id)]
        if versions := _covered(caller, named):
            return versions
        caller.refuse_uncovered(function_id, version_id, named[0].account if named else None)
        if version_id:
            raise NotFound(f"Function {function_id} has no version {version_id}.")
        raise NotFound(f"There is no function {function_id}.")

    async def versions(self, caller: Principal, function_id: UUID) -> list[Version]:
        """Return the versions of the caller's own function that its credential covers, oldest first."""
        versions = _covered(caller, await self._store.versions.list(caller.account, function_id))
        if not versions:
            caller.require_cover(function_id)
            raise NotFound(f"There is no function {function_id}.")
        return versions

    async def get(self, caller: Principal, function_id: UUID, version_id: UUID) -> Version:
        """Return a version that the caller's account owns and the caller's credential covers."""
        caller.require_cover(function_id, version_id)
        return await self._store.get(caller.account, function_id, version_id)

    async def redefine(self, version: Version, **fields: object) -> Version:
        changed = await self._store.change(version, lambda it: it.changed(definition=it.definition.changed(**fields)))
        self._on_change(changed)
        return changed

    async def share(self, caller: Principal, version: Version, shared: llm.Shared) -> None:
        """Apply LLM settings to every version of the function.

        The change is not atomic. A failure may leave some versions unchanged, and repeating the request fixes that.
        """
        caller.require_cover(version.function_id)
        if version.definition.function_type is not FunctionType.LLM:
            raise Invalid("modelUpdates and llmInvocationConfig are only for LLM functions.")
        if unknown := shared.models.keys() - llm.configs_of(version.definition).keys():
            raise Invalid(f"modelUpdates: this version has no model {min(unknown)}.")
        await self._apply(shared, await self.versions(caller, version.function_id))

    async def _apply(self, shared: llm.Shared, versions: list[Version]) -> None:
        for version in versions if shared else ():
            with suppress(NotFound):
                self._on_change(
                    await self._store.change(
                        version, lambda it: it.changed(definition=shared.applied_to(it.definition))
                    )
                )

    async def delete(self, version: Version) -> None:
        while not await self._try_delete(version):
            version = await self._store.get(version.account, version.function_id, version.id)
        if not await self._store.versions.list(version.account, version.function_id):
            await self._store.owners.discard(version.function_id)
            await self._store.splits.discard(version.function_id)

    async def _try_delete(self, version: Version) -> bool:
        """Delete the version and its secrets. Return False if the version has changed since it was read."""
        async with self._secrets.following(version) if version.secret_names else nullcontext():
            deleted = await self._store.versions.delete(version)
            self._on_change(version)
        return deleted


def _covered(caller: Principal, versions: list[Version]) -> list[Version]:
    """Return the versions that the caller's credential covers, oldest first."""
    covered = (it for it in versions if caller.covers(it.function_id, it.id, shared=it.account != caller.account))
    return sorted(covered, key=lambda version: version.created_at)
