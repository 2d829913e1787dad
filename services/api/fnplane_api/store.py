"""Function versions, each with its deployment in the same row, and the two other ways to find them."""

from collections.abc import Callable
from datetime import datetime
from uuid import UUID

from sqlmodel import Field

from fnplane_api.deployments.model import Deployment
from fnplane_api.functions.model import Definition
from fnplane_core.clients.api import FunctionStatus
from fnplane_core.errors import NotFound
from fnplane_core.store import BUCKETS, Keyspace, Record, bucket_of


class Version(Record):
    """Deploying, undeploying and deleting are each one write to this row, so they cannot cross."""

    partition_key = ("account",)
    clustering_key = ("function_id", "id")

    account: str
    function_id: UUID
    id: UUID
    created_at: datetime
    definition: Definition
    status: FunctionStatus = FunctionStatus.INACTIVE
    deployment: Deployment | None = None
    secret_names: list[str] = Field(default_factory=list)
    secrets_revision: int = 0


def secrets_path(function_id: UUID, version_id: UUID) -> str:
    """Where in `ess` a version's secrets are."""
    return f"functions/{function_id}/versions/{version_id}"


class FunctionOwner(Record):
    """Leads from the function id in a call to its versions. Deploying writes it, and the rollout loop repairs it."""

    partition_key = ("function_id",)

    function_id: UUID
    account: str


class Rollout(Record):
    """The rollout loop's list of work. It is written before its deployment, and goes after the workloads do.

    Workloads are made only once it is confirmed. One never confirmed is the trace of a crash, and is dropped in time.
    """

    partition_key = ("bucket",)
    clustering_key = ("deployment_id",)

    bucket: int
    deployment_id: UUID
    account: str
    function_id: UUID
    version_id: UUID
    workload_ids: list[UUID]
    created_at: datetime
    confirmed: bool = False


class VersionStore:
    def __init__(self, keyspace: Keyspace) -> None:
        self.versions = keyspace.table(Version)
        self.owners = keyspace.table(FunctionOwner)
        self.rollouts = keyspace.table(Rollout)

    async def get(self, account: str, function_id: UUID, version_id: UUID) -> Version:
        return _found(await self.versions.get(account, function_id, version_id), function_id, version_id)

    async def change(self, version: Version, change: Callable[[Version], Version]) -> Version:
        key = (version.account, version.function_id, version.id)
        return await self.versions.update(key, lambda current: change(_found(current, *key[1:])))

    async def of_function(self, function_id: UUID) -> list[Version]:
        owner = await self.owners.get(function_id)
        return await self.versions.list(owner.account, function_id) if owner else []

    async def index(self, version: Version) -> bool:
        """Make the version's function findable by its id. True if it was not."""
        if await self.owners.get(version.function_id):
            return False
        return bool(await self.owners.insert(FunctionOwner(function_id=version.function_id, account=version.account)))

    async def rollout(self, deployment_id: UUID) -> Rollout | None:
        return await self.rollouts.get(bucket_of(deployment_id), deployment_id)

    async def deployment_ids(self) -> list[UUID]:
        return [rollout.deployment_id for bucket in BUCKETS for rollout in await self.rollouts.list(bucket)]


def _found(version: Version | None, function_id: UUID, version_id: UUID) -> Version:
    if version is None:
        raise NotFound(f"Function {function_id} has no version {version_id}.")
    return version
