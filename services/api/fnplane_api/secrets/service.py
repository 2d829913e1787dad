"""Keeps a version's secrets in `ess` for exactly as long as the version exists."""

from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from uuid import uuid4

from fnplane_api.secrets.store import SecretsIntent
from fnplane_api.versions.store import FunctionVersion, VersionStore, secrets_path
from fnplane_api.write_intents import WriteIntentLog
from fnplane_contracts.errors import Invalid
from fnplane_contracts.routing import FunctionStatus
from fnplane_contracts.secrets import SecretData
from fnplane_core.clients.ess import EssClient
from fnplane_core.clock import Clock
from fnplane_core.store import Keyspace, bucket_of


class FunctionSecrets:
    """Writes versions' secrets to `ess`, and deletes the secrets of versions that no longer exist."""

    def __init__(
        self,
        keyspace: Keyspace,
        store: VersionStore,
        ess: EssClient,
        on_change: Callable[[FunctionVersion], None],
        clock: Clock,
    ) -> None:
        self._intents = WriteIntentLog(keyspace.table(SecretsIntent), self._repair, clock)
        self._store = store
        self._ess = ess
        self._on_change = on_change
        self._clock = clock

    @asynccontextmanager
    async def creating(self, version: FunctionVersion, data: SecretData) -> AsyncIterator[None]:
        """Write a new function version's secrets to `ess`, the secret store, before the `with` block runs.

        The caller must store the version's record inside the block. If it does not, the secrets are deleted again.
        """
        if not data:
            yield
            return
        async with self.syncing(version):
            await self._ess.write(secrets_path(version.function_id, version.id), data)
            yield

    def syncing(self, version: FunctionVersion) -> AbstractAsyncContextManager[None]:
        """Return a context manager that keeps secrets from outliving their function version.

        Wrap it around the creation, change or deletion of a version. When the `with` block ends, it checks whether the
        version exists, and deletes the version's secrets if not. After an outage or an unexpected error, a periodic job
        makes that check later instead.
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

    async def merge(self, version: FunctionVersion, data: SecretData) -> None:
        """Add or replace a version's secrets by name, and make its running instances fetch them again.

        Raise `Invalid` if the version is deployed and has no secrets yet.
        """
        if not version.secret_names and version.status is not FunctionStatus.INACTIVE:
            raise Invalid(
                "secrets: a deployed version that has none cannot be given any. Delete its deployment first, or make "
                "a new version with them, as `fnplane deploy` does once fnplane.yaml lists them under `secrets`."
            )

        def revise(current: FunctionVersion) -> FunctionVersion:
            deployment = current.deployment
            return current.changed(
                secret_names=list(dict.fromkeys([*current.secret_names, *data])),
                secrets_revision=current.secrets_revision + 1,
                deployment=deployment and deployment.changed(generation=deployment.generation + 1),
            )

        async with self.syncing(version):
            await self._ess.merge(secrets_path(version.function_id, version.id), data)
            self._on_change(await self._store.change(version, revise))

    async def sweep(self) -> None:
        await self._intents.sweep()

    async def _repair(self, intent: SecretsIntent) -> None:
        if await self._store.versions.get(intent.account, intent.function_id, intent.version_id) is None:
            await self._ess.delete(secrets_path(intent.function_id, intent.version_id))
