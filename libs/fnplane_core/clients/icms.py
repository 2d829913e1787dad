"""The clients of `icms`, the service that manages clusters and instances."""

from uuid import UUID

import httpx2 as httpx
from pydantic import RootModel

from fnplane_contracts.agents import (
    AgentOffer,
    AssertionPurpose,
    Assignment,
    Assignments,
    BusAddress,
    InstanceReport,
    LogBatch,
    LogPosition,
    RuntimeEvent,
    RuntimeEvents,
)
from fnplane_contracts.assertions import ASSERTION_VALIDITY_PATH, AssertionValidity, TokenGrant
from fnplane_contracts.clusters import (
    AccountRelease,
    ClusterAccessUpdate,
    ClusterIds,
    ClusterList,
    ClusterNames,
    ClusterView,
    GpuLimit,
)
from fnplane_contracts.errors import NotFound, Unauthenticated
from fnplane_contracts.fleet import (
    OWNER_HEADER,
    ClusterWorkers,
    Fleet,
    KnownWorkers,
    LogReadRequest,
    LogReadResponse,
    ScaleRequest,
    TrustedWorkersResponse,
    VersionFingerprints,
    VersionIds,
    WorkloadEvents,
    WorkloadSpec,
    WorkloadView,
)
from fnplane_contracts.images import FoundImage, ImagePin, ImagePinResponse
from fnplane_contracts.readiness import MAX_VERSIONS, ReadinessRequest, ReadinessResponse, WorkloadReadiness
from fnplane_contracts.workloads import WorkloadEvent
from fnplane_core.clients.base import ServiceClient, unavailable_if_too_old
from fnplane_core.clients.credentials import fixed_credential
from fnplane_core.identity.clusters import ClusterKeys, ClusterRegistration
from fnplane_core.identity.tokens import Claims

_TOO_OLD_TO_DELETE = "The icms service must be upgraded before an account can be deleted."
_VALIDITY_DEADLINE_SECONDS = 3  # Well within the deadline of the request that waits for this check.


class IcmsAgentClient(ServiceClient):
    """The client that an agent uses to call `icms`."""

    service = "icms"

    async def offer(self, cluster_id: UUID, offer: AgentOffer) -> None:
        """Send the agent's heartbeat, which says what its cluster can run."""
        await self._send("PUT", f"/v1/agent/clusters/{cluster_id}/offer", offer)

    async def assignments(self, cluster_id: UUID, known: int | None = None) -> Assignments:
        """Fetch the cluster's assignments, which are the instances that it should run.

        The list has a serial number that grows with each change. `known` is the serial number of the list that the
        agent already has. If the list is still the same, `icms` may omit it and report it as unchanged. If it is
        long, `icms` may send its `serials` instead, and `assignments_of` then fetches the parts that are needed.
        """
        params = {"summary": True} | ({} if known is None else {"known": known})
        return await self._request_model(
            Assignments, "GET", f"/v1/agent/clusters/{cluster_id}/assignments", params=params
        )

    async def assignments_of(self, cluster_id: UUID, instance_ids: list[str]) -> list[Assignment]:
        """Fetch the assignments of up to `MAX_ASSIGNMENTS_BY_ID` instances. Those that have none are left out."""
        path = f"/v1/agent/clusters/{cluster_id}/assignments"
        return (await self._request_model(Assignments, "GET", path, params={"ids": instance_ids})).assignments

    async def report(self, cluster_id: UUID, instance_id: str, report: InstanceReport) -> None:
        await self._send("PUT", f"/v1/agent/clusters/{cluster_id}/instances/{instance_id}", report)

    async def add_events(self, cluster_id: UUID, instance_id: str, events: list[RuntimeEvent]) -> None:
        path = f"/v1/agent/clusters/{cluster_id}/instances/{instance_id}/events"
        await self._send("POST", path, RuntimeEvents(events=events))

    async def image_pin(self, cluster_id: UUID, instance_id: str) -> ImagePin | None:
        """Return the image that an instance must run, or None if its deployment has no pin yet."""
        return await self._request_image_pin("GET", cluster_id, instance_id, None)

    async def report_image(self, cluster_id: UUID, instance_id: str, found: FoundImage) -> ImagePin | None:
        """Report the image that an instance got for its tag, and return the image that it must run."""
        return await self._request_image_pin("PUT", cluster_id, instance_id, found)

    async def _request_image_pin(
        self, method: str, cluster_id: UUID, instance_id: str, body: FoundImage | None
    ) -> ImagePin | None:
        path = f"/v1/agent/clusters/{cluster_id}/instances/{instance_id}/image"
        try:
            return (await self._request_model(ImagePinResponse, method, path, body)).pin
        except NotFound:  # `icms` has ended the instance, which then gets no calls, or is of the previous release.
            return None

    async def add_log_lines(self, cluster_id: UUID, instance_id: str, batch: LogBatch) -> str:
        """Send a batch of an instance's log lines to `icms`, and return where the agent should read next.

        The result is a position in the instance's original log on the cluster, such as a container's log. It points
        just past the last batch that `icms` has stored.
        """
        path = f"/v1/agent/clusters/{cluster_id}/instances/{instance_id}/logs"
        return (await self._request_model(LogPosition, "POST", path, batch)).place

    async def read_bundle(self, cluster_id: UUID, instance_id: str, chunk: str | None) -> bytes:
        """Return the chunk of an instance's bundle that has the hash `chunk`, or the manifest if `chunk` is None."""
        path = f"/v1/agent/clusters/{cluster_id}/instances/{instance_id}/bundle" + (f"/chunks/{chunk}" if chunk else "")
        return (await self._send("GET", path, deadline=None, timeout=90)).content

    async def bus_url(self, cluster_id: UUID) -> str:
        return (await self._request_model(BusAddress, "GET", f"/v1/agent/clusters/{cluster_id}/bus")).url

    async def assertion(self, cluster_id: UUID, instance_id: str, purpose: AssertionPurpose) -> TokenGrant:
        """Obtain an assertion: a signed token that grants one right on behalf of one instance.

        `purpose` selects the right, such as connecting to the bus or reading the instance's secrets.
        """
        path = f"/v1/agent/clusters/{cluster_id}/instances/{instance_id}/assertions/{purpose}"
        return await self._request_model(TokenGrant, "POST", path)


