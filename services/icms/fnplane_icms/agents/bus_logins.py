"""Authenticates agents and workers that connect to the bus, and decides which subjects they may use."""

import asyncio
import logging
from contextlib import suppress
from functools import partial
from uuid import UUID

from pydantic import ValidationError

from fnplane_core.bus import Bus, Message, logins
from fnplane_core.bus.logins import Callout, Login, Signer
from fnplane_core.cache import Cache
from fnplane_core.errors import DomainError, Unauthenticated, Unavailable
from fnplane_core.identity.issuers import Issuer
from fnplane_core.notices import ASSIGNMENTS_CHANGED
from fnplane_icms.agents.access import WorkerAssertion
from fnplane_icms.agents.identity import cluster_named_by, verify_agent
from fnplane_icms.clusters.store import Cluster, ClusterStore
from fnplane_relay.subjects import worker_grant

log = logging.getLogger(__name__)

_AGENT_LOGIN_SECONDS = 3600
_STORE_SECONDS = 0.5
_WAITING_LOGINS = 10_000
_LOGINS_AT_ONCE = 32


class BusLogins:
    """Responds to NATS auth callouts. While the store is down, it verifies agents against cached cluster keys."""

    def __init__(self, bus: Bus, signer: Signer, clusters: ClusterStore, notary: Issuer) -> None:
        self._bus = bus
        self._signer = signer
        self._clusters = clusters
        self._notary = notary
        self._known: Cache[UUID, Cluster] = Cache()
        self._asked: asyncio.Queue[Message] = asyncio.Queue(_WAITING_LOGINS)

    async def run(self) -> None:
        subscription = self._bus.subscribe(logins.CALLOUT_SUBJECT, self._asked.put_nowait, group="icms")
        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(_LOGINS_AT_ONCE):
                    group.create_task(self._answer())
        finally:
            subscription.cancel()
            await self._known.close()

    async def _answer(self) -> None:
        while True:
            message = await self._asked.get()
            try:
                self._bus.publish(message.reply, await self._decide(Callout.parse(message.data)))
            except Exception:
                log.exception("Could not respond to a bus login")

    async def _decide(self, callout: Callout) -> bytes:
        try:
            if callout.token.startswith(logins.AGENT):
                return self._signer.admit(callout, await self._agent(callout.token.removeprefix(logins.AGENT)))
            if callout.token.startswith(logins.WORKER):
                return self._signer.admit(callout, await self._worker(callout.token.removeprefix(logins.WORKER)))
            raise Unauthenticated("The login is neither a service's, an agent's nor a worker's.")
        except DomainError as error:
            log.info("Refused a bus login: %s", error)
            return self._signer.refuse(callout, str(error))

    async def _agent(self, token: str) -> Login:
        id = cluster_named_by(token)
        fetch = partial(self._cluster, id)
        try:
            async with asyncio.timeout(_STORE_SECONDS):
                cluster = await self._known.refresh(id, fetch)
        except (Unavailable, TimeoutError):
            cluster = await self._known.get(id, fetch)
        verify_agent(token, cluster)
        return Login(f"cluster-{id}", [], [ASSIGNMENTS_CHANGED.subject(id)], _AGENT_LOGIN_SECONDS)

    async def _worker(self, token: str) -> Login:
        """Verify a worker's assertion, and return its bus permissions.

        The assertion expires, but the resulting login does not, because NATS would close the connection and abort its
        calls.
        """
        try:
            worker = WorkerAssertion.model_validate((await self._notary.verify(token)).get("assertion"))
        except ValidationError as error:
            raise Unauthenticated("The assertion names no instance.") from error
        with suppress(Unavailable, TimeoutError):
            async with asyncio.timeout(_STORE_SECONDS):
                claim = (await self._clusters.ledger(worker.cluster_id)).claims.get(worker.instance_id)
                if claim is None or not (await self._cluster(worker.cluster_id)).trusts(claim):
                    raise Unauthenticated(f"Instance {worker.instance_id} has ended, or has been revoked.")
        return Login(f"worker-{worker.instance_id}", *worker_grant(str(worker.version_id), worker.instance_id))

    async def _cluster(self, id: UUID) -> Cluster:
        if cluster := await self._clusters.get(id):
            return cluster
        raise Unauthenticated(f"There is no cluster {id}.")
