"""Keeps `ess`, the secret store, in sync with an account's registry credentials.

`ess` holds each credential's value as a separate secret. For each registry and artifact type, it also holds a combined
secret with all the matching credentials. Agents read only the combined secrets.
"""

from contextlib import AbstractAsyncContextManager, suppress
from uuid import UUID, uuid4

from fnplane_api.registries import model
from fnplane_api.registries.model import ArtifactType, RegistryCredential
from fnplane_api.registries.store import RegistryCredentials, RegistryIntent
from fnplane_api.write_intents import WriteIntentLog
from fnplane_contracts.errors import Conflict, NotFound, Unavailable
from fnplane_contracts.secrets import NO_VERSION, VersionedSecret
from fnplane_core.clients.ess import EssClient
from fnplane_core.clock import Clock
from fnplane_core.store import Keyspace, bucket_of

SWEEP_SECONDS = 30
_MAX_ATTEMPTS = 20


class RegistrySecrets:
    """Writes registry credentials to `ess`, the secret store.

    Each credential is stored twice: as a secret of its own, and in a secret that combines the account's credentials for
    the same registry. Agents read the combined secret.
    """

    def __init__(self, keyspace: Keyspace, ess: EssClient, clock: Clock) -> None:
        self._accounts = keyspace.table(RegistryCredentials)
        self._intents = WriteIntentLog(keyspace.table(RegistryIntent), self._repair, clock)
        self._ess = ess
        self._clock = clock

    async def credentials(self, account: str) -> list[RegistryCredential]:
        stored = await self._accounts.get(account)
        return stored.credentials if stored else []

    async def write(self, account: str, value_id: UUID, value: str) -> None:
        await self._ess.write(model.value_path(account, value_id), {"value": value})

    def syncing(self, account: str, registry: str, *value_ids: UUID) -> AbstractAsyncContextManager[None]:
        """Return a context manager to wrap around a change to an account's credentials for one registry.

        After the `with` block, it updates `ess` (the secret store) to match the credentials. `value_ids` identifies
        secrets in `ess` that the change may leave unused. Each of them is deleted unless a credential still refers to
        it.
        """
        id = uuid4()
        intent = RegistryIntent(
            bucket=bucket_of(id), id=id, account=account, registry=registry, value_ids=[*value_ids], since=self._clock()
        )
        return self._intents.recording(intent, Conflict)

    async def publish(self, account: str, registry: str) -> None:
        """Update the secrets in `ess` from which agents read an account's credentials for a registry.

        These secrets are normally written whenever a credential changes. An earlier release did not write them for Helm
        credentials, so they may be missing. This method is therefore called before a Helm chart is deployed.
        """
        async with self.syncing(account, registry):
            pass

    async def sweep(self) -> None:
        # For a recent intent, publish but delete no value. Its request may have written a new value to `ess`, and not
        # yet stored the credential that refers to that value.
        await self._intents.sweep(on_recent=lambda intent: self._publish(intent.account, intent.registry))

    async def _repair(self, intent: RegistryIntent) -> None:
        await self._publish(intent.account, intent.registry)
        in_use = {credential.value_id for credential in await self.credentials(intent.account)}
        for value_id in set(intent.value_ids) - in_use:
            await self._ess.delete(model.value_path(intent.account, value_id))

    async def _publish(self, account: str, registry: str) -> None:
        for kind, path in model.published_paths(account, registry).items():
            await self._publish_kind(account, registry, kind, path)

    async def _publish_kind(self, account: str, registry: str, kind: ArtifactType, path: str) -> None:
        """Update the secret from which agents read all of an account's credentials for one registry and artifact type.

        The secret is deleted if there are no such credentials. It must match the credentials in the database, which
        another request may be changing at the same time. This method therefore compares the two again after each write,
        and repeats the write until they match. It raises `Unavailable` after 20 attempts.
        """
        for _ in range(_MAX_ATTEMPTS):
            stored = await self._read(path)
            with suppress(NotFound, Conflict):
                wanted = {
                    str(credential.id): (await self._ess.read(model.value_path(account, credential.value_id))).data[
                        "value"
                    ]
                    for credential in model.credentials_for(await self.credentials(account), registry, kind)
                }
                if wanted == (stored.data if stored else {}):
                    return
                if wanted:
                    await self._ess.write(path, wanted, if_version=stored.metadata.version if stored else NO_VERSION)
                else:
                    await self._ess.delete(path)
        raise Unavailable("Too many writers are changing this registry's credentials.")

    async def _read(self, path: str) -> VersionedSecret | None:
        with suppress(NotFound):
            return await self._ess.read(path)
        return None
