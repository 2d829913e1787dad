"""Keeping a version's secrets in `ess`, for exactly as long as the version exists."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from datetime import timedelta
from uuid import uuid4

from fnplane_api.secrets.store import SecretsInDoubt
from fnplane_api.store import Version, VersionStore, secrets_path
from fnplane_core.clients.api import FunctionStatus
from fnplane_core.clients.ess import NO_VERSION, EssClient, SecretData
from fnplane_core.clock import Clock
from fnplane_core.errors import Conflict, Invalid, NotFound, Unavailable
from fnplane_core.store import BUCKETS, Keyspace, bucket_of

_SETTLED_AFTER = timedelta(minutes=5)
_MERGE_ATTEMPTS = 20


class FunctionSecrets:
    def __init__(
        self,
        keyspace: Keyspace,
        store: VersionStore,
        ess: EssClient,
        on_change: Callable[[Version], None],
        clock: Clock,
    ) -> None:
        self._doubts = keyspace.table(SecretsInDoubt)
        self._store = store
        self._ess = ess
        self._on_change = on_change
        self._clock = clock

    @asynccontextmanager
    async def creating(self, version: Version, data: SecretData) -> AsyncIterator[None]:
        """Store the secrets before the block stores their version."""
        if not data:
            yield
            return
        async with self.following(version):
            await self._ess.write(secrets_path(version.function_id, version.id), data)
            yield

    @asynccontextmanager
    async def following(self, version: Version) -> AsyncIterator[None]:
        """If the version does not exist after the block, then neither will its secrets."""
        doubt = SecretsInDoubt(
            bucket=bucket_of(version.id),
            id=uuid4(),
            version_id=version.id,
            account=version.account,
            function_id=version.function_id,
            since=self._clock(),
        )
        await self._doubts.insert(doubt)
        try:
            yield
        except (NotFound, Invalid):
            await self._settle(doubt)
            raise
        with suppress(Unavailable):
            await self._settle(doubt)

    async def merge(self, version: Version, data: SecretData) -> None:
        """Add or replace by name, and have running instances fetch them again."""
        if not version.secret_names and version.status is not FunctionStatus.INACTIVE:
            raise Invalid("secrets: a deployed version that has none cannot be given any. Undeploy it first.")

        def revise(current: Version) -> Version:
            deployment = current.deployment
            return current.changed(
                secret_names=list(dict.fromkeys([*current.secret_names, *data])),
                secrets_revision=current.secrets_revision + 1,
                deployment=deployment and deployment.changed(generation=deployment.generation + 1),
            )

        async with self.following(version):
            await self._merge(secrets_path(version.function_id, version.id), data)
            self._on_change(await self._store.change(version, revise))

    async def sweep(self) -> None:
        for bucket in BUCKETS:
            for doubt in await self._doubts.list(bucket):
                if self._clock() - doubt.since > _SETTLED_AFTER:
                    await self._settle(doubt)

    async def _merge(self, path: str, data: SecretData) -> None:
        for _ in range(_MERGE_ATTEMPTS):
            try:
                stored = await self._ess.read(path)
            except NotFound:
                stored = None
            with suppress(Conflict):
                merged = stored.data | data if stored else data
                await self._ess.write(path, merged, if_version=stored.metadata.version if stored else NO_VERSION)
                return
        raise Unavailable("Too many writers are changing this version's secrets.")

    async def _settle(self, doubt: SecretsInDoubt) -> None:
        if await self._store.versions.get(doubt.account, doubt.function_id, doubt.version_id) is None:
            await self._ess.delete(secrets_path(doubt.function_id, doubt.version_id))
        await self._doubts.discard(doubt.bucket, doubt.id)