class IcmsClient(ServiceClient):
    """The client with which other services and the `fnplane` command call `icms`. Agents use `IcmsAgentClient`."""

    service = "icms"

    async def clusters_open_to(self, account: str) -> list[ClusterView]:
        """Return the clusters that an account may use, whichever account owns them."""
        return (
            await self._request_model(ClusterList, "GET", "/internal/v1/clusters", params={"account": account})
        ).clusters

    async def clusters_of(self, account: str) -> list[ClusterView]:
        return (await self._request_model(RootModel[list[ClusterView]], "GET", f"/v1/accounts/{account}/clusters")).root

    async def register_cluster(self, account: str, registration: ClusterRegistration) -> ClusterIds:
        return await self._request_model(ClusterIds, "POST", f"/v1/accounts/{account}/clusters", registration)

    async def set_cluster_access(self, account: str, cluster_id: UUID, access: ClusterAccessUpdate) -> None:
        await self._send("PATCH", f"/v1/accounts/{account}/clusters/{cluster_id}", access)

    async def clusters_owned_by(self, account: str) -> list[str]:
        """Return the names of the clusters that an account owns."""
        with unavailable_if_too_old(_TOO_OLD_TO_DELETE):
            return (await self._request_model(ClusterNames, "GET", f"/internal/v1/accounts/{account}/clusters")).names

    async def release_account(self, account: str, generation: int) -> None:
        """Ask `icms` to remove a deleted account's access to clusters. Safe to repeat.

        For every cluster, this removes the account's GPU reservations, its permission to use the cluster, and the
        record of whether it agreed to use the cluster when the owner shared it.
        """
        with unavailable_if_too_old(_TOO_OLD_TO_DELETE):
            await self._send("PUT", f"/internal/v1/accounts/{account}/release", AccountRelease(generation=generation))

    async def trusted_workers(self, known: KnownWorkers) -> dict[UUID, ClusterWorkers]:
        with unavailable_if_too_old("The icms service is of an older release. Upgrade it first."):
            return (await self._request_model(TrustedWorkersResponse, "POST", "/internal/v1/workers", known)).clusters

    async def limit_gpus(self, account: str, limit: GpuLimit) -> None:
        await self._send("PUT", f"/internal/v1/gpu-limits/{account}", limit)

    async def replace_cluster_keys(self, cluster_id: UUID, keys: ClusterKeys) -> None:
        await self._send("PUT", f"/v1/nvca/clusters/{cluster_id}/jwks", keys)

    async def put_workload(self, workload_id: UUID, spec: WorkloadSpec) -> None:
        await self._send("PUT", f"/internal/v1/versions/{spec.launch.id}/workloads/{workload_id}", spec)

    async def remove_workload(self, version_id: UUID, workload_id: UUID) -> None:
        await self._send("DELETE", f"/internal/v1/versions/{version_id}/workloads/{workload_id}")

    async def scale(self, version_id: UUID, workload_id: UUID, scale: ScaleRequest) -> None:
        await self._send("PUT", f"/internal/v1/versions/{version_id}/workloads/{workload_id}/wanted", scale)

    async def terminate(self, instance_id: str, account: str | None) -> str | None:
        """Terminate an instance, and return the account that owned it.

        If `account` is given, the instance must belong to that account. The result is None if `icms` is of an older
        release that does not report the owner.
        """
        params = {"instance_id": instance_id} | ({} if account is None else {"account": account})
        response = await self._send("DELETE", "/internal/v1/instances", params=params)
        owner: str | None = response.headers.get(OWNER_HEADER)
        return owner

    async def fleet(self, version_id: UUID) -> list[WorkloadView]:
        """Return the workloads of a function version or a task, with their instances.

        A workload is the group of instances that runs one GPU specification of a deployment, or one task. For a task,
        pass the task's id as `version_id`.
        """
        return (await self._request_model(Fleet, "GET", f"/internal/v1/versions/{version_id}/workloads")).workloads

    async def readiness(self, version_ids: list[UUID]) -> dict[UUID, list[WorkloadReadiness]]:
        """Return the condition of function versions' instances, by version id. One request covers many versions."""
        path, versions = "/internal/v1/versions/readiness", {}
        for start in range(0, len(version_ids), MAX_VERSIONS):
            request = ReadinessRequest(version_ids=version_ids[start : start + MAX_VERSIONS])
            versions.update((await self._request_model(ReadinessResponse, "POST", path, request)).versions)
        return versions

    async def versions_above_minimum(self) -> list[UUID]:
        return (await self._request_model(VersionIds, "GET", "/internal/v1/versions/above-minimum")).version_ids

    async def fingerprints(self) -> dict[UUID, int]:
        """Return a fingerprint for each function version, by version id.

        A fingerprint is a number that changes whenever the version's instances change, or the requests to run those
        instances do. A caller compares fingerprints over time to find the versions that it must read again.
        """
        return (await self._request_model(VersionFingerprints, "GET", "/internal/v1/versions/marks")).marks

    async def events(self, version_id: UUID) -> list[WorkloadEvent]:
        return (await self._request_model(WorkloadEvents, "GET", f"/internal/v1/versions/{version_id}/events")).events

    async def logs(self, version_id: UUID, request: LogReadRequest) -> LogReadResponse:
        return await self._request_model(LogReadResponse, "POST", f"/internal/v1/versions/{version_id}/logs", request)


