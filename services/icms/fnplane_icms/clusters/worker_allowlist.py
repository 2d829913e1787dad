"""The allowlist of instances whose workers may receive calls. Every `invocation` replica keeps a copy.

The list is needed to cut off a worker that is no longer trusted. The worker's NATS login cannot be revoked, because it
lasts as long as the connection, and fnplane lacks the NATS system account that could close the connection. So
`invocation` sends calls only to a worker that is both logged in and on this list.
"""

import asyncio
import logging
import secrets
import time
from uuid import UUID

from fnplane_contracts.fleet import ClusterWorkers, KnownWorkers
from fnplane_core.bus import Bus, Message
from fnplane_core.bus.notices import WORKERS_CHANGED
from fnplane_icms.inventory.store import ClusterStore
from fnplane_relay.protocol.load import LoadAggregator

log = logging.getLogger(__name__)

_CONFIRM_TIMEOUT_SECONDS = 5
_RESEND_SECONDS = 0.5


class WorkerAllowlist:
    """Gives the `invocation` replicas the list of instances that may receive calls.

    After instances have been removed from that list, it also makes every replica fetch the list again.
    """

    def __init__(self, store: ClusterStore, bus: Bus, load_aggregator: LoadAggregator) -> None:
        self._store = store
        self._bus = bus
        self._load_aggregator = load_aggregator

    async def trusted(self, known: KnownWorkers) -> dict[UUID, ClusterWorkers]:
        """Return, for each cluster, the ids of the instances that may receive calls, and a revision of that list.

        `known` gives the revisions that the caller already has. If a cluster's list is still at that revision, its ids
        are omitted.
        """
        clusters = await self._store.all()
        ledgers = await self._store.ledgers(clusters)
        by_cluster = {}
        for cluster in clusters:
            ledger = ledgers[cluster.id]
            withdrawn = sorted(filter(cluster.is_refused_by, cluster.consents))
            revision = " ".join([ledger.revision, str(cluster.key_generation), *withdrawn])
            is_known = known.revisions.get(cluster.id) == revision
            ids = None if is_known else [id for id, claim in ledger.claims.items() if cluster.trusts(claim)]
            by_cluster[cluster.id] = ClusterWorkers(revision=revision, instance_ids=ids)
        return by_cluster

    async def propagate(self) -> None:
        """Wait until every `invocation` replica has refetched the list of instances that may receive calls.

        Call this after removing instances from that list. It notifies the replicas, and waits for each to confirm. The
        wait ends after 5 seconds. A replica that has not confirmed by then still gets the new list at its next periodic
        refresh.
        """
        unconfirmed, confirmed = set(self._load_aggregator.dispatchers), asyncio.Event()

        def on_reply(reply: Message) -> None:
            unconfirmed.discard(reply.data.decode())
            if not unconfirmed:
                confirmed.set()

        inbox, deadline = f"inbox.{secrets.token_hex(12)}", time.monotonic() + _CONFIRM_TIMEOUT_SECONDS
        subscription = self._bus.subscribe(inbox, on_reply)
        try:
            self._bus.publish(WORKERS_CHANGED, b"", inbox)
            while unconfirmed and time.monotonic() < deadline:
                try:
                    await asyncio.wait_for(confirmed.wait(), _RESEND_SECONDS)
                except TimeoutError:
                    self._bus.publish(WORKERS_CHANGED, b"", inbox)
        finally:
            subscription.cancel()
        if unconfirmed:
            log.warning("%d invocation replicas have not confirmed that workers are revoked", len(unconfirmed))
