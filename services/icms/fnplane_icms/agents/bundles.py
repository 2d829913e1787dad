"""Relays the bundle of an instance from `api`, which stores it, to the instance's cluster.

A cluster can read only the bundles of the instances that it has been given, and needs no route to `api`.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Annotated
from uuid import UUID
from weakref import WeakValueDictionary

from fastapi import Depends, Path, Response
from starlette.types import Receive, Scope, Send

from fnplane_contracts.errors import NotFound
from fnplane_core.clients.api import BundlesClient
from fnplane_core.service import provided, router
from fnplane_icms.agents.guards import InstanceGuard
from fnplane_icms.agents.service import AgentService
from fnplane_icms.inventory.store import Cluster

_CONCURRENT_READS = 8
_RESPONSES_PER_CLUSTER = 16
_PIECE_BYTES = 256 * 1024
_STALL_SECONDS = 60

routes = router("/v1/agent/clusters/{cluster_id}/instances/{instance_id}/bundle")


class _PacedResponse(Response):
    """A response that is sent only as fast as the client reads it, and is abandoned if the client stops reading."""

    media_type = "application/octet-stream"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        with suppress(TimeoutError):
            for start in range(0, len(self.body), _PIECE_BYTES):
                piece = self.body[start : start + _PIECE_BYTES]
                async with asyncio.timeout(_STALL_SECONDS):
                    await send({"type": "http.response.body", "body": piece, "more_body": True})
            await send({"type": "http.response.body"})


class BundleRelay:
    """Reads the manifest and the chunks of an instance's bundle, a few at a time, as each is held in memory."""

    def __init__(self, agents: AgentService, bundles: BundlesClient) -> None:
        self._agents = agents
        self._bundles = bundles
        self._reads = asyncio.Semaphore(_CONCURRENT_READS)
        self._responses = WeakValueDictionary[UUID, asyncio.Semaphore]()

    def responses_to(self, cluster: Cluster) -> asyncio.Semaphore:
        """Return the limit on a cluster's unsent responses, which bounds the memory that a slow cluster can take."""
        return self._responses.setdefault(cluster.id, asyncio.Semaphore(_RESPONSES_PER_CLUSTER))

    async def read(self, cluster: Cluster, instance_id: str, chunk: str | None) -> Response:
        launch = await self._agents.launch_of(cluster, instance_id)
        if launch.bundle is None:
            raise NotFound(f"Instance {instance_id} has no bundle.")
        if cluster.is_refused_by(launch.account):
            raise NotFound(f"The account of instance {instance_id} has withdrawn from this cluster.")
        async with self._reads:
            content = await self._bundles.read(launch.account, launch.bundle.digest, chunk)
        return _PacedResponse(content)


Relay = Annotated[BundleRelay, provided(BundleRelay)]


async def _cluster_in_turn(
    cluster: Annotated[Cluster, Depends(InstanceGuard())], relay: Relay
) -> AsyncIterator[Cluster]:
    async with relay.responses_to(cluster):  # FastAPI ends this block after it has sent the response.
        yield cluster


InstanceCluster = Annotated[Cluster, Depends(_cluster_in_turn)]


@routes.get("")
async def get_bundle_manifest(cluster_id: UUID, instance_id: str, cluster: InstanceCluster, relay: Relay) -> Response:
    """Download the manifest of an instance's bundle."""
    return await relay.read(cluster, instance_id, None)


@routes.get("/chunks/{sha256}")
async def get_bundle_chunk(
    cluster_id: UUID,
    instance_id: str,
    sha256: Annotated[str, Path(pattern=r"^[0-9a-f]{64}$", description="The SHA-256 hash of the chunk.")],
    cluster: InstanceCluster,
    relay: Relay,
) -> Response:
    """Download one chunk of an instance's bundle."""
    return await relay.read(cluster, instance_id, sha256)
