"""Adds, changes and deletes registry credentials.

A credential is never tested against its registry, because the registry may be reachable only from the clusters.
"""

from collections.abc import Callable
from uuid import UUID, uuid4

from fnplane_api.accounts.store import AccountStore
from fnplane_api.registries import model
from fnplane_api.registries.model import RegistryCredential
from fnplane_api.registries.schemas import CredentialPatch, NewCredential
from fnplane_api.registries.secret_sync import RegistrySecrets
from fnplane_api.registries.store import RegistryCredentials
from fnplane_api.versions.store import VersionStore
from fnplane_contracts.errors import Conflict, Invalid, NotFound
from fnplane_core.clock import Clock
from fnplane_core.store import Keyspace
from fnplane_core.store.quota import quota_reached_error


class RegistryService:
    """The operations on an account's registry credentials.

    Each change updates both the credential's metadata in the database and its value in `ess`, the secret store.
    """

    def __init__(
        self, keyspace: Keyspace, versions: VersionStore, secrets: RegistrySecrets, accounts: AccountStore, clock: Clock
    ) -> None:
        self._rows = keyspace.table(RegistryCredentials)
        self._versions = versions
        self._secrets = secrets
        self._accounts = accounts
        self._clock = clock

    async def all(self, account: str) -> list[RegistryCredential]:
        return await self._secrets.credentials(account)

    async def get(self, account: str, id: UUID) -> RegistryCredential:
        return _find(await self.all(account), id)

    async def add(self, account: str, request: NewCredential, *, system: bool = False) -> RegistryCredential:
        limit = (await self._accounts.limits(account)).max_registry_credentials_allowed
        now, value = self._clock(), request.secret.value
        credential = RegistryCredential(
            id=uuid4(),
            name=request.secret.name,
            host=request.registry_hostname,
            artifact_types=list(dict.fromkeys(request.artifact_types)),
            tags=request.tags or None,
            description=request.description or None,
            system=system,
            value_id=uuid4(),
            value_size=len(value),
            created_at=now,
            updated_at=now,
        )

        def add(credentials: list[RegistryCredential]) -> list[RegistryCredential]:
            if len(credentials) >= limit:
                raise quota_reached_error(account, "registry credentials", limit)
            return model.with_credential(credentials, credential)

        async with self._secrets.syncing(account, credential.registry, credential.value_id):
            await self._secrets.write(account, credential.value_id, value)
            await self._change(account, add)
        return credential

    async def patch(self, account: str, id: UUID, request: CredentialPatch) -> RegistryCredential:
        before = await self.get(account, id)
        kinds = list(dict.fromkeys([*before.artifact_types, *request.artifact_type_enums]))
        after = before.changed(artifact_types=kinds, updated_at=self._clock())
        if secret := request.secret:
            after = after.changed(name=secret.name, value_id=uuid4(), value_size=len(secret.value))
        async with self._secrets.syncing(account, before.registry, before.value_id, after.value_id):
            if secret:
                await self._secrets.write(account, after.value_id, secret.value)
            await self._change(
                account, lambda credentials: model.with_credential(_require_unchanged(credentials, before), after)
            )
        return after

    async def delete(self, account: str, id: UUID) -> None:
        """Delete a registry credential, or raise `Invalid` if it must be kept.

        A credential must be kept if it was created together with the account. It must also be kept if one of the
        account's functions downloads something from its registry, such as an image or a Helm chart, that no other
        credential covers.
        """
        credential = await self.get(account, id)
        if credential.system:
            raise Invalid(f"Registry credential {id} was made with the account, and can only be changed.")
        versions = await self._versions.versions.list(account)

        def delete(credentials: list[RegistryCredential]) -> list[RegistryCredential]:
            remaining = [other for other in _require_unchanged(credentials, credential) if other.id != id]
            lost = _covered_registries([credential]) - _covered_registries(remaining)
            if dependent := next(
                (version for version in versions if not lost.isdisjoint(model.required_registries(version.definition))),
                None,
            ):
                raise Invalid(
                    f"Function {dependent.function_id} uses {credential.host}, which has no other credential."
                )
            return remaining

        async with self._secrets.syncing(account, credential.registry, credential.value_id):
            await self._change(account, delete)

    async def discard(self, account: str, credential: RegistryCredential) -> None:
        """Delete a registry credential, without the checks that apply when a user deletes one.

        It is deleted even if a function needs it, or if it was added when its account was created.
        """
        async with self._secrets.syncing(account, credential.registry, credential.value_id):
            await self._change(
                account,
                lambda credentials: [
                    other for other in _require_unchanged(credentials, credential) if other != credential
                ],
            )

    async def _change(
        self, account: str, change: Callable[[list[RegistryCredential]], list[RegistryCredential]]
    ) -> None:
        def apply(stored: RegistryCredentials | None) -> RegistryCredentials:
            stored = stored or RegistryCredentials(account=account)
            return stored.changed(credentials=change(stored.credentials))

        await self._rows.update((account,), apply)


def _covered_registries(credentials: list[RegistryCredential]) -> set[tuple[str, model.ArtifactType]]:
    return {(credential.registry, kind) for credential in credentials for kind in credential.artifact_types}


def _find(credentials: list[RegistryCredential], id: UUID) -> RegistryCredential:
    for credential in credentials:
        if credential.id == id:
            return credential
    raise NotFound(f"There is no registry credential {id}.")


def _require_unchanged(credentials: list[RegistryCredential], expected: RegistryCredential) -> list[RegistryCredential]:
    """Check that no other request has changed a registry credential, and return `credentials` as it is.

    `expected` is the credential as it was read earlier. Raise `Conflict` if its entry in `credentials` now differs.
    """
    if _find(credentials, expected.id) != expected:
        raise Conflict(f"Registry credential {expected.id} has just been changed by another request.")
    return credentials
