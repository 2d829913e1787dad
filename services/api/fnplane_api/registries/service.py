"""Adds, changes and deletes registry credentials.

No registry is contacted, because it may be reachable only from the clusters.
"""

from collections.abc import Callable
from uuid import UUID, uuid4

from fnplane_api.accounts.store import Accounts
from fnplane_api.registries import model
from fnplane_api.registries.model import Credential
from fnplane_api.registries.schemas import CredentialPatch, NewCredential
from fnplane_api.registries.store import RegistryCredentials
from fnplane_api.registries.values import Values
from fnplane_api.store import VersionStore
from fnplane_core.clock import Clock
from fnplane_core.errors import Conflict, Invalid, NotFound
from fnplane_core.quota import reached
from fnplane_core.store import Keyspace


class Registries:
    def __init__(
        self, keyspace: Keyspace, versions: VersionStore, values: Values, accounts: Accounts, clock: Clock
    ) -> None:
        self._rows = keyspace.table(RegistryCredentials)
        self._versions = versions
        self._values = values
        self._accounts = accounts
        self._clock = clock

    async def all(self, account: str) -> list[Credential]:
        return await self._values.credentials(account)

    async def get(self, account: str, id: UUID) -> Credential:
        return _find(await self.all(account), id)

    async def add(self, account: str, given: NewCredential, *, system: bool = False) -> Credential:
        limit = (await self._accounts.limits(account)).max_registry_credentials_allowed
        now, value = self._clock(), given.secret.value
        credential = Credential(
            id=uuid4(),
            name=given.secret.name,
            host=given.registry_hostname,
            artifact_types=list(dict.fromkeys(given.artifact_types)),
            tags=given.tags or None,
            description=given.description or None,
            system=system,
            value_id=uuid4(),
            value_size=len(value),
            created_at=now,
            updated_at=now,
        )

        def add(credentials: list[Credential]) -> list[Credential]:
            if len(credentials) >= limit:
                raise reached(account, "registry credentials", limit)
            return model.with_one(credentials, credential)

        async with self._values.following(account, credential.registry, credential.value_id):
            await self._values.write(account, credential.value_id, value)
            await self._change(account, add)
        return credential

    async def patch(self, account: str, id: UUID, given: CredentialPatch) -> Credential:
        before = await self.get(account, id)
        kinds = list(dict.fromkeys([*before.artifact_types, *given.artifact_type_enums]))
        after = before.changed(artifact_types=kinds, updated_at=self._clock())
        if secret := given.secret:
            after = after.changed(name=secret.name, value_id=uuid4(), value_size=len(secret.value))
        async with self._values.following(account, before.registry, before.value_id, after.value_id):
            if secret:
                await self._values.write(account, after.value_id, secret.value)
            await self._change(account, lambda credentials: model.with_one(_holding(credentials, before), after))
        return after

    async def delete(self, account: str, id: UUID) -> None:
        """Delete a credential, unless it was created with the account or is the last one for a registry in use.

        A registry is in use if one of the account's functions downloads that type of artifact from it.
        """
        credential = await self.get(account, id)
        if credential.system:
            raise Invalid(f"Registry credential {id} was made with the account, and can only be changed.")
        versions = await self._versions.versions.list(account)

        def delete(credentials: list[Credential]) -> list[Credential]:
            rest = [it for it in _holding(credentials, credential) if it.id != id]
            lost = _served([credential]) - _served(rest)
            if user := next((it for it in versions if not lost.isdisjoint(model.needs(it.definition))), None):
                raise Invalid(f"Function {user.function_id} uses {credential.host}, which has no other credential.")
            return rest

        async with self._values.following(account, credential.registry, credential.value_id):
            await self._change(account, delete)

    async def discard(self, account: str, credential: Credential) -> None:
        """Delete a credential, even if it was created with the account or a function needs it."""
        async with self._values.following(account, credential.registry, credential.value_id):
            await self._change(account, lambda all: [it for it in _holding(all, credential) if it != credential])

    async def _change(self, account: str, change: Callable[[list[Credential]], list[Credential]]) -> None:
        def apply(stored: RegistryCredentials | None) -> RegistryCredentials:
            stored = stored or RegistryCredentials(account=account)
            return stored.changed(credentials=change(stored.credentials))

        await self._rows.update((account,), apply)


def _served(credentials: list[Credential]) -> set[tuple[str, model.ArtifactType]]:
    return {(it.registry, kind) for it in credentials for kind in it.artifact_types}


def _find(credentials: list[Credential], id: UUID) -> Credential:
    for credential in credentials:
        if credential.id == id:
            return credential
    raise NotFound(f"There is no registry credential {id}.")


def _holding(credentials: list[Credential], expected: Credential) -> list[Credential]:
    """Return `credentials`, or raise `Conflict` if the entry for `expected` has changed since it was read."""
    if _find(credentials, expected.id) != expected:
        raise Conflict(f"Registry credential {expected.id} has just been changed by another request.")
    return credentials
