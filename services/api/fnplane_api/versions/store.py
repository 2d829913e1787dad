"""Stored records of function versions, and their indexes.

The indexes find versions by function id, by deployment id, or by an account that they are shared with.
"""

from collections.abc import Callable, Iterable
from datetime import datetime
from uuid import UUID

from sqlmodel import Field

from fnplane_api.versions.deployment import Deployment
from fnplane_api.versions.rollout_state import RolloutState, annotated_state, without_annotated_state
from fnplane_api.versions.sharing import Sharing, SharingIndex
from fnplane_api.versions.traffic_split import TrafficSplit
from fnplane_contracts.api.functions import FunctionDefinition
from fnplane_contracts.errors import NotFound
from fnplane_contracts.images import ImagePin
from fnplane_contracts.routing import EVERYONE, FunctionStatus
from fnplane_core.store import BUCKETS, CachedProjection, Keyspace, Record, bucket_of


class FunctionVersion(Record):
    """A function version, with its deployment.

    Deploying, undeploying and deleting are each one conditional write to this row, so they cannot interleave.
    """

    table_name = "version"
    partition_key = ("account",)
    clustering_key = ("function_id", "id")

    account: str
    function_id: UUID
    id: UUID
    created_at: datetime
    definition: FunctionDefinition
    status: FunctionStatus = FunctionStatus.INACTIVE
    deployment: Deployment | None = None
    secret_names: list[str] = Field(default_factory=list)
    secrets_revision: int = 0
    restart_revision: int = 0
    """Counts the changes of the secrets that an instance picks up only by being replaced."""
    changing_secrets: list[str] = Field(default_factory=list)
    """The names of the secrets that are being changed, of which the instances have not been told yet."""
    image_pins: list[ImagePin] = Field(default_factory=list)
    """The images that the definition's tag is pinned to for the current deployment or, if there is none, the last."""
    isolates_packages: bool = False
    """Whether the bundle's packages are installed apart from those of the account's other functions."""
    rollout: RolloutState | None = None
    """What rollouts have recorded. Read it through `rollout_state`."""

    @property
    def has_secrets_file(self) -> bool:
        """Whether the version has a copy of its secrets in `ess`. The copy stays if its last secret is removed."""
        return bool(self.secret_names or self.secrets_revision)

    @property
    def rollout_state(self) -> RolloutState:
        """What rollouts have recorded, including those of release 0.1.

        That release used an annotation, which the next write migrates. It is read here, and not in a schema migration,
        because it can also arrive later, from a restored backup.
        """
        return annotated_state(self.definition) or self.rollout or RolloutState()

    def with_rollout_state(self, state: RolloutState) -> "FunctionVersion":
        return self.changed(rollout=state, definition=without_annotated_state(self.definition))


def function_names(versions: Iterable[FunctionVersion]) -> dict[UUID, str]:
    """Return each function's name, which is that of its newest version, by function id."""
    return {it.function_id: it.definition.name for it in sorted(versions, key=lambda version: version.created_at)}


def functions_named(name: str, versions: Iterable[FunctionVersion]) -> list[UUID]:
    """Return the ids of the functions that have this name."""
    return [function_id for function_id, other in function_names(versions).items() if other == name]


def secrets_path(function_id: UUID, version_id: UUID) -> str:
    """Return the path of a version's secrets in `ess`, the secret store."""
    return f"functions/{function_id}/versions/{version_id}"


class FunctionOwner(Record):
    """An index from a function's id to the account that owns the function.

    Versions are stored by account, but a call names only the function, so routing a call needs this index. Deploying
    writes the entry, and the deployment reconciler restores it if it is missing.
    """

    table_name = "function_owner"
    partition_key = ("function_id",)

    function_id: UUID
    account: str


