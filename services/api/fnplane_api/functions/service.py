"""Registering, finding, changing and deleting function versions."""

from collections.abc import Callable
from contextlib import nullcontext
from uuid import UUID, uuid4

from fnplane_api.functions.model import Definition, FunctionType
from fnplane_api.secrets.service import FunctionSecrets
from fnplane_api.store import Version, VersionStore
from fnplane_core.clients.ess import SecretData
from fnplane_core.clock import Clock
from fnplane_core.errors import Invalid, NotFound
from fnplane_core.identity import Principal, Scope


class Functions:
    def __init__(
        self, store: VersionStore, secrets: FunctionSecrets, on_change: Callable[[Version], None], clock: Clock
    ) -> None:
        self._store = store
        self._secrets = secrets
        self._on_change = on_change
        self._clock = clock

    async def register(
        self, caller: Principal, definition: Definition, secrets: SecretData, function_id: UUID | None
    ) -> Version:
        """A new function, or with its id a new version."""
        caller.require_cover(function_id)
        if definition.is_process:
            caller.require(Scope.RUN_PROCESS)
        if function_id:
            types = {version.definition.function_type for version in await self.versions(caller, function_id)}
            if (FunctionType.LLM in types) != (definition.function_type is FunctionType.LLM):
                raise Invalid("functionType: a function's versions are either all LLM or none.")
        version = Version(
            account=caller.account,
            function_id=function_id or uuid4(),
            id=uuid4(),
            created_at=self._clock(),
            definition=definition,
            secret_names=list(secrets),
        )
        async with self._secrets.creating(version, secrets):
            await self._store.versions.insert(version)
        return version

    async def visible_to(self, caller: Principal) -> list[Version]:
        return _covered(caller, await self._store.versions.list(caller.account))

    async def versions(self, caller: Principal, function_id: UUID) -> list[Version]:
        versions = _covered(caller, await self._store.versions.list(caller.account, function_id))
        if not versions:
            caller.require_cover(function_id)
            raise NotFound(f"There is no function {function_id}.")
        return versions

    async def get(self, caller: Principal, function_id: UUID, version_id: UUID) -> Version:
        caller.require_cover(function_id, version_id)
        return await self._store.get(caller.account, function_id, version_id)

    async def redefine(self, version: Version, **fields: object) -> Version:
        changed = await self._store.change(version, lambda it: it.changed(definition=it.definition.changed(**fields)))
        self._on_change(changed)
        return changed

    async def delete(self, version: Version) -> None:
        while not await self._try_delete(version):
            version = await self._store.get(version.account, version.function_id, version.id)
        if not await self._store.versions.list(version.account, version.function_id):
            await self._store.owners.discard(version.function_id)

    async def _try_delete(self, version: Version) -> bool:
        async with self._secrets.following(version) if version.secret_names else nullcontext():
            deleted = await self._store.versions.delete(version)
            self._on_change(version)
        return deleted


def _covered(caller: Principal, versions: list[Version]) -> list[Version]:
    covered = (version for version in versions if caller.covers(version.function_id, version.id))
    return sorted(covered, key=lambda version: version.created_at)
