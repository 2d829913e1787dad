"""Stored records of function versions, and the indexes that find them by function id, deployment id or party."""

from collections.abc import Callable
from datetime import datetime
from uuid import UUID

from sqlmodel import Field

from fnplane_api.deployments.model import Deployment
from fnplane_api.functions.model import Definition
from fnplane_api.sharing.store import Sharing, SharingLead
from fnplane_api.traffic.store import Split
from fnplane_core.clients.api import EVERYONE, FunctionStatus
from fnplane_core.errors import NotFound
from fnplane_core.store import BUCKETS, Digest, Keyspace, Record, bucket_of


class Version(Record):
    """A function version, with its deployment.

    Deploying, undeploying and deleting are each one conditional write to this row, so they cannot interleave.
    """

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
    """Return the `ess` path of a version's secrets."""
    return f"functions/{function_id}/versions/{version_id}"


class FunctionOwner(Record):
    """An index from a function id to its account, which is needed to find the versions for a call.

    Deploying writes the entry, and the deployment reconciler restores it if it is missing.
    """

    partition_key = ("function_id",)

    function_id: UUID
    account: str


class Rollout(Record):
    """An index entry for one deployment. These entries are the deployment reconciler's work list.

    An entry is written before its deployment, and deleted after the deployment's workloads are removed. Workloads are
    created only once the reconciler has seen the deployment and confirmed the entry. An entry that is never confirmed
    was left by a crash, and is deleted after a grace period.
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
        self.sharings = keyspace.table(Sharing)
        self.leads = keyspace.table(SharingLead)
        self.splits = keyspace.table(Split)
        self._all_rollouts = Digest(
            self.rollouts, lambda it: (it.deployment_id, it.account, it.version_id, it.revision)
        )
        self._version_revisions = Digest(self.versions, lambda it: (it.id, it.revision))

    async def get(self, account: str, function_id: UUID, version_id: UUID) -> Version:
        return _found(await self.versions.get(account, function_id, version_id), function_id, version_id)

    async def change(self, version: Version, change: Callable[[Version], Version]) -> Version:
        key = (version.account, version.function_id, version.id)
        return await self.versions.update(key, lambda current: change(_found(current, *key[1:])))

    async def of_function(self, function_id: UUID) -> list[Version]:
        owner = await self.owners.get(function_id)
        return await self.versions.list(owner.account, function_id) if owner else []

    async def split_of(self, function_id: UUID, versions: list[Version]) -> Split:
        split = await self.splits.get(function_id) or Split(function_id=function_id)
        return split.among({version.id for version in versions})

    async def has_traffic(self, version: Version) -> bool:
        """Return whether calls that name no version may be routed to this version."""
        split = await self.split_of(version.function_id, await self.versions.list(version.account, version.function_id))
        return not split.weights or bool(split.weights.get(version.id))

    async def open_to(self, account: str, function_id: UUID) -> list[Version]:
        """Return the versions of a function that an account may use: its own, those shared with it, and public ones."""
        return await self.versions.list(account, function_id) or await self._granted(function_id, {account, EVERYONE})

    async def shared_with(self, party: str) -> list[Version]:
        """Return the versions that are shared with exactly this party. An account does not match `EVERYONE` here."""
        leads = await self.leads.list(party)
        return [version for lead in leads for version in await self._granted(lead.function_id, {party})]

    async def _granted(self, function_id: UUID, parties: set[str]) -> list[Version]:
        sharing = await self.sharings.get(function_id)
        if sharing is None:
            return []
        versions = await self.versions.list(sharing.account, function_id)
        return [version for version in versions if not parties.isdisjoint(sharing.parties_of(version.id))]

    async def index(self, version: Version) -> bool:
        """Index the version's function by its id. Return True if the entry was missing and has been added."""
        if await self.owners.get(version.function_id):
            return False
        return bool(await self.owners.insert(FunctionOwner(function_id=version.function_id, account=version.account)))

    async def rollout(self, deployment_id: UUID) -> Rollout | None:
        return await self.rollouts.get(bucket_of(deployment_id), deployment_id)

    async def deployments(self) -> dict[UUID, tuple[UUID, str]]:
        """Return, by deployment id, the version's id and a fingerprint that changes with the version or the index
        entry.
        """
        rollouts = await self._all_rollouts.list((bucket,) for bucket in BUCKETS)
        revisions = dict(await self._version_revisions.list({(account,) for _, account, _, _ in rollouts}))
        return {id: (version, revision + revisions.get(version, "")) for id, _, version, revision in rollouts}


def _found(version: Version | None, function_id: UUID, version_id: UUID) -> Version:
    if version is None:
        raise NotFound(f"Function {function_id} has no version {version_id}.")
    return version
