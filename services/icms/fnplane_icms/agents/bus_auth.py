"""Authenticates agents and workers that connect to the bus, and decides which subjects they may use."""

import asyncio
import logging
from contextlib import suppress
from functools import partial
from uuid import UUID

from pydantic import ValidationError

from fnplane_contracts.errors import DomainError, Unauthenticated, Unavailable
from fnplane_core.bus import Bus, Message, auth_callout
from fnplane_core.bus.auth_callout import BusPermissions, CalloutRequest, CalloutSigner
from fnplane_core.bus.notices import ASSIGNMENTS_CHANGED
from fnplane_core.cache import Cache
from fnplane_core.identity.issuers import TokenIssuer
from fnplane_icms.agents.access import WorkerAssertion
from fnplane_icms.agents.identity import cluster_id_of, verify_agent
from fnplane_icms.inventory.store import Cluster, ClusterStore
from fnplane_relay.protocol.subjects import worker_permissions

log = logging.getLogger(__name__)

_AGENT_LOGIN_SECONDS = 3600
_STORE_TIMEOUT_SECONDS = 0.5
_MAX_QUEUED_LOGINS = 10_000
_MAX_CONCURRENT_LOGINS = 32


class BusAuthenticator:
    """Decides which agents and workers may log in to NATS, by responding to the NATS server's auth callouts.

    While the database is down, an agent's token is verified against a cached copy of its cluster's keys.
    """

    def __init__(self, bus: Bus, signer: CalloutSigner, clusters: ClusterStore, notary: TokenIssuer) -> None:
        self._bus = bus
        self._signer = signer
        self._clusters = clusters
        self._notary = notary
        self._cluster_cache: Cache[UUID, Cluster] = Cache()
        self._requests: asyncio.Queue[Message] = asyncio.Queue(_MAX_QUEUED_LOGINS)

    async def run(self) -> None:
        subscription = self._bus.subscribe(auth_callout.CALLOUT_SUBJECT, self._requests.put_nowait, group="icms")
        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(_MAX_CONCURRENT_LOGINS):
                    group.create_task(self._serve_requests())
        finally:
            subscription.cancel()
            await self._cluster_cache.close()

    async def _serve_requests(self) -> None:
        while True:
            message = await self._requests.get()
            try:
                self._bus.publish(message.reply, await self._decide(CalloutRequest.parse(message.data)))
            except Exception:
                log.exception("Could not respond to a bus login")

    async def _decide(self, callout: CalloutRequest) -> bytes:
        try:
            if callout.token.startswith(auth_callout.AGENT):
                return self._signer.admit(
                    callout, await self._authorize_agent(callout.token.removeprefix(auth_callout.AGENT))
                )
            if callout.token.startswith(auth_callout.WORKER):
                return self._signer.admit(
                    callout, await self._authorize_worker(callout.token.removeprefix(auth_callout.WORKER))
                )
            raise Unauthenticated("The login is neither a service's, an agent's nor a worker's.")
        except DomainError as error:
            log.info("Refused a bus login: %s", error)
            return self._signer.refuse(callout, str(error))

    async def _authorize_agent(self, token: str) -> BusPermissions:
        id = cluster_id_of(token)
        fetch = partial(self._cluster, id)
        try:
            async with asyncio.timeout(_STORE_TIMEOUT_SECONDS):
                cluster = await self._cluster_cache.refresh(id, fetch)
        except (Unavailable, TimeoutError):
            cluster = await self._cluster_cache.get(id, fetch)
        verify_agent(token, cluster)
        return BusPermissions(f"cluster-{id}", [], [ASSIGNMENTS_CHANGED.subject(id)], _AGENT_LOGIN_SECONDS)

    async def _authorize_worker(self, token: str) -> BusPermissions:
        """Verify the signed token with which a worker logs in to NATS, and return the worker's permissions.

        Raise `Unauthenticated` if the token is invalid, or if the worker's instance has ended or is no longer trusted.
        The instance is not checked while the database is down or slow.

        The token must be unexpired at login, but the permissions that are granted never expire. If they did, NATS would
        close the worker's connection at that moment, and abort the calls that the worker is serving.
        """
        try:
            worker = WorkerAssertion.model_validate((await self._notary.verify(token)).get("assertion"))
        except ValidationError as error:
            raise Unauthenticated("The assertion names no instance.") from error
        with suppress(Unavailable, TimeoutError):
            async with asyncio.timeout(_STORE_TIMEOUT_SECONDS):
                claim = (await self._clusters.ledger(worker.cluster_id)).claims.get(worker.instance_id)
                if claim is None or not (await self._cluster(worker.cluster_id)).trusts(claim):
                    raise Unauthenticated(f"Instance {worker.instance_id} has ended, or has been revoked.")
        return BusPermissions(
            f"worker-{worker.instance_id}", *worker_permissions(str(worker.version_id), worker.instance_id)
        )

    async def _cluster(self, id: UUID) -> Cluster:
        if cluster := await self._clusters.get(id):
            return cluster
        raise Unauthenticated(f"There is no cluster {id}.")