class DeploymentIndex(Record):
    """An entry in the index of all deployments, which the background loop that manages deployments scans.

    The entry is written before the deployment itself. Once the loop has found the deployment, it marks the entry as
    `confirmed`, and only then asks the `icms` service to run instances. After an undeploy, the entry is deleted once
    `icms` has been told to stop the instances.

    A crash can leave an entry whose deployment was never written. Such an entry is never confirmed, and is deleted
    after a grace period.
    """

    table_name = "rollout"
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
    """The database tables of function versions, and the queries that read several of them.

    Besides the versions, the tables hold sharing with other accounts, traffic splits, and indexes for lookups.
    """

    def __init__(self, keyspace: Keyspace) -> None:
        self.versions = keyspace.table(FunctionVersion)
        self.owners = keyspace.table(FunctionOwner)
        self.deployment_index = keyspace.table(DeploymentIndex)
        self.sharings = keyspace.table(Sharing)
        self.sharing_index = keyspace.table(SharingIndex)
        self.splits = keyspace.table(TrafficSplit)
        self._all_deployments = CachedProjection(
            self.deployment_index,
            lambda record: (record.deployment_id, record.account, record.version_id, record.revision),
        )
        self._version_revisions = CachedProjection(self.versions, lambda record: (record.id, record.revision))

    async def get(self, account: str, function_id: UUID, version_id: UUID) -> FunctionVersion:
        return _require_found(await self.versions.get(account, function_id, version_id), function_id, version_id)

    async def change(
        self, version: FunctionVersion, change: Callable[[FunctionVersion], FunctionVersion]
    ) -> FunctionVersion:
        key = (version.account, version.function_id, version.id)
        return await self.versions.update(key, lambda current: change(_require_found(current, *key[1:])))

    async def of_function(self, function_id: UUID) -> list[FunctionVersion]:
        owner = await self.owners.get(function_id)
        return await self.versions.list(owner.account, function_id) if owner else []

    async def split_of(self, function_id: UUID, versions: list[FunctionVersion]) -> TrafficSplit:
        """Return the function's traffic split, given its existing `versions`.

        If the stored split gives a percentage to a deleted version, that percentage is divided among the existing ones,
        in proportion to their weights. The result's `weights` are empty if there is no split, or if no existing version
        has a weight above 0.
        """
        split = await self.splits.get(function_id) or TrafficSplit(function_id=function_id)
        return split.restricted_to({version.id for version in versions})

    async def versions_and_split(self, function_id: UUID) -> tuple[list[FunctionVersion], TrafficSplit]:
        """Return a function's versions, and the traffic split that was in effect when they were read.

        A rollout changes both within milliseconds. With the versions from one moment and the split from another, all
        the weight could be on a version that does not take calls.
        """
        before = await self.splits.get(function_id)
        while True:
            versions, after = await self.of_function(function_id), await self.splits.get(function_id)
            if after == before:
                split = after or TrafficSplit(function_id=function_id)
                return versions, split.restricted_to({version.id for version in versions})
            before = after

    async def has_traffic(self, version: FunctionVersion) -> bool:
        """Return whether the function's traffic split lets this version get calls that name no version.

        This is true if the function has no split, or if the split gives this version a weight above 0.
        """
        split = await self.split_of(version.function_id, await self.versions.list(version.account, version.function_id))
        return not split.weights or bool(split.weights.get(version.id))

    async def open_to(self, account: str, function_id: UUID) -> list[FunctionVersion]:
        """Return the versions of a function that an account may use: its own, those shared with it, and public ones."""
        return await self.versions.list(account, function_id) or await self._granted_versions(
            function_id, {account, EVERYONE}
        )

    async def shared_with(self, party: str) -> list[FunctionVersion]:
        """Return the versions that are shared with `party`, which is an account id or `EVERYONE`.

        For an account id, a version that is shared only with `EVERYONE` is not included.
        """
        entries = await self.sharing_index.list(party)
        return [version for entry in entries for version in await self._granted_versions(entry.function_id, {party})]

    async def _granted_versions(self, function_id: UUID, parties: set[str]) -> list[FunctionVersion]:
        sharing = await self.sharings.get(function_id)
        if sharing is None:
            return []
        versions = await self.versions.list(sharing.account, function_id)
        return [version for version in versions if not parties.isdisjoint(sharing.parties_of(version.id))]

    async def index_owner(self, version: FunctionVersion) -> bool:
        """Record which account owns the version's function, so that the function can be found by its id alone.

        Return True if the record was missing and has been added.
        """
        if await self.owners.get(version.function_id):
            return False
        return bool(await self.owners.insert(FunctionOwner(function_id=version.function_id, account=version.account)))

    async def deployment_entry(self, deployment_id: UUID) -> DeploymentIndex | None:
        return await self.deployment_index.get(bucket_of(deployment_id), deployment_id)

    async def deployment_fingerprints(self) -> dict[UUID, tuple[UUID, str]]:
        """Return a pair of the version id and a fingerprint for each deployment, by deployment id.

        The fingerprint is a value for detecting changes. It changes whenever the version's record or the deployment's
        index entry is written.
        """
        entries = await self._all_deployments.list((bucket,) for bucket in BUCKETS)
        revisions = dict(await self._version_revisions.list({(account,) for _, account, _, _ in entries}))
        return {id: (version, revision + revisions.get(version, "")) for id, _, version, revision in entries}


def _require_found(version: FunctionVersion | None, function_id: UUID, version_id: UUID) -> FunctionVersion:
    if version is None:
        raise NotFound(f"Function {function_id} has no version {version_id}.")
    return version