class _AssertionValidityClient(ServiceClient):
    """Asks `icms` whether an assertion (a signed token that grants one right) has been revoked.

    The assertion in question is sent as the request's bearer token.
    """

    service = "icms"

    async def validity(self) -> AssertionValidity:
        with unavailable_if_too_old("The icms service is of an older release."):
            return await self._request_model(
                AssertionValidity, "GET", ASSERTION_VALIDITY_PATH, deadline=_VALIDITY_DEADLINE_SECONDS
            )


class AssertionRevocationChecker:
    """Asks `icms` whether an assertion that a cluster obtained has since been revoked.

    An assertion is a signed token that grants one right, such as reading an instance's secrets.
    """

    def __init__(self, http: httpx.AsyncClient) -> None:
        self._http = http

    async def require_unrevoked(self, token: str, claims: Claims) -> None:
        """Raise `Unauthenticated` if an assertion (a signed token that grants one right) has been revoked.

        The caller must already have verified the token's signature. Only an assertion that was issued to a cluster can
        be revoked, so `icms` is not asked about any other. Raises `Unavailable` if `icms` must be asked and is down.
        """
        has_origin = isinstance(data := claims.get("assertion"), dict) and data.get("origin")
        if has_origin and (await _AssertionValidityClient(self._http, fixed_credential(token)).validity()).revoked:
            raise Unauthenticated(
                "The assertion's cluster has been deleted, has a new key, or is no longer open to the account."
            )
